//! Ranges whose contents the application can do without. A suspend that is asked to discards them.

use super::{Memory, Reason};
use gpuckpt_cuda::{Access, Address, CallError, Device, Span, Stream, across_mappings};
use parking_lot::RwLock;
use rangemap::RangeSet;
use std::collections::BTreeMap;

/// A range under a mark, and where it lies.
pub(crate) type Marked = (Span, Device);

/// By their ids. One without a device is still being checked, and does not count.
#[derive(Default)]
pub(super) struct Marks(RwLock<BTreeMap<u64, (Span, Option<Device>)>>);

impl Marks {
    /// Ends the marks that touch memory which is freed, new or no longer writable.
    pub fn forget(&self, span: Span) {
        if !self.0.read().is_empty() {
            let is_apart = |mark: Span| mark.end() <= span.address || span.end() <= mark.address;
            self.0.write().retain(|_, (mark, _)| is_apart(*mark));
        }
    }
}

impl Memory {
    /// Marks a range, and returns the mark's id. `None` unless it is writable device memory that this
    /// process has allocated. It makes no driver call.
    pub fn mark(&self, span: Span) -> Option<u64> {
        let id = self.new_id();
        // The mark comes first, so that a free that comes in between ends it.
        self.marks.0.write().insert(id, (span, None));
        let device = self.allocation_around(span).or_else(|| self.handles.lock().writer_of(span));
        let mut marks = self.marks.0.write();
        marks.remove(&id).zip(device.filter(|_| span.len > 0)).map(|((span, _), device)| {
            marks.insert(id, (span, Some(device)));
            id
        })
    }

    /// Ends a mark, unless it has ended.
    pub fn lift_mark(&self, id: u64) {
        self.marks.0.write().remove(&id);
    }

    /// The bytes under any mark.
    pub fn marked(&self) -> RangeSet<Address> {
        self.marks().into_iter().map(|(span, _)| span.range()).collect()
    }

    pub(crate) fn marks(&self) -> Vec<Marked> {
        self.marks.0.read().values().filter_map(|&(span, device)| Some((span, device?))).collect()
    }

    /// Writes zeros over `marks`, and returns which bytes they were. The application must be at rest.
    pub(crate) fn zero(&self, marks: &[Marked]) -> Result<RangeSet<Address>, CallError> {
        let (driver, mut zeroed) = (self.driver, RangeSet::new());
        let contexts = if marks.is_empty() { Vec::new() } else { self.contexts.live()? };
        for (context, device) in contexts {
            let here = marks
                .iter()
                .filter(|(span, of)| *of == device && zeroed.gaps(&span.range()).next().is_some());
            let spans = Vec::from_iter(here.map(|(span, _)| *span));
            driver.in_context(context, || {
                let zero = |_, span: Span| {
                    driver.cuMemsetD8Async(span.address, 0, span.len, Stream::LEGACY)
                };
                let queued = across_mappings(0, &spans, zero);
                driver.finish(Stream::LEGACY).and(queued)
            })?;
            zeroed.extend(spans.into_iter().map(Span::range));
        }
        Ok(zeroed)
    }

    /// The device of the one allocation that holds all of `span`.
    fn allocation_around(&self, span: Span) -> Option<Device> {
        let allocations = self.allocations.read();
        if let Some(ours) = allocations.containing(span.address) {
            let is_inside = span.end() <= ours.range_at(span.address)?.end();
            return (is_inside && !ours.sharing.is_import()).then(|| ours.device());
        }
        let drivers = allocations.drivers.range(..=span.address).next_back();
        if let Some((start, (left, _))) = drivers
            && span.end() <= start + left.size as u64
        {
            // A graph frees its memory behind every hook.
            return (![Reason::Graph, Reason::Imported].contains(&left.reason))
                .then_some(left.device);
        }
        drop(allocations);
        let mut pools = self.pools.lock();
        let arena = pools.arena_at(span.address)?;
        let (start, pooled) = arena.live.range(..=span.address).next_back()?;
        (span.end() <= start + pooled.size as u64).then_some(arena.device)
    }
}

impl super::handle_table::Handles {
    /// The device that has all of `span` as memory of this process's, and may write to it.
    fn writer_of(&self, span: Span) -> Option<Device> {
        let device_of = |handle| {
            let entry = self.entries.get(&handle)?;
            let is_own = entry.borrowed.is_none() && entry.stays < Some(Reason::Imported);
            entry.prop.location.device().filter(|_| is_own)
        };
        let mut devices = self.overlapping(span).map(|mapping| device_of(mapping.handle));
        let device = devices.next()??;
        let (access, range) = (self.access.get(&device.into())?, span.range());
        let is_writable = access.gaps(&range).next().is_none()
            && access.overlapping(&range).all(|(_, &flags)| flags == Access::READ_WRITE);
        (is_writable && devices.all(|other| other == Some(device))).then_some(device)
    }
}
