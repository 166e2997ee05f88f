//! Holds the application's driver calls while memory is away, and knows which are in flight.
//!
//! Each thread has a count on a cache line of its own, since a shared one costs over 100 ns a call.
//! A caller raises its count and then reads `STATE`; the closer sets `STATE` and then reads the
//! counts. With a fence on both sides, at least one sees the other. While `STATE` is 0 the
//! trampoline leaves its fence out, and the closer has the kernel run one on every thread instead.

pub(crate) mod alarm;
pub(crate) mod ending;
mod host_faults;
mod passage;
pub(crate) mod per_thread;
pub(crate) mod polling;
pub(crate) mod slot;
mod state;

pub use passage::*;
pub use state::*;
