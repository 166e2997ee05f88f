//! Where device memory waits while a process is suspended.

mod buffer;
mod copy;
mod index;
mod reclaim;
mod room;

pub use buffer::HostBuffer;
pub use copy::{Stager, copy_uncached};
pub use index::{Form, Index, Tile};
pub use reclaim::{take_back, zero_pages};
pub use room::Room;
