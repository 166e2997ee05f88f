//! The steps of a command, by the names that `status`, logs and traces show.

/// One step of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Refusals, before anything is touched.
    Check,
    /// Run the application's callbacks.
    Callbacks,
    /// Close the gate and wait for the GPU.
    Drain,
    /// Copy device memory to the image.
    CopyOut,
    /// Unmap the memory that is borrowed from other processes.
    Detach,
    /// Release device memory, keeping its addresses.
    Unmap,
    /// Make the contexts smaller.
    Shrink,
    /// `cuCheckpointProcessLock`.
    DriverLock,
    /// `cuCheckpointProcessCheckpoint`.
    DriverCheckpoint,
    /// `cuCheckpointProcessRestore`.
    DriverRestore,
    /// `cuCheckpointProcessUnlock`.
    DriverUnlock,
    /// Put the contexts' limits back.
    Grow,
    /// Map device memory and fill it from the image.
    CopyIn,
    /// Map the borrowed memory again.
    Attach,
    /// Open the gate.
    Open,
}

impl Phase {
    /// The name in reports and logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Check => "check",
            Self::Callbacks => "callbacks",
            Self::Drain => "drain",
            Self::CopyOut => "copy_out",
            Self::Detach => "detach",
            Self::Attach => "attach",
            Self::Unmap => "unmap",
            Self::Shrink => "shrink",
            Self::Grow => "grow",
            Self::DriverLock => "driver_lock",
            Self::DriverCheckpoint => "driver_checkpoint",
            Self::DriverRestore => "driver_restore",
            Self::DriverUnlock => "driver_unlock",
            Self::CopyIn => "copy_in",
            Self::Open => "open",
        }
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}
