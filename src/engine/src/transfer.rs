//! Copies between one device and its host image, through a pinned ring on many streams.
//!
//! Each lane has a thread, which takes the next chunk of the plan until none is left.

use crate::{Cause, placement, plan::Plan, workers::side_by_side};
use gpuckpt_cuda::{Address, CallError, Context, Device, Driver, Lane, Ring, SLOTS_PER_LANE, Span};
use gpuckpt_image::{HostBuffer, copy_uncached};
use parking_lot::{Condvar, Mutex};
use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// The host side of one device's memory. It outlives a cycle, so that its pages are reused.
pub(crate) struct Buffers {
    image: HostBuffer,
    /// Held from suspend to resume, so that a resume needs no new host memory.
    ring: HostBuffer,
    node: Option<usize>,
    /// Whether every page is faulted in, and stays so.
    resident: bool,
}

impl Buffers {
    pub fn new(driver: &Driver, device: Device) -> Result<Self, Cause> {
        let node = placement::node_of(driver, device);
        let buffer = || {
            HostBuffer::new(0, node).map_err(|source| Cause::Host { what: "memory".into(), source })
        };
        Ok(Self { image: buffer()?, ring: buffer()?, node, resident: false })
    }

    pub fn image_bytes(&self) -> u64 {
        self.image.len() as u64
    }

    /// The bytes that the host does not count as available.
    pub fn resident_bytes(&self) -> u64 {
        if self.resident { (self.image.len() + self.ring.len()) as u64 } else { 0 }
    }

    pub fn make_reclaimable(&mut self) {
        self.resident &= !(self.image.make_reclaimable() & self.ring.make_reclaimable());
    }

    pub fn release(self) {
        self.image.release();
    }
}

/// One device's copy, out and back in.
pub(crate) struct Transfer {
    driver: &'static Driver,
    context: Context,
    plan: Plan,
    chunk_size: usize,
    streams: usize,
}

impl Transfer {
    /// Plans the copy of `ranges`, which are in address order and visible in `context`.
    pub fn new(
        driver: &'static Driver,
        context: Context,
        ranges: impl IntoIterator<Item = Span>,
        chunk_size: usize,
        streams: usize,
    ) -> Self {
        let plan = Plan::new(ranges, chunk_size);
        let streams = streams.min(plan.chunks().len());
        Self { driver, context, plan, chunk_size, streams }
    }

    pub fn streams(&self) -> usize {
        self.streams
    }

    pub fn bytes(&self) -> u64 {
        self.plan.bytes() as u64
    }

    /// Fills the image from the device.
    pub fn download(&self, buffers: &mut Buffers, copied: &AtomicU64) -> Result<(), Cause> {
        let Buffers { image, ring, node, resident } = buffers;
        *resident = false;
        let ring_bytes = self.streams * SLOTS_PER_LANE * self.chunk_size;
        for (buffer, len) in [(&mut *image, self.plan.bytes()), (&mut *ring, ring_bytes)] {
            let refused =
                |source| Cause::Host { what: format!("{} MiB of memory", len >> 20), source };
            buffer.resize(len).map_err(refused)?;
        }
        let chunks = Mutex::new(self.plan.chunks().iter().zip(image.chunks_mut(self.chunk_size)));
        self.run(
            ring,
            *node,
            || Ok(()),
            |lane| {
                // The parts of the image that the slots are owed to, in the slots' order.
                let mut owed: VecDeque<Option<&mut [u8]>> =
                    (0..SLOTS_PER_LANE).map(|_| None).collect();
                loop {
                    if let Some(part) = owed.pop_front().flatten() {
                        copy_uncached(part, &lane.slot()?[..part.len()]);
                        copied.fetch_add(part.len() as u64, Relaxed);
                    }
                    let (spans, part) = chunks.lock().next().unzip();
                    owed.push_back(part);
                    match spans {
                        Some(spans) => lane.download(spans)?,
                        None if owed.iter().all(Option::is_none) => return Ok(()),
                        None => lane.skip(),
                    }
                }
            },
        )?;
        *resident = true;
        Ok(())
    }

    /// Fills the device from the image, while `map` puts memory behind the ranges.
    ///
    /// `map` goes in address order, and reports the address up to which it has come.
    pub fn upload(
        &self,
        buffers: &mut Buffers,
        copied: &AtomicU64,
        map: impl Fn(&dyn Fn(Address)) -> Result<(), CallError> + Sync,
    ) -> Result<(), Cause> {
        let Buffers { image, ring, node, .. } = buffers;
        let chunks = Mutex::new(self.plan.chunks().iter().zip(image.chunks(self.chunk_size)));
        let frontier = Frontier::default();
        let map = || {
            let _ended = EndsMapping(&frontier);
            map(&|address| frontier.advance(address))
        };
        self.run(ring, *node, map, |lane| {
            for (spans, part) in std::iter::from_fn(|| chunks.lock().next()) {
                lane.slot()?[..part.len()].copy_from_slice(part);
                if !frontier.wait_for(spans.last().map_or(0, |span| span.end())) {
                    break; // The mapping job returns its failure.
                }
                lane.upload(spans)?;
                copied.fetch_add(part.len() as u64, Relaxed);
            }
            Ok(())
        })
    }

    /// Pins the ring, and runs `beside` and one `copy` for each lane at the same time.
    fn run(
        &self,
        ring: &mut [u8],
        node: Option<usize>,
        beside: impl Fn() -> Result<(), CallError> + Sync,
        copy: impl Fn(&mut Lane) -> Result<(), CallError> + Sync,
    ) -> Result<(), Cause> {
        let driver = self.driver;
        let cores = node.and_then(|node| placement::cores_on(node, self.streams));
        Ok(driver.in_context(self.context, || {
            let mut ring = Ring::pin(driver, ring)?;
            let jobs = std::iter::once(None).chain(ring.split(self.chunk_size).map(Some));
            side_by_side(jobs.collect(), |job| {
                let Some(memory) = job else { return beside() };
                if let Some(cores) = &cores {
                    let _ = rustix::thread::sched_setaffinity(None, cores);
                }
                driver.in_context(self.context, || {
                    let mut lane = Lane::new(driver, memory)?;
                    copy(&mut lane)?;
                    lane.finish()
                })
            })
        })?)
    }
}

/// How far the mapping has come, and whether it has ended.
#[derive(Default)]
struct Frontier {
    state: Mutex<(Address, bool)>,
    moved: Condvar,
}

impl Frontier {
    fn advance(&self, address: Address) {
        self.state.lock().0 = address;
        self.moved.notify_all();
    }

    /// Returns whether everything below `address` got mapped.
    fn wait_for(&self, address: Address) -> bool {
        let mut state = self.state.lock();
        self.moved.wait_while(&mut state, |(mapped, ended)| *mapped < address && !*ended);
        state.0 >= address
    }
}

/// Frees the waiting lanes however the mapping ends.
struct EndsMapping<'a>(&'a Frontier);

impl Drop for EndsMapping<'_> {
    fn drop(&mut self) {
        self.0.state.lock().1 = true;
        self.0.moved.notify_all();
    }
}
