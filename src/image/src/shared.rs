//! Host memory that a second process can map and pin.
//!
//! Its owner holds a POSIX lock on it. A forked child does not inherit that, so the lock ends exactly
//! when the owner drops the memory or dies.

use crate::buffer::{HUGE_PAGE, prefer_node};
use memmap2::{MmapOptions, MmapRaw};
use rustix::{
    fs::{
        FlockOperation, MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fcntl_lock, fstat,
        ftruncate, memfd_create,
    },
    io::retry_on_intr,
    mm::{MapFlags, ProtFlags, mmap},
};
use std::{
    io,
    ops::{Deref, DerefMut, Range},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

/// It gives pages back once its length has fallen by one part in this many.
const MAX_SLACK: usize = 8;

/// A memfd of a fixed size, of which the first bytes are in use.
pub struct SharedBuffer {
    file: OwnedFd,
    /// The file is mapped into this, at a multiple of the huge page size.
    addresses: MmapRaw,
    limit: usize,
    len: usize,
    /// The bytes that may have pages.
    backed: usize,
    generation: u64,
    is_owner: bool,
}

impl SharedBuffer {
    /// It gains and loses pages in pieces of this size.
    pub const PIECE: usize = 32 << 20;

    /// An empty one that can grow to `limit` bytes, on the NUMA node `node` as long as that has room.
    pub fn new(limit: usize, node: Option<usize>) -> io::Result<Self> {
        let file = memfd_create("gpuckpt-image", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, limit.next_multiple_of(Self::PIECE) as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
        fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)?;
        let mut buffer = Self::open(file)?;
        (buffer.len, buffer.is_owner) = (0, true);
        prefer_node(buffer.start(), buffer.limit, node);
        Ok(buffer)
    }

    /// Maps all of another process's buffer. Its bytes can change at any time, so they are only
    /// good for handing to the driver.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the memory could be cut short"));
        }
        let limit = fstat(&file)?.st_size as usize;
        let addresses = MmapOptions::new().len(limit + HUGE_PAGE).no_reserve_swap().map_anon()?;
        let (addresses, len) = (addresses.into(), limit);
        let buffer =
            Self { file, addresses, limit, len, backed: 0, generation: 0, is_owner: false };
        let (rights, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: it replaces a part of our own mapping, which nothing refers to yet.
        unsafe { mmap(buffer.start().cast(), limit, rights, flags, &buffer.file, 0) }?;
        buffer.advise(0..limit, libc::MADV_DONTFORK)?;
        // The rest only tunes, and some kernels and sandboxes refuse it.
        let _ = buffer.advise(0..limit, libc::MADV_DONTDUMP);
        let _ = buffer.advise(0..limit, libc::MADV_HUGEPAGE);
        Ok(buffer)
    }

    /// Waits until the owner of the buffer behind `file` has dropped it, or has died.
    pub fn await_end(file: BorrowedFd) -> io::Result<()> {
        Ok(retry_on_intr(|| fcntl_lock(file, FlockOperation::LockShared))?)
    }

    /// Changes whenever pages are given back. What another process has pinned is then stale.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Changes the length. Returns the pieces that are new, for [`Self::make_huge`].
    pub fn resize(&mut self, len: usize) -> io::Result<Vec<Range<usize>>> {
        if len > self.limit {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let (old, needed) = (self.backed, len.next_multiple_of(Self::PIECE));
        (self.len, self.backed) = (len, old.max(needed));
        if needed < old - old / MAX_SLACK {
            let _ = self.advise(needed..old, libc::MADV_REMOVE);
            (self.backed, self.generation) = (needed, self.generation + 1);
        }
        Ok((old..needed).step_by(Self::PIECE).map(|start| start..start + Self::PIECE).collect())
    }

    /// Puts huge pages behind a new piece. Most hosts give shared memory none by themselves, and
    /// small ones fill four times slower.
    pub fn make_huge(&self, piece: Range<usize>) {
        // The kernel only collapses a range that has a page.
        for start in piece.clone().step_by(HUGE_PAGE) {
            let _ = self.advise(start..start + 1, libc::MADV_POPULATE_WRITE);
        }
        let _ = self.advise(piece, libc::MADV_COLLAPSE);
    }

    fn start(&self) -> *mut u8 {
        self.addresses.as_mut_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE))
    }

    fn advise(&self, range: Range<usize>, advice: libc::c_int) -> io::Result<()> {
        let start = self.start().wrapping_add(range.start);
        // SAFETY: the range is in our mapping. Only `MADV_REMOVE` changes bytes, and it is used while
        // nothing borrows them.
        let failed = unsafe { libc::madvise(start.cast(), range.len(), advice) };
        if failed == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

impl AsFd for SharedBuffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: so many bytes are mapped for as long as `self` lives, and the file cannot shrink.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for SharedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed for writing.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        // A forked child may have the descriptor, and would keep the pages.
        if self.is_owner {
            let _ = self.resize(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = SharedBuffer::PIECE;

    #[test]
    fn pages_stay_until_the_generation_changes() {
        let mut owner = SharedBuffer::new(20 * PIECE, None).unwrap();
        let other = SharedBuffer::open(owner.as_fd().try_clone_to_owned().unwrap()).unwrap();
        assert_eq!(owner.resize(15 * PIECE + 1).unwrap().len(), 16);
        (owner[0], owner[15 * PIECE]) = (1, 2);
        owner.make_huge(0..PIECE);
        assert!(owner.resize(14 * PIECE).unwrap().is_empty());
        assert_eq!((owner.generation(), other[0], other[15 * PIECE]), (0, 1, 2));
        owner.resize(13 * PIECE).unwrap();
        assert_eq!((owner.generation(), other[0], other[15 * PIECE]), (1, 1, 0));
        assert!(owner.resize(20 * PIECE + 1).is_err());
        drop(owner);
        assert_eq!(other[0], 0);
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        assert!(SharedBuffer::open(memfd_create("plain", MemfdFlags::CLOEXEC).unwrap()).is_err());
    }
}
