//! Anonymous huge-page memory that forked children and core dumps leave out.

use gpuckpt_cuda::HostMemory;
use memmap2::{Advice, MmapMut, RemapOptions, UncheckedAdvice};
use std::{
    io,
    ops::{Deref, DerefMut},
};

/// The size of the host's pages.
pub const PAGE: usize = 4096;
pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// Unmapping holds a lock that the application's own `mmap` needs, so it goes in steps.
const RELEASE_STEP: usize = 256 << 20;
const MAX_NODES: usize = 1024;

/// A host image, or a staging ring. Pages are faulted in by whoever writes them first.
pub struct HostBuffer {
    map: MmapMut,
    len: usize,
}

impl HostBuffer {
    /// Maps `len` bytes, on the NUMA node `node` as long as that has room.
    pub fn new(len: usize, node: Option<usize>) -> io::Result<Self> {
        let map = MmapMut::map_anon(capacity(len))?;
        map.advise(Advice::DontFork)?;
        // The rest only tunes, and some kernels and sandboxes refuse it.
        let _ = map.advise(Advice::DontDump);
        let _ = map.advise(Advice::HugePage);
        prefer_node(map.as_ptr(), map.len(), node);
        Ok(Self { map, len })
    }

    /// Changes the length, and keeps the pages that are already faulted in.
    pub fn resize(&mut self, len: usize) -> io::Result<()> {
        // SAFETY: the mapping is anonymous, so all of it is backed, and nothing borrows it.
        unsafe { self.map.remap(capacity(len), RemapOptions::new().may_move(true)) }?;
        self.len = len;
        Ok(())
    }

    /// Lets the kernel take pages back when it runs short. Until a byte is written again, it may
    /// turn to zero at any time. Returns whether the kernel can do that.
    pub fn make_reclaimable(&mut self) -> bool {
        // SAFETY: nothing borrows the bytes, and any value is a valid `u8`.
        unsafe { self.map.unchecked_advise(UncheckedAdvice::Free) }.is_ok()
    }

    /// Gives the pages back at once, and leaves zeros.
    pub fn discard(&mut self) {
        // SAFETY: nothing borrows the bytes, and any value is a valid `u8`.
        let _ = unsafe { self.map.unchecked_advise(UncheckedAdvice::DontNeed) };
    }

    /// Gives the memory back without stalling other threads for long.
    pub fn release(mut self) {
        while self.len > RELEASE_STEP && self.resize(self.len - RELEASE_STEP).is_ok() {}
    }
}

/// Whole huge pages, which also makes recent kernels align the mapping.
fn capacity(len: usize) -> usize {
    len.max(1).next_multiple_of(HUGE_PAGE)
}

/// Has the pages of a mapping come from `node`, as long as that has room.
pub(crate) fn prefer_node(start: *const u8, len: usize, node: Option<usize>) {
    let Some(node) = node.filter(|&node| node < MAX_NODES) else { return };
    let mut mask = [0u64; MAX_NODES / 64];
    mask[node / 64] = 1 << (node % 64);
    let mode = libc::MPOL_PREFERRED;
    // SAFETY: the call only sets a policy, and reads `MAX_NODES` bits.
    unsafe { libc::syscall(libc::SYS_mbind, start, len, mode, &mask, MAX_NODES + 1, 0) };
}

// SAFETY: only a method that borrows the buffer for writing moves its mapping.
unsafe impl HostMemory for HostBuffer {
    fn as_raw(&self) -> *const [u8] {
        &raw const **self
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[..self.len]
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The line that `key` starts, in the smaps entry that holds the buffer.
    fn smaps_line(buffer: &HostBuffer, key: &str) -> String {
        let holds = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let hex = |text| usize::from_str_radix(text, 16).ok();
            Some((hex(start)?..hex(end)?).contains(&buffer.as_ptr().addr()))
        };
        let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let mut entry = smaps.lines().skip_while(|line| holds(line) != Some(true));
        entry.find(|line| line.starts_with(key)).unwrap().to_owned()
    }

    #[test]
    fn a_grown_buffer_keeps_its_bytes_and_stays_out_of_forks_and_dumps() {
        let mut buffer = HostBuffer::new(5, None).unwrap();
        buffer.copy_from_slice(b"bytes");
        buffer.resize(64 << 20).unwrap();
        assert_eq!((&buffer[..5], buffer.len()), (&b"bytes"[..], 64 << 20));
        let flags = smaps_line(&buffer, "VmFlags");
        assert!(flags.contains(" dc") && flags.contains(" dd"), "{flags}");
        let has_huge_pages = std::path::Path::new("/sys/kernel/mm/transparent_hugepage").exists();
        assert_eq!(flags.contains(" hg"), has_huge_pages);
    }

    #[test]
    fn a_buffer_prefers_its_node() {
        let buffer = HostBuffer::new(1, Some(0)).unwrap();
        let Ok(maps) = std::fs::read_to_string("/proc/self/numa_maps") else {
            return; // A kernel without NUMA.
        };
        assert!(maps.contains(&format!("{:x} prefer:0", buffer.as_ptr().addr())), "{maps}");
    }
}
