//! Allocations under the mapping granularity, which are cut from slabs of that size.
//!
//! The driver would do the same, but its slabs can be shared only by its own legacy IPC, which it
//! cannot checkpoint. A slab is one [`Allocation`], and is lent and moved as a whole. One that is
//! mostly padding is left to the driver, until the application takes an IPC handle in it.

use super::{
    Memory,
    allocations::{Allocation, Allocations},
    sharing::holders::Sharing,
    slab::{Piece, Slab, SlabKey},
};
use gpuckpt_cuda::{Address, Code, Context, Device, Span};

/// That of the driver's own small allocations.
const ALIGNMENT: usize = 512;

impl Allocation {
    pub(super) fn slab_key(&self) -> Option<SlabKey> {
        let gaps = self.slab.as_ref()?.free.iter().map(|gap| (gap.end - gap.start) as usize);
        Some((self.context, gaps.max()?, self.span.address))
    }
}

impl Allocations {
    /// Changes the slab at `start`, and keeps the index of free room right.
    fn change_slab<T>(&mut self, start: Address, change: impl FnOnce(&mut Slab) -> T) -> Option<T> {
        let allocation = self.ours.get_mut(&start)?;
        allocation.slab_key().map(|key| self.slabs_with_room.remove(&key));
        let result = allocation.slab.as_mut().map(change);
        self.slabs_with_room.extend(allocation.slab_key());
        result
    }

    fn cut_piece(&mut self, context: Context, size: usize, id: u64) -> Option<Address> {
        let len = size.next_multiple_of(ALIGNMENT);
        let fitting = (context, len, 0)..=(context, usize::MAX, Address::MAX);
        let &(_, _, start) = self.slabs_with_room.range(fitting).next()?;
        self.change_slab(start, |slab| {
            let address = slab.free.iter().find(|gap| gap.end - gap.start >= len as u64)?.start;
            slab.free.remove(Span { address, len }.range());
            slab.pieces.insert(address, Piece::new(size, id));
            Some(address)
        })?
    }

    /// Takes a piece out of its slab, as an allocation that is to be discarded.
    pub fn take_piece(&mut self, address: Address) -> Option<Allocation> {
        let whole = self.containing_mut(address)?;
        let pieces = &mut whole.slab.as_mut()?.pieces;
        let Piece { size, pinned, .. } = pieces.remove(&address)?;
        if pinned.is_some() {
            whole.sharing.pinned = pieces.values().filter_map(|piece| piece.pinned).max();
        }
        Some(Allocation {
            span: Span { address, len: size.next_multiple_of(ALIGNMENT) },
            size,
            sharing: Sharing::default(),
            slab: None,
            is_piece: true,
            ..*whole
        })
    }

    /// Makes a piece's room free. Returns its slab, out of the table, if that is now empty.
    pub fn give_back(&mut self, piece: &Allocation) -> Option<Allocation> {
        // The slab may have ended with its context.
        let whole = self.containing(piece.span.address).filter(|whole| whole.id == piece.id)?.span;
        let is_empty = self.change_slab(whole.address, |slab| {
            slab.free.insert(piece.span.range());
            let is_empty = slab.free.gaps(&whole.range()).next().is_none();
            if is_empty {
                slab.free.clear();
            }
            is_empty
        })?;
        if is_empty { self.ours.remove(&whole.address) } else { None }
    }
}

impl Memory {
    /// Serves `size` bytes from a slab of `granularity` bytes.
    pub(super) fn allocate_piece(
        &self,
        size: usize,
        granularity: usize,
        context: Context,
        device: Device,
    ) -> Result<Address, Code> {
        let id = self.new_id();
        if let Some(address) = self.allocations.write().cut_piece(context, size, id) {
            return Ok(address);
        }
        let start = self.allocate_remappable(granularity, granularity, context, device)?;
        let mut allocations = self.allocations.write();
        allocations.ours.entry(start).and_modify(|whole| whole.slab = Some(Slab::default()));
        // Another thread may have made room meanwhile, but this slab must not stay empty.
        allocations.change_slab(start, |slab| {
            let rest = start + size.next_multiple_of(ALIGNMENT) as u64..start + granularity as u64;
            slab.free.extend(Some(rest).filter(|rest| !rest.is_empty()));
            slab.pieces.insert(start, Piece::new(size, id));
        });
        Ok(start)
    }
}
