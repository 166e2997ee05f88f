//! The way back: map, send the image, and expand it on the device.

use crate::{
    Buffers, Feed, Frontier, Traffic, Transfer, TransferError, placement, plan,
    timeline::{self, Track},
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
    ) -> Result<Traffic, TransferError> {
        let (driver, frontier) = (self.driver, Frontier::default());
        let index = self.index.select(ranges.iter().map(|span| (span.range(), span.address)));
        let chunks = plan::chunks(&index, self.config.chunk_size, |_| true);
        let traffic = plan::traffic(&index, |_| true, self.max_streams.min(chunks.len()));
        let map_and_fill = || {
            let _event = timeline::begin(Track::Device(self.device), "map", 0);
            frontier.follow(&map)?;
            driver.in_context(self.context, || fill(driver, &index))?;
            copied.fetch_add(traffic.filled, Relaxed);
            Ok(())
        };
        let Buffers { store, pins, ring, node, .. } = buffers;
        let source = store.source()?;
        let is_direct = || {
            self.config.direct.unwrap_or_else(|| {
                traffic.sent >= MIN_DIRECT && placement::has_too_few_cores_for_the_ring()
            })
        };
        let kernels = self.surveyor.as_ref().map(|all| &all.kernels).or(self.decoder.as_ref());
        let feed = Feed::new(&chunks, kernels, &frontier, copied);
        // The first lane to start takes the direct upload.
        let direct = Mutex::new(store.memory().filter(|_| is_direct()).map(|image| (image, pins)));
        let copy = |number, lane: &mut Lane| {
            let direct = direct.lock().take();
            let track = Track::Stream(self.device, number);
            let unpinnable = match direct {
                Some((image, pins)) => feed.directly(driver, self.context, image, pins, track)?,
                None => &[],
            };
            feed.through(&source, lane, unpinnable, track)
        };
        self.on_the_gpu(|| {
            self.run(ring, *node, traffic.streams, map_and_fill, copy)?;
            Ok(driver.cuStreamSynchronize(Stream::LEGACY)?)
        })?;
        Ok(Traffic { direct: feed.direct_bytes(), ..traffic })
    }

    /// Ends the way back, once every range is filled. Returns how much it has verified.
    pub fn finish(&self, buffers: &mut Buffers) -> Result<u64, TransferError> {
        if let Some(surveyor) = &self.surveyor {
            let _event = timeline::begin(Track::Device(self.device), "verify", 0);
            self.on_the_gpu(|| surveyor.verify(&self.index))?;
        }
        if buffers.store.memory().is_some() {
            buffers.restored = self.index.clone();
        }
        Ok(if self.surveyor.is_some() { self.index.raw_bytes() as u64 } else { 0 })
    }
}

/// Queues a memset on the legacy stream for each run of tiles that one word fills.
pub fn fill(driver: &Driver, index: &Index) -> Result<(), CallError> {
    plan::fills(index).into_iter().try_for_each(|(span, word)| {
        across_mappings(0, &[span], |_, span| {
            driver.cuMemsetD32Async(span.address, word, span.len / 4, Stream::LEGACY)
        })
    })
}
