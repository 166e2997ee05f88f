//! Takes one or more processes through a command, so that all succeed or all go back.
//!
//! The `gpuckpt` command runs this, and so does a process that gets a signal or a plain request.

#![forbid(unsafe_code)]

mod admission;
pub mod device_map;
mod drain;
mod gpus;
mod group;
#[cfg(test)]
mod model;
mod procedure;
mod swap;
mod tree;

pub use gpus::{Gpu, ListGpus, ask_nvidia_smi, check_nvidia_smi, remember_nvidia_smi};
pub use group::{Local, Steps};
pub use procedure::{carry_out, with_room};
pub use swap::{Side, Swapped, swap};
pub use tree::{Choice, choose};
