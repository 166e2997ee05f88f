//! The keeper's daemon, and the client through which processes and the command reach it.
//!
//! The engine does the uploads. This crate decides what is held, and carries the memory across.

#![forbid(unsafe_code)]

mod booking;
mod client;
mod daemon;
mod endpoint;
mod line;
mod messages;

pub use booking::Booking;
pub use client::Prepared;
pub use daemon::serve;
pub use endpoint::KeeperEndpoint;
pub use messages::{GpuStatus, ImageStatus, Status};
