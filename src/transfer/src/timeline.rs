//! When each phase and each chunk of the latest command ran, if that asked for it.

use gpuckpt_cuda::Device;
use gpuckpt_protocol::TraceEvent;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use std::{
    fmt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

/// Enough for 800 GiB in chunks of the usual size.
const MAX_EVENTS: usize = 200_000;

static IS_ON: AtomicBool = AtomicBool::new(false);
static EVENTS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

/// A row of the timeline. Its events follow one another.
#[derive(Clone, Copy, Debug)]
pub enum Track {
    /// The steps of the command.
    Phases,
    /// The work on a device that is no copy.
    Device(Device),
    /// One of a device's copy streams.
    Stream(Device, usize),
    /// What the keeper does for a device.
    Keeper(Device),
}

impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Phases => write!(f, "phases"),
            Self::Device(device) => write!(f, "GPU {}", device.0),
            Self::Stream(device, number) => write!(f, "GPU {} stream {number:02}", device.0),
            Self::Keeper(device) => write!(f, "GPU {} keeper", device.0),
        }
    }
}

/// A [`TraceEvent`] as it is recorded, which takes no allocation in a copy's loop.
#[derive(Clone, Copy, Debug)]
struct Record {
    track: Track,
    name: &'static str,
    /// On the machine's monotonic clock, which processes share.
    start: Duration,
    end: Duration,
    bytes: u64,
}

/// An event that ends when this is dropped.
pub struct Running(Option<Record>);

/// Hands over those of the latest command that asked for them.
pub fn take() -> Vec<TraceEvent> {
    let records = std::mem::take(&mut *EVENTS.lock());
    let event = |record: Record| TraceEvent {
        track: record.track.to_string(),
        name: record.name.into(),
        start_us: record.start.as_micros() as u64,
        end_us: record.end.as_micros() as u64,
        bytes: record.bytes,
    };
    records.into_iter().map(event).collect()
}

/// Says whether to record this command's, in place of an earlier one's.
pub fn restart(is_on: bool) {
    if is_on {
        *EVENTS.lock() = Vec::new();
    }
    IS_ON.store(is_on, Relaxed);
}

/// Starts an event, if this command is recorded.
pub fn begin(track: Track, name: &'static str, bytes: usize) -> Running {
    let start = IS_ON.load(Relaxed).then(now);
    Running(start.map(|start| Record { track, name, start, end: start, bytes: bytes as u64 }))
}

impl Running {
    /// Ends it `length` after its start, for work that another process has timed.
    pub fn end_after(mut self, length: Duration, bytes: u64) {
        if let Some(event) = self.0.take() {
            record(Record { end: now().min(event.start + length), bytes, ..event });
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(event) = self.0 {
            record(Record { end: now(), ..event });
        }
    }
}

fn record(event: Record) {
    let mut all = EVENTS.lock();
    if all.len() < MAX_EVENTS || matches!(event.track, Track::Phases) {
        all.push(event);
    }
}

fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}
