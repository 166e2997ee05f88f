//! Holds the application's driver calls while memory is away, and knows which are in flight.
//!
//! Each thread has a flag on a cache line of its own, since a shared counter costs over 100 ns a
//! call. A caller raises its flag and then reads `CLOSED`; the closer sets `CLOSED` and then reads
//! the flags. All four are sequentially consistent, so at least one side sees the other.

use crate::per_thread;
use parking_lot::Mutex;
use rustix::thread::futex;
use std::{
    ffi::c_void,
    sync::{
        LazyLock,
        atomic::{
            AtomicBool, AtomicU32,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
};

/// 1 while the gate is closed.
static CLOSED: AtomicU32 = AtomicU32::new(0);
/// Every record there has been. Those of ended threads are used again.
static RECORDS: Mutex<Vec<&'static Record>> = Mutex::new(Vec::new());

/// One thread's place in the gate.
#[derive(Default)]
#[repr(align(128))]
pub struct Record {
    /// How many calls the thread is inside.
    depth: AtomicU32,
    taken: AtomicBool,
}

/// Waits for the gate to be open, and counts the calling thread as in flight.
#[inline]
pub fn enter() {
    let record = own_record();
    let depth = record.depth.load(Relaxed);
    record.depth.store(depth + 1, SeqCst);
    // A call from a callback of the driver is part of a call that already got in.
    if CLOSED.load(SeqCst) != 0 && depth == 0 {
        park(record);
    }
}

/// Ends what [`enter`] began.
#[inline]
pub fn leave() {
    if let Some(record) = per_thread::with(|own| own.record.get()) {
        record.depth.store(record.depth.load(Relaxed).saturating_sub(1), Release);
    }
}

/// Runs `work`, which makes driver calls on a thread of ours, as if it were one such call.
pub fn inside<T>(work: impl FnOnce() -> T) -> T {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            leave();
        }
    }
    enter();
    let _leave = Leave;
    work()
}

/// As [`inside`], unless the gate is closed.
pub fn inside_if_open<T>(work: impl FnOnce() -> T) -> Option<T> {
    // As an inner call it is counted, and never parked.
    own_record().depth.fetch_add(1, SeqCst);
    let is_open = CLOSED.load(SeqCst) == 0;
    inside(|| {
        leave();
        is_open.then(work)
    })
}

#[inline]
fn own_record() -> &'static Record {
    per_thread::with(|own| own.record.get()).unwrap_or_else(take_record)
}

#[cold]
fn park(record: &Record) {
    while CLOSED.load(SeqCst) != 0 {
        record.depth.store(0, Release);
        while CLOSED.load(Relaxed) != 0 {
            let _ = futex::wait(&CLOSED, futex::Flags::PRIVATE, 1, None);
        }
        record.depth.store(1, SeqCst);
    }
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
        CLOSED.store(1, SeqCst);
    }

    fn is_idle(&self) -> bool {
        RECORDS.lock().iter().all(|record| record.depth.load(SeqCst) == 0)
    }

    fn open(&self) {
        CLOSED.store(0, SeqCst);
        let _ = futex::wake(&CLOSED, futex::Flags::PRIVATE, i32::MAX as u32);
    }
}
