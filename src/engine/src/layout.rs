//! The table of a process's device allocations.

use gpuckpt_cuda::{Address, Context, Device, Span};
use parking_lot::Mutex;
use rangemap::RangeSet;
use std::{collections::BTreeMap, ops::Range};

/// An allocation remembers at most this many separate uploaded ranges.
const MAX_UPLOADS: usize = 1024;

/// Memory that gpuckpt serves, and moves itself.
#[derive(Debug)]
pub struct Allocation {
    /// The mapped range: the size, rounded up to the mapping granularity.
    pub span: Span,
    /// The size that the application asked for.
    pub size: usize,
    /// Where it lies.
    pub device: Device,
    /// The context whose end frees it.
    pub(crate) context: Context,
    uploads: Mutex<RangeSet<Address>>,
}

impl Allocation {
    pub(crate) fn new(span: Span, size: usize, device: Device, context: Context) -> Self {
        Self { span, size, device, context, uploads: Mutex::default() }
    }

    /// The ranges that the host has uploaded to, in address order.
    pub fn uploads(&self) -> Vec<Range<Address>> {
        self.uploads.lock().iter().cloned().collect()
    }

    /// Whether some uploads may have gone unrecorded, because there are too many separate ones.
    pub fn uploads_are_partial(&self) -> bool {
        self.uploads.lock().len() >= MAX_UPLOADS
    }

    /// Returns a range in which further uploads would change nothing.
    fn record_upload(&self, upload: Span) -> Range<Address> {
        let mut uploads = self.uploads.lock();
        if uploads.len() >= MAX_UPLOADS {
            return self.span.address..self.span.end();
        }
        uploads.insert(upload.address..upload.end().min(self.span.end()));
        uploads.get(&upload.address).cloned().unwrap_or_default()
    }
}

/// Why an allocation stays with the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It is below the mapping granularity.
    Small,
    /// The device has no virtual memory management, or the driver refused such memory.
    NotRemappable,
    /// It belongs to a context whose end gpuckpt would not see.
    UnknownContext,
}

impl Reason {
    /// The name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Small => "small",
            Self::NotRemappable => "not_remappable",
            Self::UnknownContext => "unknown_context",
        }
    }
}

/// Memory that the driver serves, and moves in its own checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct LeftToDriver {
    /// The size that the application asked for.
    pub size: usize,
    /// Where it lies.
    pub device: Device,
    /// Why gpuckpt stepped aside.
    pub reason: Reason,
    pub(crate) context: Context,
}

/// Every allocation that the hooks have seen and that is not freed, by address.
#[derive(Default)]
pub struct Layout {
    pub(crate) tracked: BTreeMap<Address, Allocation>,
    pub(crate) left: BTreeMap<Address, LeftToDriver>,
}

impl Layout {
    /// What gpuckpt serves, in address order.
    pub fn tracked(&self) -> impl Iterator<Item = &Allocation> {
        self.tracked.values()
    }

    /// What the driver serves.
    pub fn left_to_driver(&self) -> impl Iterator<Item = &LeftToDriver> {
        self.left.values()
    }

    /// The tracked allocation whose mapping holds `address`.
    pub(crate) fn containing(&self, address: Address) -> Option<&Allocation> {
        let (_, allocation) = self.tracked.range(..=address).next_back()?;
        (address < allocation.span.end()).then_some(allocation)
    }

    /// Notes a non-empty upload. Returns a range in which further uploads would change nothing,
    /// until the next allocation.
    pub(crate) fn record_upload(&self, upload: Span) -> Range<Address> {
        if let Some(allocation) = self.containing(upload.address) {
            return allocation.record_upload(upload);
        }
        let below = self.tracked.range(..upload.address).next_back();
        let above = self.tracked.range(upload.address..).next();
        below.map_or(0, |(_, below)| below.span.end())
            ..above.map_or(Address::MAX, |(&start, _)| start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(spans: &[(Address, usize)]) -> Layout {
        let entry = |&(address, len)| {
            (address, Allocation::new(Span { address, len }, len, Device(0), Context(1)))
        };
        Layout { tracked: spans.iter().map(entry).collect(), ..Layout::default() }
    }

    #[test]
    fn touching_uploads_merge_and_end_with_the_allocation() {
        let layout = layout(&[(100, 100), (300, 100)]);
        let record = |address, len| layout.record_upload(Span { address, len });
        assert_eq!(record(110, 10), 110..120);
        assert_eq!(record(120, 10), 110..130);
        assert_eq!(record(190, 50), 190..200);
        assert_eq!(record(250, 10), 200..300);
        assert_eq!(layout.tracked[&100].uploads(), [110..130, 190..200]);
        assert_eq!(layout.tracked[&300].uploads(), []);
    }

    #[test]
    fn scattered_uploads_take_bounded_memory_and_say_so() {
        let layout = layout(&[(0, 1 << 20)]);
        for index in 0..5000 {
            layout.record_upload(Span { address: index * 2, len: 1 });
        }
        assert_eq!(layout.tracked[&0].uploads().len(), MAX_UPLOADS);
        assert!(layout.tracked[&0].uploads_are_partial());
    }
}
