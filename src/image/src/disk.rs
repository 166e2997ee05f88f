//! A file that is open both through the page cache and past it.

use crate::PAGE;
use memmap2::{Mmap, MmapOptions};
use std::{
    fs::{File, OpenOptions},
    io,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

pub(crate) struct Disk {
    pub cached: File,
    /// `None` where the file system has no direct I/O.
    direct: Option<File>,
    /// Set once it has turned out to want another alignment.
    is_refused: AtomicBool,
    /// Never touched. It only serves to ask which pages are cached.
    map: OnceLock<Option<Mmap>>,
}

impl Disk {
    /// `options` are those with which the file is opened a second time.
    pub fn new(cached: File, options: &mut OpenOptions) -> Self {
        let same = format!("/proc/self/fd/{}", cached.as_raw_fd());
        let direct = options.custom_flags(libc::O_DIRECT).open(same).ok();
        Self { cached, direct, is_refused: AtomicBool::new(false), map: OnceLock::new() }
    }

    /// Runs `transfer` past the page cache, or through it where that is refused.
    pub fn directly(&self, mut transfer: impl FnMut(&File) -> io::Result<()>) -> io::Result<()> {
        match self.direct.as_ref().filter(|_| !self.is_refused.load(Relaxed)).map(&mut transfer) {
            Some(Err(error))
                if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EFAULT)) =>
            {
                self.is_refused.store(true, Relaxed);
                transfer(&self.cached)
            }
            Some(result) => result,
            None => transfer(&self.cached),
        }
    }

    /// Whether most of these whole pages are in the page cache.
    pub fn is_cached(&self, range: Range<usize>) -> bool {
        // SAFETY: no byte of the mapping is read, so a change to the file does no harm.
        let map = self.map.get_or_init(|| unsafe { MmapOptions::new().map(&self.cached) }.ok());
        let Some(map) = map.as_ref().filter(|map| range.end <= map.len()) else { return false };
        let (start, mut pages) =
            (map.as_ptr().wrapping_add(range.start), vec![0; range.len().div_ceil(PAGE)]);
        // SAFETY: the range is mapped, and `pages` has a byte for each of its pages.
        let failed =
            unsafe { libc::mincore(start.cast_mut().cast(), range.len(), pages.as_mut_ptr()) };
        failed == 0 && 2 * pages.iter().filter(|&page| page & 1 != 0).count() > pages.len()
    }
}
