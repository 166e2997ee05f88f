//! What a cycle has taken off the GPU, and how it is put back.

pub(crate) mod borrowings;
mod discards;
pub(crate) mod footprint;
pub(crate) mod host_blocks;
mod incoming;
mod keeper_uploads;
mod kernel_cache;
mod retention;
pub(crate) mod saved_device;
pub(crate) mod saved_memory;
