//! One slab: the small allocations that are cut from it, and the room between them.

use super::Reason;
use gpuckpt_cuda::{Address, Context, Span};
use rangemap::RangeSet;
use std::collections::BTreeMap;

/// One allocation in a slab.
pub(super) struct Piece {
    /// The size that the application asked for.
    pub size: usize,
    pub id: u64,
    pub sync_memops: bool,
    /// In another process's slab: how often it was opened.
    pub opens: usize,
    /// Why it holds its slab on the GPU, if it does.
    pub pinned: Option<Reason>,
}

impl Piece {
    pub fn new(size: usize, id: u64) -> Self {
        Self { size, id, sync_memops: false, opens: 0, pinned: None }
    }
}

#[derive(Default)]
pub(super) struct Slab {
    pub pieces: BTreeMap<Address, Piece>,
    /// It then always moves, since it may be the keeper's memory, which the driver cannot restore.
    pub has_moved: bool,
    /// A piece that is freed comes here once the GPU has done with it. Another process's slab has none.
    pub free: RangeSet<Address>,
}

/// Orders the slabs of a context by their largest free range, for a best fit.
pub(super) type SlabKey = (Context, usize, Address);

impl Slab {
    pub fn used(&self) -> usize {
        self.pieces.values().map(|piece| piece.size).sum()
    }

    pub fn piece_at(&self, address: Address) -> Option<(Span, &Piece)> {
        let (&start, piece) = self.pieces.range(..=address).next_back()?;
        (address - start < piece.size as u64)
            .then_some((Span { address: start, len: piece.size }, piece))
    }
}
