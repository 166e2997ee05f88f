//! The state of one device's copy, from its download to its upload.

use crate::{Buffers, CopyConfig, TransferError, plan, surveyor::Surveyor};
use gpuckpt_codec::{Compiled, Kernels};
use gpuckpt_cuda::{Address, Context, Device, Driver, Lane, Span, Stream};
use gpuckpt_image::{HostBuffer, Index, StoreError, side_by_side};
use rangemap::RangeSet;
use std::{
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// One device's copy, out and back in.
pub struct Transfer {
    /// The driver.
    pub driver: &'static Driver,
    /// One in which the memory is visible.
    pub context: Context,
    /// The device that has the memory.
    pub device: Device,
    pub(crate) config: CopyConfig,
    /// The most that it may use.
    pub(crate) max_streams: usize,
    /// `None` if this GPU cannot run the kernels.
    pub(crate) code: Option<Compiled>,
    pub(crate) index: Index,
    /// What is known to hold zeros, without a survey.
    pub(crate) zeroed: RangeSet<Address>,
    /// What the resume needs of these two is held from the suspend on, so that it cannot fail to
    /// get it: the first to verify, or else the second to decode.
    pub(crate) surveyor: Option<Surveyor>,
    pub(crate) decoder: Option<Kernels>,
}

impl Transfer {
    /// Plans the copy of `ranges`, which are in address order and visible in `context`.
    pub fn new(
        driver: &'static Driver,
        (context, device): (Context, Device),
        ranges: &[Span],
        config: &CopyConfig,
        max_streams: usize,
        code: Option<Compiled>,
    ) -> Self {
        let (index, config) = (plan::tiles(ranges, config.chunk_size), config.clone());
        Self {
            driver,
            context,
            device,
            config,
            max_streams,
            code,
            index,
            zeroed: RangeSet::new(),
            surveyor: None,
            decoder: None,
        }
    }

    /// Notes the ranges that are known to hold zeros.
    pub fn with_zeros(self, zeroed: RangeSet<Address>) -> Self {
        Self { zeroed, ..self }
    }

    /// The tiles, and where the image has each.
    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Moves the image of released memory to a file in `folder`. That needs no GPU.
    pub fn write_to(
        &mut self,
        folder: &Path,
        buffers: &mut Buffers,
        copied: &AtomicU64,
    ) -> Result<(), TransferError> {
        let Buffers { store, ring, .. } = buffers;
        if store.lies_in(folder) {
            return Ok(store.find_file(None)?);
        }
        let size = self.index.tile_size;
        let slots = ring.chunks_exact_mut(size).take(self.max_streams).collect();
        store.move_to(folder, &mut self.index, slots, || {
            _ = copied.fetch_add(size as u64, Relaxed)
        })?;
        Ok(buffers.empty()?)
    }

    /// Runs `work` in the context. If it fails, waits for what it has queued on the legacy stream,
    /// whose memory is about to go.
    pub(crate) fn on_the_gpu<T>(
        &self,
        work: impl FnOnce() -> Result<T, TransferError>,
    ) -> Result<T, TransferError> {
        let driver = self.driver;
        driver
            .in_context(self.context, || work().inspect_err(|_| _ = driver.finish(Stream::LEGACY)))
    }

    /// Pins the ring, and runs `beside` and one `copy` for each of `lanes` lanes at the same time.
    pub(crate) fn run(
        &self,
        ring: &mut HostBuffer,
        node: Option<usize>,
        lanes: usize,
        beside: impl Fn() -> Result<(), TransferError> + Sync,
        copy: impl Fn(usize, &mut Lane) -> Result<(), TransferError> + Sync,
    ) -> Result<(), TransferError> {
        if ring.is_empty() {
            return beside();
        }
        let driver = self.driver;
        let cores = node.and_then(|node| gpuckpt_host::cores_on(node, lanes));
        let run_lane = |number, memory: &mut [u8]| {
            if let Some(cores) = &cores {
                let _ = rustix::thread::sched_setaffinity(None, cores);
            }
            driver.in_context(self.context, || {
                let mut lane = Lane::new(driver, memory)?;
                copy(number, &mut lane)?;
                Ok(lane.finish()?)
            })
        };
        let new_ring = |len| Ok(HostBuffer::new(len, node).map_err(StoreError::refused("memory"))?);
        driver.with_ring(ring, self.config.chunk_size, new_ring, |memories| {
            let lanes = memories.take(lanes).enumerate().map(Some);
            side_by_side(std::iter::once(None).chain(lanes).collect(), |job| match job {
                Some((number, memory)) => run_lane(number, memory),
                None => beside(),
            })
        })
    }
}
