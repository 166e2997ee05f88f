//! The steps of a command, by the names that `status`, logs and traces show.

use strum::{Display, IntoStaticStr, VariantArray};

/// One step of a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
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
