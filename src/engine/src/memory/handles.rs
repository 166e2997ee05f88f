//! The application's own virtual memory.
//!
//! Memory that is made again gets a new handle from the driver, so the application gets a virtual
//! one. The table holds one reference of the driver's for as long as the application has a
//! reference or a mapping. Imported and multicast handles keep their values and their references.

use super::{Inventory, Kind, Memory, Reason, Tracked};
use crate::block::{Block, HandleCell, View};
use gpuckpt_cuda::{Access, Address, AllocationProp, Code, CuResult, Location, MemHandle, Span};
use parking_lot::Mutex;
use rangemap::RangeMap;
use std::{collections::BTreeMap, sync::Arc};

/// The driver's handles are user-space addresses, which never have this bit.
const VIRTUAL: u64 = 1 << 63;

struct Entry {
    /// The driver's handle, behind a virtual one.
    real: Option<HandleCell>,
    prop: AllocationProp,
    size: usize,
    references: usize,
    mappings: usize,
    stays: Option<Reason>,
}

#[derive(Clone, Copy)]
struct Mapping {
    span: Span,
    offset: usize,
    handle: MemHandle,
}

#[derive(Default)]
pub(super) struct Handles {
    entries: BTreeMap<MemHandle, Entry>,
    mappings: BTreeMap<Address, Mapping>,
    /// The flags that each place has, where they are not zero.
    access: BTreeMap<Location, RangeMap<Address, u32>>,
}

impl Handles {
    fn real(&self, handle: MemHandle) -> Result<MemHandle, Code> {
        if handle.0 & VIRTUAL == 0 {
            return Ok(handle);
        }
        let cell = self.entries.get(&handle).and_then(|entry| entry.real.as_ref());
        cell.and_then(|cell| *cell.lock()).ok_or(Code::INVALID_VALUE)
    }

    fn overlapping(&self, span: Span) -> impl Iterator<Item = &Mapping> {
        let before_end = self.mappings.range(..span.end()).rev().map(|(_, mapping)| mapping);
        before_end.take_while(move |mapping| mapping.span.end() > span.address)
    }

    fn pin(&mut self, handle: MemHandle, reason: Reason) {
        self.entries.entry(handle).and_modify(|entry| entry.stays = entry.stays.max(Some(reason)));
    }

    /// Drops an entry that nothing holds, and returns the driver's reference to release.
    fn collect(&mut self, handle: MemHandle) -> Option<MemHandle> {
        self.entries.get(&handle).filter(|entry| entry.references + entry.mappings == 0)?;
        *self.entries.remove(&handle)?.real?.lock()
    }

    fn views(&self) -> BTreeMap<MemHandle, Vec<View>> {
        let mut views: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &Mapping { span, offset, handle } in self.mappings.values() {
            let access = self.access.iter().flat_map(|(&location, ranges)| {
                ranges.overlapping(span.range()).map(move |(range, &flags)| {
                    let part = range.start.max(span.address)..range.end.min(span.end());
                    (part.into(), Access { location, flags })
                })
            });
            views.entry(handle).or_default().push(View { span, offset, access: access.collect() });
        }
        views
    }

    pub fn blocks(&self) -> Vec<Block> {
        let mut views = self.views();
        let block = |(handle, entry): (&MemHandle, &Entry)| {
            let cell = entry
                .real
                .clone()
                .filter(|_| entry.stays.is_none() && entry.prop.location.device().is_some())?;
            Some(Block::behind(
                cell,
                entry.prop,
                entry.size,
                views.remove(handle).unwrap_or_default(),
            ))
        };
        self.entries.iter().filter_map(block).collect()
    }

    pub fn take_stock(&self, inventory: &mut Inventory) {
        let first: BTreeMap<_, _> =
            self.mappings.values().rev().map(|m| (m.handle, m.span)).collect();
        for (handle, entry) in &self.entries {
            let span = first.get(handle).copied().unwrap_or((0..0).into());
            // Host memory is no device memory, but its sharing stands in a checkpoint's way too.
            let (device, size) = match entry.prop.location.device() {
                Some(device) => (device, entry.size.max(span.len)),
                None if entry.stays >= Some(Reason::Exported) => (Default::default(), 0),
                None => continue,
            };
            inventory
                .add(Tracked { kind: Kind::Handle, span, size, mapped: size, device }, entry.stays);
        }
    }
}

impl Memory {
    /// `cuMemCreate`.
    pub fn create_handle(
        &self,
        size: usize,
        prop: AllocationProp,
        create: impl Fn() -> Result<MemHandle, Code>,
    ) -> Result<MemHandle, Code> {
        let real = self.with_spare_memory(create)?;
        let (handle, real, stays) = if self.remap {
            (MemHandle(VIRTUAL | self.new_id()), Some(Arc::new(Mutex::new(Some(real)))), None)
        } else {
            (real, None, Some(Reason::RemapOff))
        };
        self.handles
            .lock()
            .entries
            .insert(handle, Entry { real, prop, size, references: 1, mappings: 0, stays });
        Ok(handle)
    }

    /// Notes a reference to an imported handle or a multicast object.
    pub fn adopt_handle(&self, handle: MemHandle, reason: Reason) {
        let prop = AllocationProp::on(self.driver.current().unwrap_or_default().1);
        let entry =
            Entry { real: None, prop, size: 0, references: 0, mappings: 0, stays: Some(reason) };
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
        Ok(handles.collect(handle).map_or(Ok(()), |real| self.driver.cuMemRelease(real))?)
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
        self.uploads.forget(span);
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
        let mut result = Ok(());
        for mapping in handles.overlapping(span).copied().collect::<Vec<_>>() {
            self.uploads.forget(mapping.span);
            handles.mappings.remove(&mapping.span.address);
            handles.access.values_mut().for_each(|ranges| ranges.remove(mapping.span.range()));
            handles.entries.entry(mapping.handle).and_modify(|entry| entry.mappings -= 1);
            if let Some(real) = handles.collect(mapping.handle) {
                result = result.and(self.driver.cuMemRelease(real));
            }
        }
        Ok(result?)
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
            let ranges = handles.access.entry(location).or_default();
            if flags == 0 {
                ranges.remove(span.range())
            } else {
                ranges.insert(span.range(), flags)
            }
        }
        Ok(())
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
