//! Owns a process's large device allocations, and moves them off the GPU and back.
//!
//! [`Memory`] serves the application's allocation calls. [`Lifecycle`] suspends and resumes.

#![forbid(unsafe_code)]

mod config;
mod contexts;
mod error;
mod layout;
mod lifecycle;
mod memory;
mod placement;
mod plan;
mod progress;
mod quiesce;
mod stash;
mod sync_lock;
mod transfer;
mod workers;

pub use config::{Config, KeepImage};
pub use error::{Cause, Error, Outcome};
pub use layout::{Allocation, Layout, LeftToDriver, Reason};
pub use lifecycle::{Command, Lifecycle};
pub use memory::Memory;
pub use progress::{Phase, Report, Snapshot, State};
pub use quiesce::Gate;
