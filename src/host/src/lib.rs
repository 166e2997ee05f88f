//! Linux plumbing that the library and the commands share.

mod cores;
mod helper;
mod memory;
mod open_folder;

pub use cores::{cores, cores_on, has_cores_on, use_all_cores_of_the_process};
pub use helper::{in_helper, with_signals_blocked};
pub use memory::{is_in_memory, memory_limits};
pub use open_folder::{OpenFolder, Writer, open_output};
