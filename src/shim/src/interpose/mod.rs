//! Catches the application's calls: the driver's functions, however they are found, and `mmap`.

mod deepbind;
pub(crate) mod host_maps;
mod lookup;
mod trampoline;
