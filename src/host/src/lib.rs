//! Linux plumbing that the library and the commands share.

mod cores;
mod guardian;
mod helper;
pub mod locks;
mod memory;
mod open_folder;
pub mod proc_files;
mod process;
mod random;
pub mod tcp;

pub use cores::{cores, cores_on, has_cores_on, use_all_cores_of_the_process};
pub use guardian::{GUARDIAN_COMMAND, Guarded, be_guardian};
pub use helper::{in_helper, with_signals_blocked};
pub use memory::{is_in_memory, memory_limits};
pub use open_folder::{OpenFolder, Writer, open_output};
pub use process::{CONTROL_THREAD, Target, all_processes, preloaded_processes};
pub use random::random_id;
