//! Saves a process tree to a folder, and starts it again from there.
//!
//! ```text
//! take:    check > suspend to gpu/ > sockets step aside > CRIU dumps to criu/ > snapshot.json
//! restore: check > CRIU restores, while host memory is filled and gpu/ arrives > sockets take their names > resume
//! ```
//!
//! In an unprivileged container, both ask a `broker` for CRIU's part. `container` is that broker's side.

#![deny(unsafe_code)]

mod broker;
mod checksums;
mod connections;
pub mod container;
mod criu;
mod criu_images;
mod driver_sockets;
mod dump;
mod forwarder;
mod head_start;
mod launch;
mod links;
mod machine;
mod manifest;
mod memory_fill;
mod monitors;
mod obstacles;
mod outer_files;
mod parent;
mod pids;
mod ports;
mod restore;
mod seal;
mod shared_files;
mod staging;
mod stdio;
mod stopped;
mod take;
mod terminal;
mod trust;
mod userfaults;
mod watchdog;

pub use broker::{Broker, Lent};
pub use checksums::verify;
pub use criu::check_criu;
pub use forwarder::SignalForwarder;
pub use launch::{Difference, Launch};
pub use machine::Machine;
pub use manifest::{Folder, Manifest};
pub use parent::{PARENT_COMMAND, be_parent};
pub use pids::leave_a_gap;
pub use restore::{Arrival, Ending, Plan, Restore, Restored, check, check_machine, restore};
pub use staging::{Staging, has_images_in, room_for_a_snapshot};
pub use stopped::{end, go_on};
pub use take::{Afterwards, Take, take};
pub use trust::other_writer;

use gpuckpt_protocol::{Failure, Request, Status};
use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

/// Carries out a request on processes, as one.
pub type CarryOut<'a> = &'a dyn Fn(&Request, &[u32]) -> Result<Vec<Status>, Failure>;

/// Does the work of CRIU's action script, if that is what this process has been started for.
pub fn as_action_script() -> Option<std::io::Result<()>> {
    seal::as_action_script().or_else(memory_fill::as_action_script)
}

/// The path under which a child runs this very program, also after an upgrade has replaced its file.
pub fn this_program() -> PathBuf {
    format!("/proc/{}/exe", std::process::id()).into()
}

/// Makes a failure that says what could not be done to `path`.
fn cannot<E: Display>(verb: &str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Failure {
    move |error| Failure::refusal(format!("cannot {verb} {:?}: {error}", path.as_ref()))
}
