//! Where device memory waits while a process is suspended.

mod buffer;
mod copy;
mod disk;
mod format;
mod index;
mod reader;
mod reclaim;
mod shared;
mod threads;
mod writer;

pub use buffer::{HostBuffer, PAGE};
pub use copy::{Stager, copy_uncached};
pub use format::{Contents, Defect, Origin, VERSION};
pub use index::{Form, Index, Tile};
pub use reader::{EXTENSION, Reader};
pub use reclaim::{take_back, zero_pages};
pub use shared::SharedBuffer;
pub use threads::{share_out, side_by_side};
pub use writer::Writer;
