//! Where device memory waits while a process is suspended.

mod buffer;
mod copy;
mod disk;
mod error;
mod file;
mod format;
mod host_image;
mod index;
mod read_ahead;
mod reader;
mod reclaim;
mod shared;
mod store;
mod threads;
mod writer;

pub use buffer::{HostBuffer, PAGE};
pub use copy::{Stager, copy_uncached};
pub use error::StoreError;
pub use file::{ImageId, keep_image_files};
pub use format::{Contents, Defect, Origin, VERSION};
pub use host_image::HostImage;
pub use index::{Form, Index, Tile};
pub use read_ahead::read_ahead;
pub use reader::{EXTENSION, Reader};
pub use reclaim::{take_back, zero_pages};
pub use shared::{ForeignBuffer, SharedBuffer};
pub use store::{ImageStore, Sink, SinkRange, Source, slices};
pub use threads::{MAX_THREADS, each_in_parallel, share_out, side_by_side};
pub use writer::Writer;
