//! Linux plumbing that the library and the commands share.

mod helper;
mod memory;
mod open_folder;

pub use helper::{in_helper, with_signals_blocked};
pub use memory::{is_in_memory, memory_limits};
pub use open_folder::{OpenFolder, Writer, open_output};
