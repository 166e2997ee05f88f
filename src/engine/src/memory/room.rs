//! The room that the application's allocations take. They stay out of what another process's resume counts
//! on, and on a shared GPU they have others make room.

use super::Memory;
use gpuckpt_cuda::{Code, Device, GpuPair, Uuid};
use gpuckpt_protocol::headroom;
use std::{any::Any, sync::atomic::Ordering::Relaxed};

/// By how much the driver's small allocations may grow unasked. It serves most of them from memory that
/// it has already, in less time than asking takes.
const UNASKED_GROWTH: usize = 2 << 20;
/// A new context has a stack of 1 KiB for each resident thread, and takes about as much again.
const CONTEXT_BYTES_PER_THREAD: usize = 2 << 10;

/// The resumes that are under way on the machine.
pub trait Restores: Sync {
    /// Waits, for a bounded time, until none counts on the room on `gpu`, and keeps new ones from
    /// counting until the result is dropped. A whole cycle of this process can pass meanwhile.
    fn wait_for(&self, gpu: Uuid) -> Result<Box<dyn Any>, Code>;
}

/// Has other processes leave a GPU that is shared.
pub trait RoomMaker: Sync {
    /// Waits for room for an allocation that has had so many `failures`. Returns false if the others
    /// cannot make enough. A whole cycle of this process can pass meanwhile.
    fn make_room(&self, gpu: Uuid, bytes: u64, failures: u32) -> Result<bool, Code>;
    /// What would be free if the others left, or `None` if nobody can tell. A cycle can pass here too.
    fn free_without_others(&self, gpu: Uuid) -> Result<Option<u64>, Code>;
}

/// A GPU on which the application has taken room.
#[derive(Clone, Copy)]
pub(super) struct UsedGpu {
    uuid: Uuid,
    /// An estimate of what one context takes there.
    context_bytes: u64,
    has_primary: bool,
}

impl Memory {
    /// The GPUs on which the application has taken room, each with an estimate of what its contexts take
    /// there. This makes no driver call.
    pub fn used_gpus(&self) -> Vec<(Device, Uuid, u64)> {
        let with_contexts = |(device, gpu): (Device, UsedGpu)| {
            // The CUDA runtime can retain a primary context unseen.
            let contexts = (self.contexts.created_on(device) + usize::from(gpu.has_primary)).max(1);
            (device, gpu.uuid, contexts as u64 * gpu.context_bytes)
        };
        let gpus = self.used_gpus.lock().clone();
        gpus.into_iter().map(with_contexts).collect()
    }

    /// Notes a restore onto other GPUs.
    pub(crate) fn follow(&self, device_map: &[GpuPair]) {
        self.used_gpus.lock().values_mut().for_each(|gpu| gpu.uuid = gpu.uuid.moved_by(device_map));
    }

    /// `None` for a device that does not exist, which the application's own call then reports.
    fn use_gpu(&self, device: Device) -> Option<UsedGpu> {
        let uuid = self.driver.uuid(device).ok()?;
        let known = self.used_gpus.lock().get(&device).copied();
        let new = || {
            let threads = self.driver.resident_threads(device).unwrap_or(0);
            let context_bytes = (threads * CONTEXT_BYTES_PER_THREAD) as u64;
            *self.used_gpus.lock().entry(device).or_insert(UsedGpu {
                uuid,
                context_bytes,
                has_primary: false,
            })
        };
        Some(UsedGpu { uuid, ..known.unwrap_or_else(new) })
    }

    /// Runs `work`, which takes `bytes` on `device`, or an amount that only the driver knows if that is 0.
    /// On a shared GPU, it is repeated for as long as others can make room. No table may be locked.
    pub fn taking_room<T>(
        &self,
        device: Device,
        bytes: usize,
        work: impl Fn() -> Result<T, Code>,
    ) -> Result<T, Code> {
        let Some(UsedGpu { uuid, .. }) = self.use_gpu(device) else { return work() };
        let attempt = || self.restores.wait_for(uuid).and_then(|_allocation| work());
        let Some(others) = self.room_maker else { return attempt() };
        let capacity = self.driver.capacity(device).unwrap_or(0);
        if bytes > capacity {
            return attempt();
        }
        let wanted = bytes as u64 + headroom(capacity as u64);
        let is_free = self.free_bytes(device).is_some_and(|free| free >= wanted);
        let (mut may_fit, mut failures) = (is_free || others.make_room(uuid, bytes as u64, 0)?, 0);
        loop {
            match attempt() {
                Err(Code::OUT_OF_MEMORY) if may_fit => {
                    failures += 1;
                    may_fit = others.make_room(uuid, bytes as u64, failures)?;
                }
                result => return result,
            }
        }
    }

    /// `None` without a context to ask.
    fn free_bytes(&self, device: Device) -> Option<u64> {
        let is_there = |(_, of): &(_, Device)| *of == device;
        let current = self.driver.current().ok().filter(is_there);
        let (context, _) = current.or_else(|| self.contexts().into_iter().find(is_there))?;
        let (free, _) = self.driver.beside_captures(|| self.driver.free_and_used(context)).ok()?;
        Some(free as u64)
    }

    /// [`Self::taking_room`] on the calling thread's device, for an amount that only the driver knows.
    pub fn taking_room_here<T>(&self, work: impl Fn() -> Result<T, Code>) -> Result<T, Code> {
        match self.driver.current() {
            Ok((_, device)) => self.taking_room(device, 0, work),
            Err(_) => work(),
        }
    }

    /// Runs `create`, which makes a context on `device`.
    pub fn creating_context<T>(
        &self,
        device: Device,
        create: impl Fn() -> Result<T, Code>,
    ) -> Result<T, Code> {
        let bytes = self.use_gpu(device).map_or(0, |gpu| gpu.context_bytes);
        self.taking_room(device, bytes as usize, create)
    }

    /// `cuDevicePrimaryCtxRetain`, which takes room only if it makes the context.
    pub fn retain_primary(
        &self,
        device: Device,
        retain: impl Fn() -> Result<(), Code>,
    ) -> Result<(), Code> {
        match self.driver.primary_is_active(device) {
            Ok(false) => self.creating_context(device, retain).map(|()| {
                self.used_gpus.lock().entry(device).and_modify(|gpu| gpu.has_primary = true);
            }),
            _ => retain(),
        }
    }

    /// Has the driver allocate `size` bytes.
    pub(super) fn allocate_by_driver<T>(
        &self,
        size: usize,
        device: Device,
        allocate: impl Fn() -> Result<T, Code>,
    ) -> Result<T, Code> {
        let grown = |before: usize| before.checked_add(size).filter(|&now| now < UNASKED_GROWTH);
        if self.unasked_bytes.fetch_update(Relaxed, Relaxed, grown).is_ok() {
            match self.with_spare_memory(&allocate) {
                Err(Code::OUT_OF_MEMORY) if self.room_maker.is_some() => {}
                result => return result,
            }
        }
        self.unasked_bytes.store(0, Relaxed);
        self.taking_room(device, size, || self.with_spare_memory(&allocate))
    }

    /// Notes that the driver has `size` bytes back, from which it can serve the next allocation.
    pub(super) fn freed_by_driver(&self, size: usize) {
        let _ =
            self.unasked_bytes.fetch_update(Relaxed, Relaxed, |now| Some(now.saturating_sub(size)));
    }
}
