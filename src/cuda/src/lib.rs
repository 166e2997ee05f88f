//! The CUDA driver API, as far as gpuckpt uses it. Building needs no CUDA toolkit.
//!
//! Handles are opaque integers. As in C, a caller must not use one after destroying it.

mod api;
mod error;
mod ring;
mod table;
mod types;

pub use api::insist;
pub use error::{CallError, Code, CuResult};
pub use ring::{Lane, Ring, SLOTS_PER_LANE};
pub use table::{Driver, LIBRARY};
pub use types::*;
