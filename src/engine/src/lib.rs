//! Owns a process's large device allocations, and moves them off the GPU and back.
//!
//! [`Memory`] serves the application's allocation calls. [`Lifecycle`] suspends and resumes.

#![forbid(unsafe_code)]

mod block;
mod config;
mod driver_image;
mod error;
mod lifecycle;
mod memory;
mod obstacles;
mod placement;
mod plan;
mod progress;
mod quiesce;
mod shrink;
mod stash;
mod sync_lock;
mod transfer;
mod workers;

pub use config::{Config, KeepImage};
pub use driver_image::{DRIVER_IMAGE, DriverImage};
pub use error::{Cause, Error, Outcome};
pub use lifecycle::{Command, Lifecycle, Options};
pub use memory::*;
pub use obstacles::Obstacle;
pub use progress::{Phase, Report, Snapshot, State};
pub use quiesce::Gate;
