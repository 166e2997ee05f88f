//! What `cuMemGetInfo` shows to a process that shares its GPUs.
//!
//! A program that sizes its memory by the answer must not see its neighbours come and go. So it is shown what
//! it could have had at its first question, less what it has taken since.

use super::Memory;
use gpuckpt_cuda::{CuResult, Device};

impl Memory {
    /// Finds out how much the process could have of the calling thread's device, unless that is known.
    pub fn measure_ceiling(&self) -> CuResult {
        let Some(others) = self.room_maker else { return Ok(()) };
        let Ok((_, device)) = self.driver.current() else { return Ok(()) };
        if !self.ceilings.lock().contains_key(&device)
            && let Some(free) = others.free_without_others(self.driver.uuid(device)?)?
        {
            let ceiling = free as usize + self.allocated_bytes(device);
            self.ceilings.lock().entry(device).or_insert(ceiling);
        }
        Ok(())
    }

    /// What the application is shown where the driver says `free`. `None` if the ceiling is not known yet.
    pub fn shown_free_bytes(&self, device: Device, free: usize) -> Option<usize> {
        if self.room_maker.is_none() {
            return Some(free);
        }
        let ceiling = self.ceilings.lock().get(&device).copied()?;
        Some(ceiling.saturating_sub(self.allocated_bytes(device)).max(free))
    }

    /// The same for the calling thread's device, and `free` itself without a ceiling.
    pub fn shown_free_bytes_here(&self, free: usize) -> usize {
        let current = self.room_maker.and_then(|_| self.driver.current().ok());
        current.and_then(|(_, device)| self.shown_free_bytes(device, free)).unwrap_or(free)
    }

    fn allocated_bytes(&self, device: Device) -> usize {
        let inventory = self.inventory();
        let tracked = inventory.tracked.iter().map(|it| (it.device, it.mapped));
        let left = inventory.left.iter().filter(|it| it.takes_own_room());
        let all = tracked.chain(left.map(|it| (it.device, it.size)));
        all.filter(|(of, _)| *of == device).map(|(_, bytes)| bytes).sum()
    }
}
