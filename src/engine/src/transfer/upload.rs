//! The way back: map, send the image, and expand it on the device.

use super::{Transfer, feed::Feed, frontier::Frontier};
use crate::{Cause, Traffic, buffers::Buffers, placement, plan};
use gpuckpt_cuda::{Address, CallError, Lane, Stream, across_mappings};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A smaller image is not worth pinning.
const MIN_DIRECT: u64 = 256 << 20;

impl Transfer {
    /// Fills the device from the image, while `map` puts memory behind the ranges.
    ///
    /// `map` goes in address order, and reports the address up to which it has come.
    pub fn upload(
        &self,
        buffers: &mut Buffers,
        copied: &AtomicU64,
        map: impl Fn(&dyn Fn(Address)) -> Result<(), CallError> + Sync,
    ) -> Result<Traffic, Cause> {
        let (driver, frontier) = (self.driver, Frontier::default());
        let chunks = plan::chunks(&self.index, self.config.chunk_size, |_| true);
        let traffic = self.traffic(|_| true, self.max_streams.min(chunks.len()));
        let map_and_fill = || {
            frontier.follow(&map)?;
            driver.in_context(self.context, || self.fill())?;
            copied.fetch_add(traffic.filled, Relaxed);
            Ok(())
        };
        let reader =
            self.file.as_ref().map(|file| file.open().map(|open| (file, open))).transpose()?;
        let is_direct = reader.is_none()
            && self.config.direct.unwrap_or_else(|| {
                traffic.sent >= MIN_DIRECT && placement::has_too_few_cores_for_the_ring()
            });
        let Buffers { image, pins, ring, node, .. } = buffers;
        let kernels = self.surveyor.as_ref().map(|all| &all.kernels).or(self.decoder.as_ref());
        let feed = Feed::new(&chunks, image, reader, kernels, &frontier, copied);
        let pins = Mutex::new(is_direct.then_some(pins));
        let copy = |_, lane: &mut Lane| {
            let pins = pins.lock().take();
            let unpinnable = pins.map(|pins| feed.directly(driver, self.context, pins));
            feed.through(lane, unpinnable.transpose()?.unwrap_or_default())
        };
        self.on_the_gpu(|| {
            self.run(ring, *node, traffic.streams, map_and_fill, copy)?;
            driver.cuStreamSynchronize(Stream::LEGACY)?;
            self.surveyor.as_ref().map_or(Ok(()), |surveyor| surveyor.verify(&self.index))
        })?;
        let verified = if self.surveyor.is_some() { traffic.raw } else { 0 };
        let traffic = Traffic { direct: feed.direct_bytes(), verified, ..traffic };
        if self.file.is_none() {
            buffers.restored = self.index.clone();
        }
        Ok(traffic)
    }

    fn fill(&self) -> Result<(), CallError> {
        plan::fills(&self.index).into_iter().try_for_each(|(span, word)| {
            across_mappings(0, &[span], |_, span| {
                self.driver.cuMemsetD32Async(span.address, word, span.len / 4, Stream::LEGACY)
            })
        })
    }
}
