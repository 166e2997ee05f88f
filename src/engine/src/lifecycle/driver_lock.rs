//! The driver's lock, which it refuses under a profiler. Only asking for it tells.

use crate::{Cause, Memory, Obstacle};
use gpuckpt_cuda::{CallError, Code, Driver, retry_once};
use std::time::Duration;

/// Has the driver lock this process.
pub(crate) fn lock(driver: &Driver, timeout: Duration) -> Result<(), Cause> {
    match driver.own_process().lock(Some(timeout)) {
        Err(error) if error.code == Code::NOT_SUPPORTED => Err(Obstacle::Profiler.into()),
        locked => Ok(locked?),
    }
}

/// Whether a profiler could be active: PyTorch loads CUPTI whether or not one is. The real lock comes
/// after all sharing has ended, so a trial proves nothing for a process that shares or imports memory.
pub(crate) fn is_worth_a_trial(memory: &Memory) -> bool {
    let has_cupti = |maps: Vec<u8>| String::from_utf8_lossy(&maps).contains("/libcupti");
    !memory.has_loans()
        && !memory.is_beyond_the_driver(&memory.inventory())
        && std::fs::read("/proc/thread-self/maps").is_ok_and(has_cupti)
}

/// Takes the lock and lifts it again before any memory moves, which costs about 3 ms.
#[derive(Default)]
pub(crate) struct TrialLock {
    is_held: bool,
}

impl TrialLock {
    /// The application must be at rest. A failure other than the refusal is left to the real lock.
    pub fn run(&mut self, driver: &Driver, timeout: Duration) -> Result<(), Cause> {
        match lock(driver, timeout) {
            Ok(()) => self.is_held = true,
            Err(refusal @ Cause::Obstacle(_)) => return Err(refusal),
            Err(_) => {}
        }
        Ok(self.lift(driver)?)
    }

    /// Comes before every other driver call, in case the trial has failed to lift the lock.
    pub fn lift(&mut self, driver: &Driver) -> Result<(), CallError> {
        if self.is_held {
            retry_once(|| driver.own_process().unlock())?;
            self.is_held = false;
        }
        Ok(())
    }
}
