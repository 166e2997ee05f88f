//! Scale to zero: one thread suspends the process when it is idle, and resumes it when a call waits.

use crate::{
    commands, contained, gate,
    runtime::{self, Runtime},
    settings,
};
use gpuckpt_control::{Client, Failure, Request, Suspend, Target};
use gpuckpt_engine::State;
use parking_lot::{Condvar, Mutex};
use rustix::thread::{Pid, gettid};
use std::{
    collections::BTreeSet,
    ffi::c_int,
    sync::Once,
    thread,
    time::{Duration, Instant},
};

/// How often within the idle time it looks for work.
const LOOKS: u32 = 16;
/// How long an idle suspend waits for work that was launched earlier. The gate is closed meanwhile.
const DRAIN_MS: u64 = 100;
/// How often a resume that has failed is tried again.
const RETRY: Duration = Duration::from_millis(500);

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
pub fn set_alarm(runtime: &'static Runtime, alarm: Alarm, way: Option<Way>) {
    let mut watch = WATCH.lock();
    // A call that already waits was not tested, and may be in the way.
    if alarm != Alarm::InTheWay || !watch.rings() {
        watch.alarm = alarm;
    }
    if let Some(Way { test, resumer }) = way {
        watch.is_in_the_way = test;
        watch.resumers.extend(resumer);
    }
    drop(watch);
    if alarm != Alarm::None {
        start(runtime);
    }
}

pub fn alarm() -> Alarm {
    WATCH.lock().alarm
}

/// For a command that ends. Its alarm lasts while the process is suspended.
pub fn settle(is_suspended: bool) {
    let mut watch = WATCH.lock();
    if !is_suspended {
        watch.alarm = Alarm::None;
        watch.resumers.clear();
    }
    gate::set_dozing(watch.alarm != Alarm::None);
    CHANGED.notify_all();
}

/// Starts the thread, unless it runs.
pub fn start(runtime: &'static Runtime) {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let mut sentry = Sentry { runtime, idle_since: Instant::now(), complaint: None };
        if let Err(error) = runtime::spawn("gpuckpt-wake", move || {
            loop {
                contained((), || sentry.act());
            }
        }) {
            tracing::warn!("the process will neither go idle nor wake by itself: {error}");
        }
    });
}

struct Sentry {
    runtime: &'static Runtime,
    idle_since: Instant,
    /// The latest failure, which is not logged twice in a row.
    complaint: Option<String>,
}

impl Sentry {
    fn act(&mut self) {
        let (idle, lifecycle) = (settings::get().idle, &self.runtime.lifecycle);
        let is_due =
            |watch: &Watch| watch.rings() && lifecycle.snapshot().settled == State::Suspended;
        let mut watch = WATCH.lock();
        match idle {
            _ if is_due(&watch) => {}
            Some(idle) => _ = CHANGED.wait_for(&mut watch, idle / LOOKS),
            None => CHANGED.wait(&mut watch),
        }
        let must_wake = is_due(&watch);
        drop(watch);
        if must_wake {
            self.wake();
        } else if let Some(idle) = idle {
            if gate::look_for_work() {
                self.idle_since = Instant::now();
            } else if self.idle_since.elapsed() >= idle {
                self.doze();
            }
        }
    }

    fn wake(&mut self) {
        let Runtime { memory, lifecycle, .. } = self.runtime;
        // They may share memory, or wait for each other's work. One of them may have come first.
        let comes_along = |&pid: &u32| {
            Target(pid).is_alive()
                && !Client::new(pid).status().is_ok_and(|it| it.awaits_a_resume())
        };
        let mut party = BTreeSet::from_iter(memory.party().into_iter().filter(comes_along));
        party.insert(std::process::id());
        let is_wanted = || WATCH.lock().rings() || lifecycle.snapshot().settled == State::Running;
        let woken = commands::unasked(&Request::resume(None), &Vec::from_iter(party), is_wanted);
        if let Some(Err(failure)) = &woken {
            self.complain("a call waits for the GPU", failure);
            thread::sleep(RETRY);
        } else {
            self.complaint = None;
        }
    }

    fn doze(&mut self) {
        let Runtime { memory, lifecycle, .. } = self.runtime;
        self.idle_since = Instant::now();
        if gate::inside_if_open(|| memory.contexts()).is_none_or(|contexts| contexts.is_empty()) {
            return;
        }
        let (keep_context, timeout_ms) = (settings::get().keep_context, Some(DRAIN_MS));
        let request = Request::Suspend(Suspend {
            keep_context,
            timeout_ms,
            wake: true,
            ..Suspend::default()
        });
        let is_idle = || lifecycle.snapshot().settled == State::Running && !gate::look_for_work();
        match commands::unasked(&request, &[std::process::id()], is_idle) {
            Some(Err(failure)) if failure.cuda_error != Some(Failure::NOT_READY) => {
                self.complain("the process is idle, and stays on the GPU", &failure);
            }
            _ => {}
        }
    }

    fn complain(&mut self, what: &str, failure: &Failure) {
        // The free memory in a message changes from one try to the next.
        let kind = failure.message.replace(|c: char| c.is_ascii_digit(), "");
        if self.complaint.replace(kind.clone()) != Some(kind) {
            tracing::warn!("{what}: {}", failure.cause());
        }
    }
}
