//! A call's way through the gate, and how the engine closes and opens it.

use crate::{
    base::contained,
    gate::{
        alarm::Waiter,
        ending, host_faults,
        per_thread::{self, Record},
        state::{
            ADMITTING, ANSWERING_POLLS, CLOSED, HOLDING_WAITS, LONG_WAY, REFUSING, STATE, WATCHING,
            forbid_short_way, is_closed, wake_all,
        },
    },
};
use gpuckpt_cuda::{Code, Span};
use parking_lot::Mutex;
use rustix::thread::{MembarrierCommand, futex, membarrier};
use std::{
    ffi::c_void,
    sync::{
        LazyLock,
        atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

/// What a call does to the GPU.
#[derive(Clone, Copy, Default)]
pub struct Nature {
    /// Whether it may give it work.
    pub launches: bool,
    /// Whether it makes a stream wait for a value.
    pub waits: bool,
    /// Whether it can be answered without it.
    pub polls: bool,
}

/// Why a call is not let in.
pub enum Barred {
    /// The process is ending.
    Refused,
    /// The process waits to be woken, and the call only polls.
    Poll,
}

/// How many threads are parked, and since when there have been any.
static PARKED: Mutex<(usize, Option<Instant>)> = Mutex::new((0, None));
/// Every record there has been. Those of ended threads are used again.
static RECORDS: Mutex<Vec<&'static Record>> = Mutex::new(Vec::new());

/// Waits to be let in, and counts the calling thread as in flight.
pub fn enter(nature: Nature) -> Result<&'static Record, Barred> {
    let record = own_record();
    // A call from a callback of the driver is part of a call that already got in.
    if record.depth.fetch_add(1, SeqCst) == 0 {
        park(record, nature)?;
    }
    if nature.launches && STATE.load(Relaxed) & WATCHING != 0 {
        STATE.fetch_and(!WATCHING, SeqCst);
    }
    Ok(record)
}

/// Ends a thread's call when it is dropped.
struct Inside(&'static Record);

impl Drop for Inside {
    fn drop(&mut self) {
        self.0.depth.fetch_sub(1, Release);
    }
}

/// Runs `work`, which makes driver calls on a thread of ours, as if it were one such call.
pub fn inside<T>(work: impl FnOnce() -> T) -> Option<T> {
    let _inside = Inside(enter(Nature::default()).ok()?);
    Some(work())
}

/// As [`inside`], unless the gate is closed.
pub fn inside_if_open<T>(work: impl FnOnce() -> T) -> Option<T> {
    let inside = Inside(own_record());
    inside.0.depth.fetch_add(1, SeqCst);
    (!is_closed()).then(work)
}

/// Whether the calling thread is in the middle of a call.
pub fn is_inside() -> bool {
    own_record().depth.load(Relaxed) > 0
}

/// Runs `work` in the middle of the calling thread's one call, as if that had not begun. After a failure
/// the thread does not wait to be let in again, so its call must end without the driver.
pub fn outside<T>(work: impl FnOnce() -> Result<T, Code>) -> Result<T, Code> {
    let record = own_record();
    record.depth.fetch_sub(1, Release);
    let result = contained(Err(Code::UNKNOWN), work)
        .and_then(|value| enter(Nature::default()).map(|_| value).or(Err(Code::DEINITIALIZED)));
    // The call still ends by lowering the count.
    result.inspect_err(|_| _ = record.depth.fetch_add(1, SeqCst))
}

fn own_record() -> &'static Record {
    per_thread::with(|own| own.record.get()).unwrap_or_else(take_record)
}

/// Waits until the thread, whose depth is 1, is let in. If it is not, its depth is 0.
fn park(record: &Record, nature: Nature) -> Result<(), Barred> {
    let mut waiter = None;
    loop {
        let state = STATE.load(SeqCst);
        let is_last_in = || STATE.fetch_and(!ADMITTING, SeqCst) & ADMITTING != 0;
        let is_held = nature.waits && state & HOLDING_WAITS != 0;
        if state & CLOSED == 0
            || (state & ADMITTING != 0 && !is_held && (!nature.launches || is_last_in()))
        {
            return Ok(());
        }
        record.depth.store(0, Release);
        if state & REFUSING != 0 {
            return Err(Barred::Refused);
        }
        if state & ANSWERING_POLLS != 0 && nature.polls {
            return Err(Barred::Poll);
        }
        waiter.get_or_insert_with(|| {
            ending::check_before_parking();
            (Parked::new(), (!nature.polls).then(Waiter::new))
        });
        let seen = if is_held { state } else { state & !ADMITTING };
        let _ = futex::wait(&STATE, futex::Flags::PRIVATE, seen, None);
        record.depth.store(1, SeqCst);
    }
}

/// How many calls are held at the gate.
pub fn parked_calls() -> usize {
    PARKED.lock().0
}

/// Whether a call has got in and has not returned, as one that waits for the GPU's work.
pub fn has_calls_in_flight() -> bool {
    RECORDS.lock().iter().any(|record| record.depth.load(SeqCst) > 0)
}

/// Counts a thread in `PARKED`.
struct Parked;

impl Parked {
    fn new() -> Self {
        let (count, since) = &mut *PARKED.lock();
        *count += 1;
        since.get_or_insert_with(Instant::now);
        Self
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        let (count, since) = &mut *PARKED.lock();
        *count -= 1;
        since.take_if(|_| *count == 0);
    }
}

/// Lets calls through the closed gate `until` then, or up to a launch. Returns whether one came.
fn admit_calls(holding: u32, until: Instant) -> bool {
    STATE.fetch_or(ADMITTING | holding, SeqCst);
    wake_all();
    while STATE.load(SeqCst) & ADMITTING != 0 && Instant::now() < until {
        thread::sleep(Duration::from_micros(50));
    }
    STATE.fetch_and(!(ADMITTING | HOLDING_WAITS), SeqCst) & ADMITTING == 0
}

#[cold]
fn take_record() -> &'static Record {
    static AT_EXIT: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the library is never unloaded, so the destructor stays valid.
        (unsafe { libc::pthread_key_create(&mut key, Some(return_record)) } == 0).then_some(key)
    });
    let mut records = RECORDS.lock();
    let record =
        records.iter().copied().find(|record| !record.taken.load(Acquire)).unwrap_or_else(|| {
            let record = &*Box::leak(Box::default());
            records.push(record);
            record
        });
    record.taken.store(true, Relaxed);
    per_thread::with(|own| own.record.set(Some(record)));
    if let Some(key) = *AT_EXIT {
        // SAFETY: the key exists. The value is never read; it only has to be non-null.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
    }
    record
}

extern "C" fn return_record(_: *mut c_void) {
    if let Some(record) = per_thread::with(|own| own.record.take()) {
        // The thread may have been cancelled inside a call.
        record.depth.store(0, Release);
        record.taken.store(false, Release);
    }
}

/// The gate, as the engine works it.
pub struct Gate;

impl gpuckpt_engine::Gate for Gate {
    fn close(&self) {
        ending::watch();
        let fence = || membarrier(MembarrierCommand::PrivateExpedited);
        if STATE.fetch_or(CLOSED, SeqCst) & LONG_WAY == 0 && fence().is_err() {
            // A sandbox has taken the call away. A core's stores show within microseconds anyway.
            forbid_short_way();
            thread::sleep(Duration::from_millis(50));
        }
    }

    fn is_idle(&self) -> bool {
        !has_calls_in_flight()
    }

    fn admit_one_launch(&self, until: Instant) {
        admit_calls(0, until);
    }

    fn nudge(&self, parked_for: Duration, with_waits: bool, until: Instant) -> Option<bool> {
        let is_parked = PARKED.lock().1.is_some_and(|since| since.elapsed() >= parked_for);
        is_parked.then(|| admit_calls(if with_waits { 0 } else { HOLDING_WAITS }, until))
    }

    fn hold_faults_in(&self, ranges: Vec<Span>) {
        host_faults::hold(ranges);
    }

    fn open(&self) {
        host_faults::release();
        STATE.fetch_and(LONG_WAY, SeqCst);
        wake_all();
        ending::unwatch();
    }
}
