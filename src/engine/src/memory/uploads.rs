//! The ranges that the host has uploaded to.

use super::Memory;
use gpuckpt_cuda::{Address, Span};
use parking_lot::Mutex;
use rangemap::RangeSet;
use std::{
    cell::Cell,
    ops::Range,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

/// A process remembers at most this many separate ranges.
const MAX_RANGES: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Uploads {
    ranges: Mutex<RangeSet<Address>>,
    /// Counts removals, so that a thread knows when its note of a recorded range is stale.
    generation: AtomicU64,
    overflowed: AtomicBool,
}

impl Uploads {
    /// Returns a range in which further uploads change nothing.
    fn record(&self, upload: Span) -> Range<Address> {
        let mut ranges = self.ranges.lock();
        if let Some(known) = ranges.get(&upload.address).filter(|known| upload.end() <= known.end) {
            return known.clone();
        }
        if ranges.len() >= MAX_RANGES {
            self.overflowed.store(true, Relaxed);
            return 0..Address::MAX;
        }
        ranges.insert(upload.range());
        upload.range()
    }

    /// For memory that is freed, or new.
    pub fn forget(&self, span: Span) {
        let mut ranges = self.ranges.lock();
        if span.len > 0 && ranges.overlaps(&span.range()) {
            ranges.remove(span.range());
            self.generation.fetch_add(1, Relaxed);
        }
    }

    fn within(&self, span: Span) -> Vec<Span> {
        let clip = |range: &Range<Address>| {
            (range.start.max(span.address)..range.end.min(span.end())).into()
        };
        self.ranges.lock().overlapping(span.range()).map(clip).collect()
    }
}

impl Memory {
    /// Notes a copy to `to` from the host, or from the unified address `from` if that is the host's.
    #[inline]
    pub fn record_upload(&self, to: Span, from: Option<Address>) {
        thread_local! {
            /// A generation, and the start and end of a range with nothing left to record.
            static SETTLED: Cell<(u64, Address, Address)> = const { Cell::new((0, 0, 0)) };
        }
        let generation = self.uploads.generation.load(Relaxed);
        let (seen, start, end) = SETTLED.get();
        if (seen == generation && start <= to.address && to.end() <= end) || to.len == 0 {
            return;
        }
        let on_device = |address| self.driver.is_device_memory(address);
        if from.is_none_or(|from| !on_device(from) && on_device(to.address)) {
            let settled = self.uploads.record(to);
            SETTLED.set((generation, settled.start, settled.end));
        }
    }

    /// The parts of `span` that the host has uploaded to, in address order.
    pub fn uploads(&self, span: Span) -> Vec<Span> {
        self.uploads.within(span)
    }

    /// Whether some uploads went unrecorded, because there were too many separate ones.
    pub fn uploads_are_partial(&self) -> bool {
        self.uploads.overflowed.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn touching_uploads_merge_and_are_cut_to_the_allocation() {
        let uploads = Uploads::default();
        for range in [110..120, 120..130, 190..240, 300..310] {
            uploads.record(range.into());
        }
        uploads.forget((300..400).into());
        assert_eq!(uploads.within((100..200).into()), [(110..130).into(), (190..200).into()]);
        assert_eq!(uploads.within((200..400).into()), [(200..240).into()]);
    }

    #[test]
    fn scattered_uploads_take_bounded_memory_and_say_so() {
        let uploads = Uploads::default();
        for index in 0..=MAX_RANGES as u64 {
            assert!(!uploads.overflowed.load(Relaxed));
            uploads.record(Span { address: index * 2, len: 1 });
        }
        assert!(uploads.overflowed.load(Relaxed));
        assert_eq!(uploads.ranges.lock().len(), MAX_RANGES);
    }
}
