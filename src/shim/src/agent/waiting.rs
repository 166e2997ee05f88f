//! What `status` shows of the process's waits, and of its idleness.

use parking_lot::Mutex;
use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

static WAITS_FOR_ROOM: AtomicU32 = AtomicU32::new(0);
/// `None` unless a thread watches for work.
static WORKED_AT: Mutex<Option<Instant>> = Mutex::new(None);

/// A wait for room on a GPU, for as long as this lives.
pub struct WaitsForRoom(());

impl WaitsForRoom {
    pub fn new() -> Self {
        WAITS_FOR_ROOM.fetch_add(1, Relaxed);
        Self(())
    }

    pub fn is_under_way() -> bool {
        WAITS_FOR_ROOM.load(Relaxed) > 0
    }
}

impl Drop for WaitsForRoom {
    fn drop(&mut self) {
        WAITS_FOR_ROOM.fetch_sub(1, Relaxed);
    }
}

/// Notes that the application has given a GPU work, or waits for some to end.
pub fn note_work() {
    *WORKED_AT.lock() = Some(Instant::now());
}

pub fn idle_time() -> Option<Duration> {
    WORKED_AT.lock().map(|at| at.elapsed())
}
