//! What `status` shows of the process's waits, and of its idleness.

use crate::base::tally::Tally;
use parking_lot::Mutex;
use std::time::{Duration, Instant};

/// The waits for room on a GPU.
pub static WAITS_FOR_ROOM: Tally = Tally::new();
/// `None` unless a thread watches for work.
static WORKED_AT: Mutex<Option<Instant>> = Mutex::new(None);

/// Notes that the application has given a GPU work, or waits for some to end.
pub fn note_work() {
    *WORKED_AT.lock() = Some(Instant::now());
}

pub fn idle_time() -> Option<Duration> {
    WORKED_AT.lock().map(|at| at.elapsed())
}
