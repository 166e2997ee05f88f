//! Host memory that a second process can map and pin.
//!
//! Its owner holds a POSIX lock on it. A forked child does not inherit that, so the lock ends exactly
//! when the owner drops the memory or dies.

use crate::buffer::{HUGE_PAGE, prefer_node};
use gpuckpt_cuda::HostMemory;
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

/// A memfd that cannot shrink, mapped whole.
struct Mapping {
    file: OwnedFd,
    /// The file is mapped into this, at a multiple of the huge page size.
    addresses: MmapRaw,
    len: usize,
}

impl Mapping {
    fn new(file: OwnedFd) -> io::Result<Self> {
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the memory could be cut short"));
        }
        let len = fstat(&file)?.st_size as usize;
        let addresses = MmapOptions::new().len(len + HUGE_PAGE).no_reserve_swap().map_anon()?;
        let mapping = Self { file, addresses: addresses.into(), len };
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces a part of our own mapping, which nothing refers to yet.
        unsafe { mmap(mapping.start().cast(), len, rights, flags, &mapping.file, 0) }?;
        mapping.advise(0..len, libc::MADV_DONTFORK)?;
        // The rest only tunes, and some kernels and sandboxes refuse it.
        let _ = mapping.advise(0..len, libc::MADV_DONTDUMP);
        let _ = mapping.advise(0..len, libc::MADV_HUGEPAGE);
        Ok(mapping)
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

/// All of another process's [`SharedBuffer`]. Its bytes can change at any time, so it gives no slice of
/// them, and only the driver reads them.
pub struct ForeignBuffer(Mapping);

impl ForeignBuffer {
    /// Maps the buffer behind `file`.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        Mapping::new(file).map(Self)
    }

    /// Waits until the owner of the buffer behind `file` has dropped it, or has died.
    pub fn await_end(file: BorrowedFd) -> io::Result<()> {
        Ok(retry_on_intr(|| fcntl_lock(file, FlockOperation::LockShared))?)
    }
}

// SAFETY: the mapping lasts as long as the value, and the file cannot shrink.
unsafe impl HostMemory for ForeignBuffer {
    fn as_raw(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(self.0.start(), self.0.len)
    }
}

/// A memfd of a fixed size, of which the first bytes are in use. Only this value writes to them.
pub struct SharedBuffer {
    mapping: Mapping,
    len: usize,
    /// The bytes that may have pages.
    backed: usize,
    generation: u64,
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
        let mapping = Mapping::new(file)?;
        prefer_node(mapping.start(), mapping.len, node);
        Ok(Self { mapping, len: 0, backed: 0, generation: 0 })
    }

    /// Changes whenever pages are given back. What another process has pinned is then stale.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Changes the length. Returns the pieces that are new, for [`Self::make_huge`].
    pub(crate) fn resize(&mut self, len: usize) -> io::Result<Vec<Range<usize>>> {
        if len > self.mapping.len {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let (old, needed) = (self.backed, len.next_multiple_of(Self::PIECE));
        (self.len, self.backed) = (len, old.max(needed));
        if needed < old - old / MAX_SLACK {
            let _ = self.mapping.advise(needed..old, libc::MADV_REMOVE);
            (self.backed, self.generation) = (needed, self.generation + 1);
        }
        Ok((old..needed).step_by(Self::PIECE).map(|start| start..start + Self::PIECE).collect())
    }

    /// Puts huge pages behind a new piece. Most hosts give shared memory none by themselves, and
    /// small ones fill four times slower.
    pub(crate) fn make_huge(&self, piece: Range<usize>) {
        // The kernel only collapses a range that has a page.
        for start in piece.clone().step_by(HUGE_PAGE) {
            let _ = self.mapping.advise(start..start + 1, libc::MADV_POPULATE_WRITE);
        }
        let _ = self.mapping.advise(piece, libc::MADV_COLLAPSE);
    }
}

impl AsFd for SharedBuffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mapping.file.as_fd()
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: so many bytes are mapped for as long as `self` lives, and the file cannot shrink.
        unsafe { std::slice::from_raw_parts(self.mapping.start(), self.len) }
    }
}

impl DerefMut for SharedBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed for writing.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.start(), self.len) }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        // A forked child may have the descriptor, and would keep the pages.
        let _ = self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = SharedBuffer::PIECE;

    fn byte(buffer: &ForeignBuffer, offset: usize) -> u8 {
        // SAFETY: the tests stay within the buffer, and nothing writes to it meanwhile.
        unsafe { buffer.as_raw().cast::<u8>().add(offset).read_volatile() }
    }

    #[test]
    fn pages_stay_until_the_generation_changes() {
        let mut owner = SharedBuffer::new(20 * PIECE, None).unwrap();
        let other = ForeignBuffer::open(owner.as_fd().try_clone_to_owned().unwrap()).unwrap();
        assert_eq!(owner.resize(15 * PIECE + 1).unwrap().len(), 16);
        (owner[0], owner[15 * PIECE]) = (1, 2);
        owner.make_huge(0..PIECE);
        assert!(owner.resize(14 * PIECE).unwrap().is_empty());
        assert_eq!((owner.generation(), byte(&other, 0), byte(&other, 15 * PIECE)), (0, 1, 2));
        owner.resize(13 * PIECE).unwrap();
        assert_eq!((owner.generation(), byte(&other, 0), byte(&other, 15 * PIECE)), (1, 1, 0));
        assert!(owner.resize(20 * PIECE + 1).is_err());
        drop(owner);
        assert_eq!(byte(&other, 0), 0);
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        assert!(ForeignBuffer::open(memfd_create("plain", MemfdFlags::CLOEXEC).unwrap()).is_err());
    }
}
