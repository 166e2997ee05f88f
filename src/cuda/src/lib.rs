//! The CUDA driver API, as far as gpuckpt uses it. Building needs no CUDA toolkit.
//!
//! Handles are opaque integers. As in C, a caller must not use one after destroying it.

mod api;
mod direct;
mod error;
mod leftovers;
mod module;
mod process;
mod ring;
mod stream;
mod table;
mod types;
mod view;

pub use api::retry_once;
pub use direct::{Direct, HostMemory, Pins};
pub use error::{CallError, Code, CuResult};
pub use leftovers::Resource;
pub use module::{Module, Scratch};
pub use process::Process;
pub use ring::{Lane, SLOTS_PER_LANE, across_mappings};
pub use table::{Driver, LIBRARY};
pub use types::*;
pub use view::{View, unmap_for_good, with_reservation};
