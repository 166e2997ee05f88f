//! Where device memory waits while a process is suspended.

mod buffer;
mod copy;
mod room;

pub use buffer::HostBuffer;
pub use copy::copy_uncached;
pub use room::Room;
