//! The driver's checkpoint of a process.

use crate::{CallError, CheckpointArgs, Driver, GpuPair, ProcessState, RestoreArgs, api::output};
use std::time::Duration;

type Result<T> = std::result::Result<T, CallError>;

/// A process, as the driver's checkpoint API sees it.
#[derive(Clone, Copy)]
pub struct Process<'a> {
    driver: &'a Driver,
    pid: i32,
}

impl Driver {
    /// The process with this pid, or with a thread of this id.
    pub fn process(&self, pid: u32) -> Process<'_> {
        Process { driver: self, pid: pid.cast_signed() }
    }

    /// The calling process.
    pub fn own_process(&self) -> Process<'_> {
        self.process(std::process::id())
    }
}

impl Process<'_> {
    /// Its state.
    pub fn state(self) -> Result<ProcessState> {
        output(|state| self.driver.cuCheckpointProcessGetState(self.pid, state))
    }

    /// The id of the driver's thread that checkpoints and restores it.
    pub fn restore_thread(self) -> Result<i32> {
        output(|thread| self.driver.cuCheckpointProcessGetRestoreThreadId(self.pid, thread))
    }

    /// Blocks its further driver calls.
    pub fn lock(self, timeout: Option<Duration>) -> Result<()> {
        let mut args = CheckpointArgs::default();
        args.0[0] = timeout.map_or(0, |time| time.as_millis().clamp(1, u32::MAX.into()) as u32);
        self.driver.cuCheckpointProcessLock(self.pid, &args)
    }

    /// Moves its contexts to host memory and lets go of the GPUs.
    pub fn checkpoint(self) -> Result<()> {
        // SAFETY: the default arguments hold no pointers.
        unsafe { self.driver.cuCheckpointProcessCheckpoint(self.pid, &CheckpointArgs::default()) }
    }

    /// Undoes [`Self::checkpoint`]. A device map is empty, or has a pair for every GPU.
    pub fn restore(self, device_map: &[GpuPair]) -> Result<()> {
        let args = RestoreArgs {
            pairs: device_map.first().map_or(0, |_| device_map.as_ptr().expose_provenance()),
            count: device_map.len() as u32,
            ..RestoreArgs::default()
        };
        // SAFETY: the address and count describe a slice, which the driver only reads.
        unsafe { self.driver.cuCheckpointProcessRestore(self.pid, &args) }
    }

    /// Undoes [`Self::lock`].
    pub fn unlock(self) -> Result<()> {
        self.driver.cuCheckpointProcessUnlock(self.pid, &CheckpointArgs::default())
    }
}
