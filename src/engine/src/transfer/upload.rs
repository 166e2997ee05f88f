//! The way back: map, send the image, and expand it on the device.

use super::{Transfer, feed::Feed, frontier::Frontier};
use crate::{
    Cause, Traffic, placement,
    timeline::{self, Track},
    transfer::{buffers::Buffers, plan, store::ImageFile},
};
use gpuckpt_cuda::{Address, CallError, Driver, Lane, Span, Stream, across_mappings};
use gpuckpt_image::Index;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A smaller image is not worth pinning.
const MIN_DIRECT: u64 = 256 << 20;

impl Transfer {
    /// Fills `ranges` from the image, while `map` puts memory behind them.
    ///
    /// `map` goes in address order, and reports the address up to which it has come.
    pub fn upload(
        &self,
        buffers: &mut Buffers,
        ranges: &[Span],
        copied: &AtomicU64,
        map: impl Fn(&dyn Fn(Address)) -> Result<(), CallError> + Sync,
    ) -> Result<Traffic, Cause> {
        let (driver, frontier) = (self.driver, Frontier::default());
        let index = self.index.select(ranges.iter().map(|span| (span.range(), span.address)));
        let chunks = plan::chunks(&index, self.config.chunk_size, |_| true);
        let traffic = plan::traffic(&index, |_| true, self.max_streams.min(chunks.len()));
        let map_and_fill = || {
            let _stretch = timeline::begin(Track::Device(self.device), "map", 0);
            frontier.follow(&map)?;
            driver.in_context(self.context, || fill(driver, &index))?;
            copied.fetch_add(traffic.filled, Relaxed);
            Ok(())
        };
        let reader = self.file.as_ref().map(ImageFile::open).transpose()?;
        let is_direct = reader.is_none()
            && self.config.direct.unwrap_or_else(|| {
                traffic.sent >= MIN_DIRECT && placement::has_too_few_cores_for_the_ring()
            });
        let Buffers { image, pins, ring, node, .. } = buffers;
        let kernels = self.surveyor.as_ref().map(|all| &all.kernels).or(self.decoder.as_ref());
        let feed = Feed::new(&chunks, image, reader, kernels, &frontier, copied);
        let pins = Mutex::new(is_direct.then_some(pins));
        let copy = |number, lane: &mut Lane| {
            let (pins, track) = (pins.lock().take(), Track::Stream(self.device, number));
            let unpinnable = pins.map(|pins| feed.directly(driver, self.context, pins, track));
            feed.through(lane, unpinnable.transpose()?.unwrap_or_default(), track)
        };
        self.on_the_gpu(|| {
            self.run(ring, *node, traffic.streams, map_and_fill, copy)?;
            Ok(driver.cuStreamSynchronize(Stream::LEGACY)?)
        })?;
        Ok(Traffic { direct: feed.direct_bytes(), ..traffic })
    }

    /// Ends the way back, once every range is filled. Returns how much it has verified.
    pub fn finish(&self, buffers: &mut Buffers) -> Result<u64, Cause> {
        if let Some(surveyor) = &self.surveyor {
            let _stretch = timeline::begin(Track::Device(self.device), "verify", 0);
            self.on_the_gpu(|| surveyor.verify(&self.index))?;
        }
        if self.file.is_none() {
            buffers.restored = self.index.clone();
        }
        Ok(if self.surveyor.is_some() { self.index.raw_bytes() as u64 } else { 0 })
    }
}

/// Queues a memset on the legacy stream for each run of tiles that one word fills.
pub(crate) fn fill(driver: &Driver, index: &Index) -> Result<(), CallError> {
    plan::fills(index).into_iter().try_for_each(|(span, word)| {
        across_mappings(0, &[span], |_, span| {
            driver.cuMemsetD32Async(span.address, word, span.len / 4, Stream::LEGACY)
        })
    })
}
