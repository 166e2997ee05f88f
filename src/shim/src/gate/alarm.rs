//! Counts the calls that wait for the GPU, and knows which of them are to end a suspend.

use crate::gate::state;
use parking_lot::{Condvar, Mutex};
use rustix::thread::{Pid, gettid};
use std::{ffi::c_int, time::Duration};

/// Says whether a thread that is about to wait keeps the application from asking for the resume.
pub type IsInTheWay = extern "C" fn() -> c_int;

/// Which threads are in the way of a process that suspends itself.
#[derive(Clone, Copy)]
pub struct Way {
    pub test: Option<IsInTheWay>,
    /// A thread that is to ask for the resume.
    pub resumer: Option<Pid>,
}

/// Which waiting calls end a suspend.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alarm {
    None,
    /// Those that are in the way of a process that has suspended itself.
    InTheWay,
    Any,
}

struct Watch {
    alarm: Alarm,
    waiting: usize,
    in_the_way: usize,
    is_in_the_way: Option<IsInTheWay>,
    /// The threads that are to ask for the resume.
    resumers: Vec<Pid>,
}

static WATCH: Mutex<Watch> = Mutex::new(Watch {
    alarm: Alarm::None,
    waiting: 0,
    in_the_way: 0,
    is_in_the_way: None,
    resumers: Vec::new(),
});
static CHANGED: Condvar = Condvar::new();

impl Watch {
    fn rings(&self) -> bool {
        match self.alarm {
            Alarm::None => false,
            Alarm::InTheWay => self.in_the_way > 0,
            Alarm::Any => self.waiting > 0,
        }
    }
}

/// A call that needs the GPU, for as long as it may be waiting.
pub struct Waiter {
    is_in_the_way: bool,
}

impl Waiter {
    pub fn new() -> Self {
        let mut watch = WATCH.lock();
        let is_in_the_way = watch.resumers.contains(&gettid())
            || watch.is_in_the_way.is_some_and(|test| test() != 0);
        watch.waiting += 1;
        watch.in_the_way += usize::from(is_in_the_way);
        CHANGED.notify_all();
        Self { is_in_the_way }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let mut watch = WATCH.lock();
        watch.waiting -= 1;
        watch.in_the_way -= usize::from(self.is_in_the_way);
    }
}

/// For a command that holds the process.
pub fn set(alarm: Alarm, way: Option<Way>) {
    let mut watch = WATCH.lock();
    // A call that already waits was not tested, and may be in the way.
    if alarm != Alarm::InTheWay || !watch.rings() {
        watch.alarm = alarm;
    }
    if let Some(Way { test, resumer }) = way {
        watch.is_in_the_way = test;
        watch.resumers.extend(resumer);
    }
}

pub fn get() -> Alarm {
    WATCH.lock().alarm
}

/// For a command that ends. Its alarm lasts while the process is suspended.
pub fn settle(is_suspended: bool) {
    let mut watch = WATCH.lock();
    if !is_suspended {
        watch.alarm = Alarm::None;
        watch.resumers.clear();
    }
    state::answer_polls(watch.alarm != Alarm::None);
    CHANGED.notify_all();
}

/// Whether a call is waiting that is to end the suspend.
pub fn rings() -> bool {
    WATCH.lock().rings()
}

/// Waits for the next change or for `timeout`, unless it rings. Returns whether it does. It only
/// counts while the process `is_suspended`.
pub fn listen(timeout: Option<Duration>, is_suspended: impl Fn() -> bool) -> bool {
    let mut watch = WATCH.lock();
    match timeout {
        _ if watch.rings() && is_suspended() => return true,
        Some(timeout) => _ = CHANGED.wait_for(&mut watch, timeout),
        None => CHANGED.wait(&mut watch),
    }
    watch.rings() && is_suspended()
}
