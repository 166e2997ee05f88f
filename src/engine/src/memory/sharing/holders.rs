//! How one allocation is shared with other processes.

use crate::memory::{Reason, Shareable, sharing::loans::Borrowed};

/// What else holds one of our allocations, beside those that have borrowed it.
#[derive(Default)]
pub(in crate::memory) struct Sharing {
    /// Set once something holds the physical memory that will not tell when it lets go.
    pub pinned: Option<Reason>,
    /// Whether the application has taken its IPC handle.
    pub has_handle: bool,
    /// For another process's memory: the loan, and how often it was opened.
    pub import: Option<(Borrowed, usize)>,
}

impl Sharing {
    pub fn is_import(&self) -> bool {
        self.import.is_some()
    }

    /// For another process's memory, its name.
    pub fn borrowed(&self) -> Option<Shareable> {
        self.import.as_ref().map(|(borrowed, _)| borrowed.what)
    }
}
