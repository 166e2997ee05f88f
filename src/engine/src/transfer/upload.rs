//! The way back: map, send the image straight or through the ring, and expand it on the device.

use super::{Transfer, frontier::Frontier};
use crate::{
    Cause, Traffic,
    buffers::Buffers,
    placement,
    plan::{self, Chunk},
    workers::side_by_side,
};
use gpuckpt_cuda::{Address, CallError, Direct, Lane, Pins, Stream, across_mappings};
use gpuckpt_image::Stager;
use parking_lot::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How much of the image is pinned at a time, while the span before it crosses the link.
const SPAN: usize = 128 << 20;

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
        let mut traffic = self.traffic(|_| true, 1);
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
                traffic.sent >= 2 * SPAN as u64 && placement::has_too_few_cores_for_the_ring()
            });
        let Buffers { image, pins, ring, node, .. } = buffers;
        let mut rest = &chunks[..];
        self.on_the_gpu(|| {
            if is_direct {
                let jobs = vec![None, Some((&mut rest, &mut *pins))];
                side_by_side(jobs, |job| match job {
                    None => map_and_fill(),
                    Some((rest, pins)) => self.send_direct(rest, image, pins, &frontier, copied),
                })?;
            }
            let queue = Mutex::new(rest.iter());
            let copy = |_, lane: &mut Lane| {
                let mut stager = Stager::default();
                for chunk in std::iter::from_fn(|| queue.lock().next()) {
                    let slot = &mut lane.slot()?[..chunk.range.len()];
                    match &reader {
                        Some((file, open)) => {
                            open.read(chunk.range.start, slot).map_err(file.cannot_read())?
                        }
                        None => stager.copy(slot, &image[chunk.range.clone()]),
                    }
                    if !frontier.wait_for(chunk.end()) {
                        break; // The mapping job returns its failure.
                    }
                    lane.upload(&chunk.targets())?;
                    copied.fetch_add(chunk.raw_bytes(), Relaxed);
                }
                Ok(())
            };
            let (ring, lanes) = (&mut ring[..], self.max_streams.min(rest.len()));
            match is_direct {
                true if rest.is_empty() => {}
                true => {
                    // A limit on pinned memory must leave room for the ring.
                    while !pins.is_empty() {
                        pins.unpin_one(driver, |_| true)?;
                    }
                    self.run(ring, *node, lanes, || Ok(()), copy)?;
                }
                false => self.run(ring, *node, lanes, map_and_fill, copy)?,
            }
            self.expand(&chunks)
        })?;
        let through_ring: usize = rest.iter().map(|chunk| chunk.range.len()).sum();
        traffic.direct = traffic.sent - through_ring as u64;
        traffic.streams = self.max_streams.min(rest.len()).max(usize::from(traffic.direct > 0));
        if self.surveyor.is_some() {
            traffic.verified = traffic.raw;
        }
        if reader.is_none() {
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

    /// Sends `chunks` from the image itself, and leaves in it those that could not be pinned.
    ///
    /// One thread does it: the driver holds every other call while it pins.
    fn send_direct(
        &self,
        chunks: &mut &[Chunk],
        image: &[u8],
        pins: &mut Pins,
        frontier: &Frontier,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        self.driver.in_context(self.context, || {
            let mut direct = Direct::new(self.driver, self.context, image, pins)?;
            while let Some(first) = chunks.first() {
                let start = first.range.start;
                let count = chunks.partition_point(|chunk| chunk.range.start < start + SPAN);
                let (span, rest) = chunks.split_at(count);
                if let Err(error) = direct.pin(start..span[count - 1].range.end) {
                    tracing::warn!("the image goes through the ring, since {error}");
                    break;
                }
                for chunk in span {
                    if !frontier.wait_for(chunk.end()) {
                        return Ok(()); // The mapping job returns its failure.
                    }
                    direct.upload(chunk.range.start, &chunk.targets())?;
                    copied.fetch_add(chunk.raw_bytes(), Relaxed);
                }
                *chunks = rest;
            }
            Ok(direct.finish()?)
        })
    }

    /// Decodes the coded tiles, waits for that and for the fills, and verifies if asked to.
    fn expand(&self, chunks: &[Chunk]) -> Result<(), Cause> {
        let _span = tracing::debug_span!("expand").entered();
        if let Some(kernels) =
            self.surveyor.as_ref().map(|all| &all.kernels).or(self.decoder.as_ref())
        {
            kernels.decode(&Vec::from_iter(chunks.iter().flat_map(Chunk::jobs)))?;
        }
        self.driver.cuStreamSynchronize(Stream::LEGACY)?;
        self.surveyor.as_ref().map_or(Ok(()), |surveyor| surveyor.verify(&self.index))
    }
}
