//! Owns a process's large device allocations, and moves them off the GPU and back.
//!
//! [`Memory`] serves the application's allocation calls. [`Lifecycle`] suspends and resumes,
//! one [`Session`] at a time.

#![forbid(unsafe_code)]

mod background;
mod block;
mod config;
mod driver_image;
mod error;
mod lifecycle;
mod memory;
mod obstacles;
mod progress;
mod saved;

pub use config::{Config, KeepImage};
pub use driver_image::{DRIVER_IMAGE, DriverImage};
pub use error::{Cause, Error};
pub use lifecycle::quiesce::Gate;
pub use lifecycle::session::{Session, Spare};
pub use lifecycle::{Lifecycle, Options};
pub use memory::*;
pub use obstacles::Obstacle;
pub use progress::{Absence, LifecycleStatus, Report};
