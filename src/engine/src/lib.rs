//! Owns a process's large device allocations, and moves them off the GPU and back.
//!
//! [`Memory`] serves the application's allocation calls. [`Lifecycle`] suspends and resumes,
//! one [`Session`] at a time.

#![forbid(unsafe_code)]

mod block;
mod borrowings;
mod buffers;
mod config;
mod driver_image;
mod error;
mod host_image;
mod keeper;
mod lifecycle;
mod memory;
mod needs;
mod obstacles;
mod ownership;
mod part;
mod placement;
mod plan;
mod progress;
mod quiesce;
mod session;
mod shrink;
mod stage;
mod stash;
mod store;
mod surveyor;
mod sync_lock;
mod tidy;
pub mod timeline;
mod transfer;
mod workers;

pub use config::{Config, KeepImage};
pub use driver_image::{DRIVER_IMAGE, DriverImage};
pub use error::{Cause, Error};
pub use keeper::*;
pub use lifecycle::{Lifecycle, Options};
pub use memory::*;
pub use needs::{GpuNeed, Needs};
pub use obstacles::Obstacle;
pub use placement::{RING_CORES, cores, has_cores_on, node_of};
pub use progress::{Phase, Report, Snapshot, State, Traffic};
pub use quiesce::Gate;
pub use session::{Session, Spare};
pub use stage::{Command, Stage};
pub use store::keep_image_files;
