//! Chooses the blocks that leave a GPU, when a suspend may keep a share of its memory there.
//!
//! The image always holds every block. So more can leave later without a copy, and a block that has stayed
//! only counts as filled at the resume.

/// A block that is on the GPU.
#[derive(Clone, Copy)]
pub(crate) struct Resident {
    /// Its place among the device's blocks.
    pub place: usize,
    pub bytes: u64,
    /// Whether it comes back almost without the link.
    pub is_sparse: bool,
}

/// The places of the blocks that stay, which together have at most `limit` bytes.
///
/// Sparse blocks leave first. Within each kind it takes the largest that is not too much, or else the
/// smallest, so that little more leaves than must.
pub(crate) fn retain(blocks: Vec<Resident>, limit: u64) -> Vec<usize> {
    let mut excess = blocks.iter().map(|block| block.bytes).sum::<u64>().saturating_sub(limit);
    let (sparse, dense): (Vec<_>, Vec<_>) = blocks.into_iter().partition(|block| block.is_sparse);
    let mut staying = Vec::new();
    for mut kind in [sparse, dense] {
        kind.sort_by_key(|block| block.bytes);
        while excess > 0 && !kind.is_empty() {
            let chosen = kind.partition_point(|block| block.bytes <= excess).saturating_sub(1);
            excess = excess.saturating_sub(kind.remove(chosen).bytes);
        }
        staying.extend(kind.iter().map(|block| block.place));
    }
    staying.sort();
    staying
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sparse_blocks_leave_first_and_little_more_than_must() {
        let sizes = [(100, false), (10, false), (4, false), (50, true), (50, true)];
        let block = |(place, (bytes, is_sparse))| Resident { place, bytes, is_sparse };
        let staying = |limit| retain(sizes.into_iter().enumerate().map(block).collect(), limit);
        assert_eq!(staying(214), [0, 1, 2, 3, 4]);
        assert_eq!(staying(213), [0, 1, 2, 4]);
        assert_eq!(staying(114), [0, 1, 2]);
        assert_eq!(staying(103), [0]);
        assert_eq!(staying(104), [0, 2]);
        assert_eq!(staying(14), [1, 2]);
        assert_eq!(staying(0), [0usize; 0]);
    }
}
