//! The keeper's daemon, and the client through which processes and the command reach it.
//!
//! The engine does the uploads. This crate decides what is held, and carries the memory across.

#![forbid(unsafe_code)]

mod booking;
mod client;
mod daemon;
mod line;
mod messages;
mod place;

pub use booking::Booking;
pub use client::Prepared;
pub use daemon::serve;
pub use messages::{GpuStatus, ImageStatus, Status};
pub use place::Place;
