//! The keeper's daemon, and the client through which processes and the command reach it.
//!
//! The daemon holds images in pinned memory, uploads them into memory of its own, and exports that.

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
