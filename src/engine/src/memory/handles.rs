//! The calls of the application's own virtual memory management.

use super::{
    Memory, Reason, Remap,
    handle_table::{Entry, Mapping, virtual_handle},
};
use crate::block::Block;
use gpuckpt_cuda::{Access, Address, AllocationProp, Code, CuResult, MemHandle, Span};

impl Memory {
    /// `cuMemCreate`.
    pub fn create_handle(
        &self,
        size: usize,
        prop: AllocationProp,
        create: impl Fn() -> Result<MemHandle, Code>,
    ) -> Result<MemHandle, Code> {
        let create = || self.with_spare_memory(&create);
        let real =
            prop.location.device().map_or_else(create, |it| self.taking_room(it, size, create))?;
        let entry = Entry::of(real, prop, size);
        let (handle, entry) = if self.remap != Remap::Off {
            (virtual_handle(self.new_id()), entry)
        } else {
            (real, Entry { real: None, stays: Some(Reason::RemapOff), ..entry })
        };
        self.handles.lock().insert(handle, entry);
        Ok(handle)
    }

    /// Notes a reference to an imported handle or a multicast object.
    pub fn adopt_handle(&self, handle: MemHandle, reason: Reason) {
        let prop = AllocationProp::on(self.driver.current().unwrap_or_default().1);
        let entry = Entry { prop, stays: Some(reason), ..Entry::default() };
        self.handles.lock().entries.entry(handle).or_insert(entry).references += 1;
    }

    /// The driver's handle for one of the application's.
    pub fn real_handle(&self, handle: MemHandle) -> Result<MemHandle, Code> {
        self.handles.lock().real(handle)
    }

    /// Leaves a handle's memory to the driver from now on.
    pub fn pin_handle(&self, handle: MemHandle, reason: Reason) {
        self.handles.lock().pin(handle, reason);
    }

    /// Leaves the memory that is mapped in `span` to the driver from now on.
    pub fn pin_range(&self, span: Span, reason: Reason) {
        let mut handles = self.handles.lock();
        for handle in handles.overlapping(span).map(|mapping| mapping.handle).collect::<Vec<_>>() {
            handles.pin(handle, reason);
        }
        drop(handles);
        let mut allocations = self.allocations.write();
        allocations.relabel(span.address, reason);
        if let Some(allocation) = allocations.containing_mut(span.address) {
            allocation.sharing.pinned = Some(reason);
            let pieces =
                allocation.slab.iter_mut().flat_map(|slab| slab.pieces.range_mut(..span.end()));
            for (_, piece) in
                pieces.filter(|(start, piece)| span.address < *start + piece.size as u64)
            {
                piece.pinned = Some(reason);
            }
        }
    }

    /// `cuMemRelease`.
    pub fn release_handle(&self, handle: MemHandle) -> CuResult {
        let mut handles = self.handles.lock();
        let real = handles.real(handle)?;
        if real == handle {
            self.driver.cuMemRelease(handle)?;
        }
        let Some(entry) = handles.entries.get_mut(&handle) else { return Ok(()) };
        entry.references = entry.references.checked_sub(1).ok_or(Code::INVALID_VALUE)?;
        let unused = handles.take_if_unused(handle, &self.loans);
        drop(handles);
        unused.map_or(Ok(()), |entry| entry.release(self.driver))
    }

    /// `cuMemRetainAllocationHandle`.
    pub fn retain_handle(
        &self,
        address: Address,
        retain: impl FnOnce() -> Result<MemHandle, Code>,
    ) -> Result<MemHandle, Code> {
        self.check_not_served(Span { address, len: 1 })?;
        let mut handles = self.handles.lock();
        let real = retain()?;
        let Some(&Mapping { handle, .. }) = handles.overlapping(Span { address, len: 1 }).next()
        else {
            return Ok(real);
        };
        if handle != real {
            self.driver.cuMemRelease(real)?;
        }
        handles.entries.entry(handle).and_modify(|entry| entry.references += 1);
        Ok(handle)
    }

    /// `cuMemMap`. `map` gets the driver's handle.
    pub fn map_handle(
        &self,
        span: Span,
        offset: usize,
        handle: MemHandle,
        map: impl FnOnce(MemHandle) -> CuResult,
    ) -> CuResult {
        self.check_not_served(span)?;
        let mut handles = self.handles.lock();
        map(handles.real(handle)?)?;
        self.forget(span);
        if let Some(entry) = handles.entries.get_mut(&handle) {
            entry.mappings += 1;
            handles.mappings.insert(span.address, Mapping { span, offset, handle });
        }
        Ok(())
    }

    /// `cuMemUnmap`, of any number of mappings.
    pub fn unmap_range(&self, span: Span, unmap: impl FnOnce() -> CuResult) -> CuResult {
        self.check_not_served(span)?;
        let mut handles = self.handles.lock();
        unmap()?;
        let mut unused = Vec::new();
        for mapping in handles.overlapping(span).copied().collect::<Vec<_>>() {
            self.forget(mapping.span);
            handles.mappings.remove(&mapping.span.address);
            handles.access.values_mut().for_each(|ranges| ranges.remove(mapping.span.range()));
            handles.entries.entry(mapping.handle).and_modify(|entry| entry.mappings -= 1);
            unused.extend(handles.take_if_unused(mapping.handle, &self.loans));
        }
        drop(handles);
        unused.into_iter().map(|entry| entry.release(self.driver)).fold(Ok(()), Result::and)
    }

    /// `cuMemSetAccess`. `set` returns the list that the driver has accepted.
    pub fn set_access(
        &self,
        span: Span,
        set: impl FnOnce() -> Result<Vec<Access>, Code>,
    ) -> CuResult {
        self.check_not_served(span)?;
        let mut handles = self.handles.lock();
        for Access { location, flags } in set()?.into_iter().filter(|_| span.len > 0) {
            if flags != Access::READ_WRITE {
                self.marks.forget(span);
            }
            let ranges = handles.access.entry(location).or_default();
            if flags == 0 {
                ranges.remove(span.range())
            } else {
                ranges.insert(span.range(), flags)
            }
        }
        Ok(())
    }

    /// The host memory that moves. The application must be at rest.
    pub(crate) fn host_blocks(&self) -> Vec<Block> {
        self.handles.lock().host_blocks(&self.loans)
    }

    /// Where the CPU reaches memory from `cuMemCreate`.
    pub(crate) fn host_ranges(&self) -> Vec<Span> {
        self.handles.lock().host_ranges()
    }

    /// Fails for memory that the application did not map itself, as the driver would for its own.
    pub fn check_not_served(&self, span: Span) -> CuResult {
        let overlaps = |ours: Span| ours.address < span.end() && span.address < ours.end();
        let allocated = self
            .allocations
            .read()
            .ours
            .range(..span.end())
            .next_back()
            .is_some_and(|(_, a)| overlaps(a.span));
        let served = allocated || self.pools.lock().arenas.iter().any(|arena| overlaps(arena.span));
        if served { Err(Code::INVALID_VALUE) } else { Ok(()) }
    }
}
