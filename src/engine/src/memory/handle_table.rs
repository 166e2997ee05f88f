//! The handles and mappings of the application's own virtual memory.
//!
//! Memory that is made again gets a new handle from the driver, so the application gets a virtual
//! one. The table holds one reference of the driver's for as long as the application has a
//! reference or a mapping. Multicast handles, and those that are imported from a process that is
//! not preloaded, keep their values and their references.

use super::{
    Inventory, Kind, Reason, Shareable, Tracked,
    inventory::{OnHost, Standing},
    sharing::loans::{Borrowed, Loans},
};
use crate::block::{Block, HandleCell};
use gpuckpt_cuda::{
    Access, Address, AllocationProp, Code, CuResult, Driver, Location, MemHandle, Span, View,
};
use parking_lot::Mutex;
use rangemap::RangeMap;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// The driver's handles are user-space addresses, which never have this bit.
const VIRTUAL: u64 = 1 << 63;

pub(super) fn virtual_handle(id: u64) -> MemHandle {
    MemHandle(VIRTUAL | id)
}

pub(super) fn id_of(handle: MemHandle) -> u64 {
    handle.0 & !VIRTUAL
}

#[derive(Default)]
pub(super) struct Entry {
    /// The driver's handle, behind a virtual one.
    pub real: Option<HandleCell>,
    pub prop: AllocationProp,
    pub size: usize,
    pub references: usize,
    pub mappings: usize,
    pub stays: Option<Reason>,
    /// The exports that no preloaded process has imported yet.
    pub unclaimed: BTreeSet<u64>,
    pub exports: u64,
    pub borrowed: Option<Borrowed>,
}

impl Entry {
    /// One reference of the application's, to the driver's handle `real`.
    pub fn of(real: MemHandle, prop: AllocationProp, size: usize) -> Self {
        let real = Some(Arc::new(Mutex::new(Some(real))));
        Self { real, prop, size, references: 1, ..Self::default() }
    }

    pub fn borrowed(self, borrowed: Borrowed) -> Self {
        Self { borrowed: Some(borrowed), ..self }
    }

    /// Without the reference, for memory that only its borrowers keep alive.
    pub fn orphaned(self) -> Self {
        Self { references: 0, ..self }
    }

    /// Ends an entry that is out of the table.
    pub fn release(self, driver: &Driver) -> CuResult {
        let real = self.real.as_ref().and_then(|cell| *cell.lock());
        Ok(real.map_or(Ok(()), |real| driver.cuMemRelease(real))?)
    }

    fn is_unused(&self, handle: MemHandle, loans: &Loans) -> bool {
        self.references + self.mappings == 0 && !loans.is_lent(id_of(handle))
    }

    fn standing(&self, handle: MemHandle, loans: &Loans) -> Standing {
        let pinned = self.stays.max((!self.unclaimed.is_empty()).then_some(Reason::Exported));
        Standing::of(id_of(handle), pinned, self.borrowed.as_ref().map(|b| b.what), loans)
    }

    fn block(&self, views: Option<Vec<View>>) -> Option<Block> {
        Some(Block::behind(self.real.clone()?, self.prop, self.size, views.unwrap_or_default()))
    }

    fn is_on_host(&self) -> bool {
        self.prop.location.device().is_none()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub span: Span,
    pub offset: usize,
    pub handle: MemHandle,
}

#[derive(Default)]
pub(super) struct Handles {
    pub entries: BTreeMap<MemHandle, Entry>,
    pub mappings: BTreeMap<Address, Mapping>,
    /// The flags that each place has, where they are not zero.
    pub access: BTreeMap<Location, RangeMap<Address, u32>>,
}

impl Handles {
    pub fn real(&self, handle: MemHandle) -> Result<MemHandle, Code> {
        if handle.0 & VIRTUAL == 0 {
            return Ok(handle);
        }
        let cell = self.entries.get(&handle).and_then(|entry| entry.real.as_ref());
        cell.and_then(|cell| *cell.lock()).ok_or(Code::INVALID_VALUE)
    }

    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = &Mapping> {
        let before_end = self.mappings.range(..span.end()).rev().map(|(_, mapping)| mapping);
        before_end.take_while(move |mapping| mapping.span.end() > span.address)
    }

    pub fn pin(&mut self, handle: MemHandle, reason: Reason) {
        self.entries.entry(handle).and_modify(|entry| entry.stays = entry.stays.max(Some(reason)));
    }

    pub fn insert(&mut self, handle: MemHandle, entry: Entry) {
        self.entries.insert(handle, entry);
    }

    /// The driver's handle and the size, for memory that this process has made.
    pub fn own(&self, handle: MemHandle) -> Option<(MemHandle, usize)> {
        let entry = self.entries.get(&handle).filter(|entry| entry.borrowed.is_none())?;
        Some(((*entry.real.as_ref()?.lock())?, entry.size))
    }

    /// Names one more export of such memory, which is unclaimed until that name is borrowed.
    pub fn new_export(&mut self, handle: MemHandle) -> Option<Shareable> {
        self.own(handle)?;
        let entry = self.entries.get_mut(&handle)?;
        let number = entry.exports % Shareable::EXPORTS;
        entry.exports += 1;
        entry.unclaimed.insert(number);
        Some(Shareable { pid: std::process::id(), address: number, id: id_of(handle) })
    }

    /// The handles that move and that the application has exported.
    pub fn exported(&self, loans: &Loans) -> BTreeSet<(u32, u64)> {
        let exported = self.entries.iter().filter(|(_, entry)| entry.exports > 0);
        let moving = exported.filter(|(handle, e)| e.standing(**handle, loans) == Standing::Moves);
        moving.map(|(handle, _)| (std::process::id(), id_of(*handle))).collect()
    }

    pub fn claim(&mut self, export: Shareable) {
        let entry = self.entries.entry(virtual_handle(export.id));
        entry.and_modify(|entry| _ = entry.unclaimed.remove(&export.address));
    }

    /// An import of what this process has exported is one more reference.
    pub fn import_own(&mut self, export: Shareable) -> Option<MemHandle> {
        let handle = virtual_handle(export.id);
        self.entries.get_mut(&handle)?.references += 1;
        self.claim(export);
        Some(handle)
    }

    /// Takes an entry out if nothing holds it.
    pub fn take_if_unused(&mut self, handle: MemHandle, loans: &Loans) -> Option<Entry> {
        self.entries.get(&handle).filter(|entry| entry.is_unused(handle, loans))?;
        self.entries.remove(&handle)
    }

    pub fn take_unused(&mut self, loans: &Loans) -> Vec<Entry> {
        let unused = self.entries.extract_if(.., |&handle, entry| entry.is_unused(handle, loans));
        unused.map(|(_, entry)| entry).collect()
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

    /// The device memory that moves.
    pub fn blocks(&self, loans: &Loans) -> Vec<Block> {
        self.moving(loans, |entry| !entry.is_on_host())
    }

    /// The host memory that moves.
    pub fn host_blocks(&self, loans: &Loans) -> Vec<Block> {
        self.moving(loans, Entry::is_on_host)
    }

    fn moving(&self, loans: &Loans, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Block> {
        let mut views = self.views();
        let movable = (self.entries.iter())
            .filter(|(h, e)| is_wanted(e) && e.standing(**h, loans) == Standing::Moves);
        let block = |(&handle, entry): (&MemHandle, &Entry)| {
            let is_shared = entry.exports > 0 || loans.is_lent(id_of(handle));
            Some(entry.block(views.remove(&handle))?.named(id_of(handle), is_shared))
        };
        movable.filter_map(block).collect()
    }

    /// The addresses at which the CPU may touch the memory.
    pub fn host_ranges(&self) -> Vec<Span> {
        let on_host = self.access.iter().filter(|(location, _)| location.device().is_none());
        on_host
            .flat_map(|(_, ranges)| ranges.iter().map(|(range, _)| range.clone().into()))
            .collect()
    }

    /// With a block for each that can be unmapped and mapped again.
    pub fn borrowed(&self) -> Vec<(Shareable, Option<Block>)> {
        let mut views = self.views();
        let borrowed = |(handle, entry): (&MemHandle, &Entry)| {
            let what = entry.borrowed.as_ref()?.what;
            Some((what, entry.block(views.remove(handle)).filter(|_| entry.stays.is_none())))
        };
        self.entries.iter().filter_map(borrowed).collect()
    }

    pub fn take_stock(&self, inventory: &mut Inventory, loans: &Loans) {
        let first: BTreeMap<_, _> =
            self.mappings.values().rev().map(|m| (m.handle, m.span)).collect();
        for (handle, entry) in &self.entries {
            let span = first.get(handle).copied().unwrap_or((0..0).into());
            // Host memory is no device memory, but its sharing stands in a checkpoint's way too.
            let standing = entry.standing(*handle, loans);
            if entry.is_on_host() {
                inventory
                    .on_host
                    .push(OnHost { size: entry.size, moves: standing == Standing::Moves });
            }
            let (device, size) = match (entry.prop.location.device(), standing) {
                (Some(device), _) => (device, entry.size.max(span.len)),
                (None, Standing::Stays(reason, _)) if reason >= Reason::Exported => {
                    Default::default()
                }
                (None, _) => continue,
            };
            inventory
                .add(Tracked { kind: Kind::Handle, span, size, mapped: size, device }, standing);
        }
    }
}
