//! Keeps the application's allocations out of the room that another process's resume counts on.

use super::Memory;
use gpuckpt_cuda::{Code, Device, Uuid};
use std::{any::Any, sync::atomic::Ordering::Relaxed};

/// By how much the driver's small allocations may grow unasked. It serves most of them from memory that
/// it has already, in less time than asking takes.
const UNASKED_GROWTH: usize = 2 << 20;

/// The resumes that are under way on the machine.
pub trait Restores: Sync {
    /// Waits, for a bounded time, until none counts on the room on `gpu`, and keeps new ones from
    /// counting until the result is dropped. A whole cycle of this process can pass meanwhile.
    fn wait_for(&self, gpu: Uuid) -> Result<Box<dyn Any>, Code>;
}

impl Memory {
    /// Runs `work`, which takes memory on `device`. No table may be locked.
    pub fn taking_room<T, E: From<Code>>(
        &self,
        device: Device,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        // The call itself reports a device that does not exist.
        let gpu = self.driver.uuid(device).ok();
        let _allocation = gpu.map(|gpu| self.restores.wait_for(gpu)).transpose()?;
        work()
    }

    /// The same on the calling thread's device.
    pub fn taking_room_here<T>(&self, work: impl FnOnce() -> Result<T, Code>) -> Result<T, Code> {
        match self.driver.current() {
            Ok((_, device)) => self.taking_room(device, work),
            Err(_) => work(),
        }
    }

    /// `cuDevicePrimaryCtxRetain`, which takes room only if it makes the context.
    pub fn retain_primary(
        &self,
        device: Device,
        retain: impl FnOnce() -> Result<(), Code>,
    ) -> Result<(), Code> {
        match self.driver.primary_is_active(device) {
            Ok(false) => self.taking_room(device, retain),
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
            return self.with_spare_memory(allocate);
        }
        self.unasked_bytes.store(0, Relaxed);
        self.taking_room(device, || self.with_spare_memory(allocate))
    }

    /// Notes that the driver has `size` bytes back, from which it can serve the next allocation.
    pub(super) fn freed_by_driver(&self, size: usize) {
        let _ =
            self.unasked_bytes.fetch_update(Relaxed, Relaxed, |now| Some(now.saturating_sub(size)));
    }
}
