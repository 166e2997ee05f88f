//! A count of the waits of one kind that are under way.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Counts the [`Counted`] that it has given out and that still live.
pub struct Tally(AtomicU32);

/// One entry of a [`Tally`], until it is dropped.
#[must_use]
pub struct Counted(&'static Tally);

impl Tally {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub fn add(&'static self) -> Counted {
        self.0.fetch_add(1, Relaxed);
        Counted(self)
    }

    pub fn any(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
