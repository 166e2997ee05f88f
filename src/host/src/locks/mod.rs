//! The file locks through which processes hold room on a GPU and on the host, without a daemon.
//!
//! Those are POSIX locks on byte ranges of empty files in the runtime folder. The kernel ends them with
//! their process, tells who holds one, and gives none to a forked child.

mod folder;
mod gpu;
mod holder;
mod host_memory;
mod ranges;
mod runtime_folder;

pub use folder::lock_folder;
pub use gpu::{Allocation, GpuLock, Restore, close_kept_files};
pub use holder::{Holder, SQUATTER_LIMIT, Waited, wait};
pub use host_memory::HostReservation;
pub use runtime_folder::{RUNTIME_FOLDER, make_runtime_folder, make_runtime_folder_above};
