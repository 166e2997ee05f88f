//! The broker's side of an unprivileged container's snapshots. Nothing here trusts the container.
//!
//! `caller` learns from the kernel who asks, and `rights` holds a snapshot against that. `confined` runs CRIU
//! in the container. `draft` is a snapshot that is being taken, and `loan` one that is being restored.

mod caller;
mod cgroups;
mod confined;
mod draft;
mod kernel;
mod loan;
mod rights;
mod saved_threads;
mod scope;
mod seccomp;

pub use caller::Caller;
pub use confined::Workshop;
pub use criu_confine::FILE as PLUGIN;
pub use draft::Draft;
pub use loan::Loan;
pub use scope::{SCOPE_MOUNT, scope_of};
