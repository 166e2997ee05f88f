//! `cuMemAlloc` and `cuMemFree`.

use super::{
    LeftToDriver, Memory, Reason, Remap, Shareable,
    inventory::Standing,
    sharing::holders::Sharing,
    sharing::loans::Loans,
    slab::{Slab, SlabKey},
};
use crate::block::Block;
use gpuckpt_cuda::{
    Address, AllocationProp, Code, Context, CuResult, Device, DeviceAttribute,
    HANDLE_TYPE_DESCRIPTOR, Span, Stream, unmap_for_good, with_reservation,
};
use std::collections::{BTreeMap, BTreeSet};

pub(super) const USAGE_HW_DECOMPRESS: u16 = 2;

/// Memory that stands in for `cuMemAlloc`'s.
pub(super) struct Allocation {
    /// The mapped range: the size, rounded up to the mapping granularity.
    pub span: Span,
    /// The size that the application asked for.
    pub size: usize,
    pub prop: AllocationProp,
    /// The context whose end frees it.
    pub context: Context,
    pub id: u64,
    pub sync_memops: bool,
    pub sharing: Sharing,
    /// Set if the application knows only the small allocations that are cut from it.
    pub slab: Option<Slab>,
    /// Whether it is one of those, on its way out. It then has its slab's id.
    pub is_piece: bool,
}

impl Allocation {
    pub fn device(&self) -> Device {
        Device(self.prop.location.id)
    }

    pub fn standing(&self, loans: &Loans) -> Standing {
        if self.is_left_as_small() {
            return Standing::Stays(Reason::Small, None);
        }
        Standing::of(self.id, self.sharing.pinned, self.sharing.borrowed(), loans)
    }

    /// Whether it is a slab that is mostly padding, and has never been shared or moved.
    pub fn is_left_as_small(&self) -> bool {
        let Sharing { pinned, has_handle, .. } = self.sharing;
        let is_shared = pinned.is_some() || has_handle || self.sharing.is_import();
        !is_shared
            && self
                .slab
                .as_ref()
                .is_some_and(|slab| !slab.has_moved && slab.used() <= self.span.len / 2)
    }

    /// What the application has allocated at `address`, as large as it has asked for.
    pub fn range_at(&self, address: Address) -> Option<Span> {
        match &self.slab {
            Some(slab) => slab.piece_at(address).map(|(span, _)| span),
            None => Some(Span { len: self.size, ..self.span }).filter(|span| address < span.end()),
        }
    }
}

/// Everything that is allocated by address and not freed, except for the pools' large allocations.
#[derive(Default)]
pub(super) struct Allocations {
    pub ours: BTreeMap<Address, Allocation>,
    pub slabs_with_room: BTreeSet<SlabKey>,
    /// With the context whose end frees it, if one does.
    pub drivers: BTreeMap<Address, (LeftToDriver, Option<Context>)>,
}

impl Allocations {
    /// The start of our allocation whose mapping holds `address`.
    pub fn start_of(&self, address: Address) -> Option<Address> {
        let (&start, allocation) = self.ours.range(..=address).next_back()?;
        (address < allocation.span.end()).then_some(start)
    }

    pub fn containing(&self, address: Address) -> Option<&Allocation> {
        self.ours.get(&self.start_of(address)?)
    }

    pub fn containing_mut(&mut self, address: Address) -> Option<&mut Allocation> {
        let start = self.start_of(address)?;
        self.ours.get_mut(&start)
    }

    /// Changes why the driver's allocation that holds `address` is left to it.
    pub fn relabel(&mut self, address: Address, reason: Reason) {
        if let Some((start, (left, _))) = self.drivers.range_mut(..=address).next_back()
            && address - start < left.size as u64
        {
            left.reason = reason;
        }
    }
}

impl Memory {
    /// `cuMemAlloc`. It never synchronises a context.
    pub fn allocate(
        &self,
        size: usize,
        by_driver: impl Fn() -> Result<Address, Code>,
    ) -> Result<Address, Code> {
        let Ok((context, device)) = self.driver.current() else { return by_driver() };
        let reason = match self.granularity(device) {
            Ok(granularity) if size == 0 || (size < granularity && self.remap == Remap::Large) => {
                Reason::Small
            }
            Ok(_) if !self.contexts.is_followed(context, device) => Reason::UnknownContext,
            Ok(granularity) => {
                self.check_call_is_allowed()?;
                let serve = || match size.checked_next_multiple_of(granularity) {
                    _ if size < granularity => {
                        self.allocate_piece(size, granularity, context, device)
                    }
                    len => self.allocate_remappable(
                        size,
                        len.ok_or(Code::OUT_OF_MEMORY)?,
                        context,
                        device,
                    ),
                };
                match self.with_spare_memory(serve) {
                    Ok(address) => return Ok(address),
                    Err(Code::DEINITIALIZED) => return Err(Code::DEINITIALIZED),
                    Err(_) => Reason::NotRemappable,
                }
            }
            Err(reason) => reason,
        };
        let address = self.allocate_by_driver(size, device, by_driver)?;
        self.note_drivers(address, LeftToDriver { size, device, reason }, Some(context));
        Ok(address)
    }

    /// The pitch that `cuMemAllocPitch` gives rows of `width` bytes on the current device.
    pub fn pitch(&self, width: usize) -> Option<usize> {
        let (_, device) = self.driver.current().ok()?;
        let alignment = self.driver.attribute(device, DeviceAttribute::TEXTURE_ALIGNMENT).ok()?;
        width.checked_next_multiple_of(alignment.try_into().ok()?)
    }

    /// `cuMemFree`. Like the driver's, it first waits for the work that may use the memory.
    pub fn free(&self, address: Address, by_driver: impl FnOnce() -> CuResult) -> CuResult {
        let pooled = self.is_pooled(address);
        if !pooled && !self.is_freeable(address) {
            return self.free_drivers(address, by_driver);
        }
        if self.driver.current().is_ok() {
            self.check_call_is_allowed()?;
        }
        if pooled { self.free_pooled(address, None) } else { self.retire(self.take(address)?) }
    }

    /// `cuMemFreeAsync`, which also takes memory from `cuMemAlloc`.
    pub fn free_on_stream(
        &self,
        address: Address,
        stream: Stream,
        by_driver: impl FnOnce() -> CuResult,
    ) -> CuResult {
        let pooled = self.is_pooled(address);
        // A capture can only free what a graph has allocated, and the driver says so.
        if !(pooled || self.is_freeable(address)) || self.driver.is_capturing(stream)? {
            return self.free_drivers(address, by_driver);
        }
        if pooled {
            return self.free_pooled(address, Some(stream));
        }
        self.driver.beside_captures(|| self.driver.cuStreamSynchronize(stream))?;
        self.discard(self.take(address)?)
    }

    /// Releases an allocation that is out of the table, once the GPU has done with it.
    pub(super) fn retire(&self, allocation: Allocation) -> CuResult {
        if let Some(_hold) = self.contexts.sync_lock.try_hold() {
            return self.wait_for_users(&allocation).and(self.discard(allocation));
        }
        // Our synchronise would ruin a capture, so the memory stays until none is open. The caller
        // still gets its wait, from a free of the driver's own.
        self.deferred.lock().push(allocation);
        let spare = || self.driver.cuMemFree_v2(self.driver.allocate(2 << 20)?);
        let _ = self.driver.beside_captures(spare);
        self.release_deferred();
        Ok(())
    }

    /// Releases the memory of frees that met a capture, unless one is still open.
    pub(super) fn release_deferred(&self) {
        if !self.deferred.lock().is_empty()
            && let Some(_hold) = self.contexts.sync_lock.try_hold()
        {
            self.release_deferred_held();
        }
    }

    /// The same, for a caller that keeps captures away itself.
    pub(super) fn release_deferred_held(&self) {
        let deferred = std::mem::take(&mut *self.deferred.lock());
        for allocation in deferred {
            // Nobody is left to tell, and a dead context reports itself at its next call.
            let _ = self.wait_for_users(&allocation).and(self.discard(allocation));
        }
    }

    /// Releases an allocation that is out of the table and not in use.
    pub(super) fn discard(&self, allocation: Allocation) -> CuResult {
        self.forget(allocation.span);
        if allocation.is_piece {
            let empty_slab = self.allocations.write().give_back(&allocation);
            return empty_slab.map_or(Ok(()), |slab| self.discard(slab));
        }
        let kept = self.keep_for_borrowers(&allocation);
        Ok(unmap_for_good(self.driver, allocation.span).and(kept)?)
    }

    pub(super) fn allocation_blocks(&self) -> Vec<Block> {
        let (peers, mut allocations) = (self.peers.read(), self.allocations.write());
        let movable = allocations
            .ours
            .values_mut()
            .filter(|allocation| allocation.standing(&self.loans) == Standing::Moves);
        let block = |a: &mut Allocation| {
            if let Some(slab) = &mut a.slab {
                slab.has_moved = true;
            }
            let view = peers.view(a.span, a.context, a.device());
            Block::mapped_once(a.prop, view).named(a.id, a.sharing.has_handle)
        };
        movable.map(block).collect()
    }

    /// With a block for each that can be unmapped and mapped again.
    pub(super) fn borrowed_allocations(&self) -> Vec<(Shareable, Option<Block>)> {
        let (peers, allocations) = (self.peers.read(), self.allocations.read());
        let borrowed = |a: &Allocation| {
            let block = || Block::mapped_once(a.prop, peers.view(a.span, a.context, a.device()));
            Some((a.sharing.borrowed()?, a.sharing.pinned.is_none().then(block)))
        };
        allocations.ours.values().filter_map(borrowed).collect()
    }

    pub(super) fn note_drivers(
        &self,
        address: Address,
        left: LeftToDriver,
        owner: Option<Context>,
    ) {
        self.marks.forget(Span { address, len: left.size });
        self.allocations.write().drivers.insert(address, (left, owner));
    }

    fn free_drivers(&self, address: Address, free: impl FnOnce() -> CuResult) -> CuResult {
        // The driver must not take a second free of a slab's first piece for one of the slab.
        if self.allocations.read().containing(address).is_some_and(|ours| ours.slab.is_some()) {
            return Err(Code::INVALID_VALUE);
        }
        // Taken out first, since another thread may get the address as soon as it is free.
        let Some((left, owner)) = self.allocations.write().drivers.remove(&address) else {
            return free();
        };
        self.forget(Span { address, len: left.size });
        self.freed_by_driver(left.size);
        free().inspect_err(|_| self.note_drivers(address, left, owner))
    }

    /// The size of the mapping for `size` bytes, or why there will be none.
    pub(super) fn mapped_size(&self, size: usize, device: Device) -> Result<usize, Reason> {
        match self.granularity(device)? {
            granularity if size < granularity => Err(Reason::Small),
            granularity => size.checked_next_multiple_of(granularity).ok_or(Reason::NotRemappable),
        }
    }

    fn granularity(&self, device: Device) -> Result<usize, Reason> {
        if self.remap == Remap::Off {
            return Err(Reason::RemapOff);
        }
        self.driver.granularity(&AllocationProp::on(device)).map_err(|_| Reason::NotRemappable)
    }

    pub(super) fn allocate_remappable(
        &self,
        size: usize,
        len: usize,
        context: Context,
        device: Device,
    ) -> Result<Address, Code> {
        // It can do what the driver's own memory can.
        let has =
            |attribute| self.driver.attribute(device, attribute).is_ok_and(|value| value != 0);
        let prop = AllocationProp {
            handle_types: HANDLE_TYPE_DESCRIPTOR
                * u32::from(has(DeviceAttribute::HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)),
            rdma_capable: has(DeviceAttribute::GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED).into(),
            usage: USAGE_HW_DECOMPRESS
                * u16::from(has(DeviceAttribute::MEM_DECOMPRESS_ALGORITHM_MASK)),
            ..AllocationProp::on(device)
        };
        self.taking_room(device, len, || {
            let peers = self.peers.read();
            let span = with_reservation(self.driver, len, |span| {
                Block::create(self.driver, prop, peers.view(span, context, device)).map(|()| span)
            })?;
            Ok(self.insert(span, size, prop, context, Sharing::default()))
        })
    }

    pub(super) fn insert(
        &self,
        span: Span,
        size: usize,
        prop: AllocationProp,
        context: Context,
        sharing: Sharing,
    ) -> Address {
        let allocation = Allocation {
            span,
            size,
            prop,
            context,
            id: self.new_id(),
            sync_memops: false,
            sharing,
            slab: None,
            is_piece: false,
        };
        self.forget(span);
        self.allocations.write().ours.insert(span.address, allocation);
        span.address
    }

    fn is_freeable(&self, address: Address) -> bool {
        self.allocations.read().containing(address).is_some_and(|found| {
            !found.sharing.is_import()
                && found.range_at(address).is_some_and(|it| it.address == address)
        })
    }

    fn take(&self, address: Address) -> Result<Allocation, Code> {
        let mut allocations = self.allocations.write();
        let is_in_slab = allocations.containing(address).is_some_and(|found| found.slab.is_some());
        let taken = if is_in_slab {
            allocations.take_piece(address)
        } else {
            allocations.ours.remove(&address)
        };
        taken.ok_or(Code::INVALID_VALUE)
    }

    /// Synchronises the contexts that can reach an allocation.
    fn wait_for_users(&self, allocation: &Allocation) -> CuResult {
        let users = self.peers.read().users(allocation.context);
        Ok(users.into_iter().try_for_each(|context| self.driver.synchronize(context))?)
    }

    /// Fails as the driver's allocation calls do under a capture that forbids them, or after a
    /// kernel's fault. Freeing null makes those checks and nothing else.
    fn check_call_is_allowed(&self) -> CuResult {
        Ok(self.driver.cuMemFree_v2(0)?)
    }
}
