//! Saves a process tree to a folder, and starts it again from there.
//!
//! ```text
//! take:    check > suspend to gpu/ > sockets step aside > CRIU dumps to criu/ > snapshot.json
//! restore: check > CRIU restores, while gpu/ is read ahead or uploaded > sockets take their names > resume
//! ```

#![forbid(unsafe_code)]

mod checksums;
mod connections;
mod criu;
mod driver_sockets;
mod forwarder;
mod head_start;
mod links;
mod machine;
mod manifest;
mod monitors;
mod obstacles;
mod parent;
mod read_ahead;
mod restore;
mod seal;
mod shared_files;
mod stdio;
mod take;
mod terminal;
mod trust;
mod watchdog;

pub use checksums::verify;
pub use criu::check_criu;
pub use forwarder::SignalForwarder;
pub use machine::Machine;
pub use manifest::{Folder, Manifest};
pub use parent::{PARENT_COMMAND, be_parent};
pub use restore::{Restore, Restored, check, restore};
pub use seal::as_action_script;
pub use take::{Take, take};
pub use trust::{describe_writer, other_writer};

use gpuckpt_protocol::{Failure, Request, Status};
use std::{fmt::Display, path::Path};

/// Carries out a request on processes, as one.
pub type CarryOut<'a> = &'a dyn Fn(&Request, &[u32]) -> Result<Vec<Status>, Failure>;

/// Makes a failure that says what could not be done to `path`.
fn cannot<E: Display>(verb: &str, path: impl AsRef<Path>) -> impl FnOnce(E) -> Failure {
    move |error| Failure::refusal(format!("cannot {verb} {:?}: {error}", path.as_ref()))
}
