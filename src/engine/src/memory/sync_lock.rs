//! Keeps context-wide synchronises apart from stream captures and context teardown.
//!
//! A synchronise ruins every capture that is open in its context, whatever the capture's mode, and
//! cannot be cancelled. So there are two sides, each with any number of members: a [`Section`] for
//! what a synchronise must not meet, and a [`Hold`] for whoever synchronises or closes the gate.

use gpuckpt_cuda::Code;
use parking_lot::{Condvar, Mutex};
use std::{sync::Arc, time::Instant};

#[derive(Default)]
struct Counts {
    sections: usize,
    holds: usize,
    waiting_sections: usize,
    waiting_holds: usize,
    /// Set until the holds end, if they are not expected to.
    refusing: bool,
}

#[derive(Default)]
struct Shared {
    counts: Mutex<Counts>,
    changed: Condvar,
}

#[derive(Default)]
pub(crate) struct SyncLock(Arc<Shared>);

/// No hold exists while this does.
pub(crate) struct Section(Arc<Shared>);

/// No section exists while this does.
pub(crate) struct Hold(Arc<Shared>);

impl SyncLock {
    /// Waits until nothing is held. Between two sections, a waiting hold goes first.
    pub fn section(&self) -> Result<Section, Code> {
        let mut counts = self.0.counts.lock();
        counts.waiting_sections += 1;
        self.0.changed.wait_while(&mut counts, |counts| {
            !counts.refusing
                && (counts.holds > 0 || (counts.waiting_holds > 0 && counts.sections == 0))
        });
        counts.waiting_sections -= 1;
        if counts.refusing {
            return Err(Code::DEINITIALIZED);
        }
        counts.sections += 1;
        Ok(Section(self.0.clone()))
    }

    /// Fails those that wait for a section, until the holds end.
    pub fn refuse(&self) {
        let mut counts = self.0.counts.lock();
        counts.refusing = counts.holds > 0;
        self.0.changed.notify_all();
    }

    /// Waits for the open sections to end.
    pub fn hold(&self, deadline: Instant) -> Option<Hold> {
        let mut counts = self.0.counts.lock();
        counts.waiting_holds += 1;
        self.0.changed.wait_while_until(&mut counts, |counts| counts.sections > 0, deadline);
        counts.waiting_holds -= 1;
        (counts.sections == 0).then(|| self.grant(&mut counts))
    }

    /// A hold, unless a section is open or wants to be.
    pub fn try_hold(&self) -> Option<Hold> {
        let mut counts = self.0.counts.lock();
        (counts.sections + counts.waiting_sections == 0).then(|| self.grant(&mut counts))
    }

    fn grant(&self, counts: &mut Counts) -> Hold {
        counts.holds += 1;
        Hold(self.0.clone())
    }
}

impl Drop for Section {
    fn drop(&mut self) {
        self.0.counts.lock().sections -= 1;
        self.0.changed.notify_all();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut counts = self.0.counts.lock();
        counts.holds -= 1;
        counts.refusing &= counts.holds > 0;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{thread, time::Duration};

    #[test]
    fn a_section_excludes_holds_until_it_ends() {
        let lock = SyncLock::default();
        let section = lock.section();
        assert!(lock.try_hold().is_none());
        assert!(lock.hold(Instant::now()).is_none());
        drop(section);
        assert!(lock.try_hold().is_some());
    }

    #[test]
    fn back_to_back_sections_do_not_starve_a_hold() {
        let lock = SyncLock::default();
        let (first, order) = (lock.section(), Mutex::new(Vec::new()));
        thread::scope(|scope| {
            scope.spawn(|| {
                let _hold = lock.hold(Instant::now() + Duration::from_secs(60));
                order.lock().push("hold");
            });
            while lock.0.counts.lock().waiting_holds == 0 {
                thread::yield_now();
            }
            drop(first);
            let _second = lock.section();
            order.lock().push("section");
        });
        assert_eq!(*order.lock(), ["hold", "section"]);
    }
}
