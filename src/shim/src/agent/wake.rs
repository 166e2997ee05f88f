//! Scale to zero: one thread suspends the process when it is idle, and resumes it when a call waits.

use crate::{
    agent::{
        commander::Commander,
        daemon,
        spare_descriptors::Lease,
        waiting::{self, WAITS_FOR_ROOM},
    },
    base::{contained, spawn, tally::Counted},
    gate::{self, alarm},
    runtime::Runtime,
    settings,
};
use gpuckpt_control::Client;
use gpuckpt_coordinator::check_nvidia_smi;
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    ErrorKind, Failure, Request, State, Suspend,
    daemon::{Call, Notice},
};
use std::{
    collections::BTreeSet,
    sync::Once,
    thread,
    time::{Duration, Instant},
};

/// How often within the idle time it looks for work.
const LOOKS: u32 = 16;
/// How often a process that shares its GPUs looks for work. The daemon moves the idlest first.
const SHARING_LOOK: Duration = Duration::from_millis(50);
/// How long an idle suspend waits for work that was launched earlier. The gate is closed meanwhile.
const DRAIN_MS: u64 = 100;
/// How often a resume that has failed is tried again.
const RETRY: Duration = Duration::from_millis(500);

/// Starts the thread, unless it runs.
pub fn start(runtime: &'static Runtime, commander: &'static dyn Commander) {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let mut watch = IdleWatch {
            runtime,
            commander,
            idle_since: Instant::now(),
            complaint: None,
            waiting: None,
        };
        if let Err(error) = spawn("gpuckpt-wake", move || {
            loop {
                contained((), || watch.act());
            }
        }) {
            tracing::warn!("the process will neither go idle nor wake by itself: {error}");
        }
    });
}

/// A process that wakes has to find out by itself whether the GPU has room.
pub fn check_is_possible() -> Result<(), Failure> {
    check_nvidia_smi().map_err(|why| {
        let remedy = "put a working nvidia-smi on its PATH, or keep the context";
        let why = format!("it could not check for room to wake in, since {why}; {remedy}");
        Failure::with_kind(format!("check failed: {why}"), ErrorKind::NotSupported)
    })
}

/// Whether process `pid`, with which this one has left the GPU, still waits to come back with it.
fn comes_along(pid: u32) -> bool {
    let is_with_us = |party: &Vec<u32>| party.contains(&std::process::id());
    !Target(pid).is_frozen()
        && Client::new(pid).status().is_ok_and(|it| {
            !it.awaits_a_resume() && !it.is_harmed() && it.party.as_ref().is_none_or(is_with_us)
        })
}

struct IdleWatch {
    runtime: &'static Runtime,
    commander: &'static dyn Commander,
    idle_since: Instant,
    /// The latest failure, which is not logged twice in a row.
    complaint: Option<String>,
    /// Set while the latest resume has found no room.
    waiting: Option<Counted>,
}

impl IdleWatch {
    fn act(&mut self) {
        let (idle, lifecycle) = (settings::get().idle, &self.runtime.lifecycle);
        let is_suspended = || lifecycle.status().settled == State::Suspended;
        let looks =
            [idle.map(|idle| idle / LOOKS), settings::get().sharing().map(|_| SHARING_LOOK)];
        let look = looks.into_iter().flatten().min();
        if !alarm::rings() {
            self.waiting = None;
        }
        if alarm::listen(look, is_suspended) {
            self.wake();
        } else if look.is_some() {
            let has_launched = gate::look_for_work();
            if has_launched || gate::has_calls_in_flight() {
                waiting::note_work();
            }
            if has_launched {
                self.idle_since = Instant::now();
            } else if idle.is_some_and(|idle| self.idle_since.elapsed() >= idle) {
                self.suspend_as_idle();
            }
        }
    }

    fn wake(&mut self) {
        let Runtime { memory, lifecycle, .. } = self.runtime;
        let (own, descriptors) = (std::process::id(), Lease::new());
        if settings::get().sharing().is_some() {
            let _waiting = WAITS_FOR_ROOM.add();
            // After a refusal, as without a daemon, the process's own try finds the room or the reason.
            if let Some(Notice::Granted(())) = daemon::ask(&Call::Wake) {
                (self.complaint, self.waiting) = (None, None);
                return;
            }
        }
        // They may share memory, or wait for each other's work. One of them may have come first.
        let others = memory.party().into_iter().filter(|&pid| pid != own && comes_along(pid));
        let mut party = BTreeSet::from_iter(others.chain([own]));
        let is_wanted = || alarm::rings() || lifecycle.status().settled == State::Running;
        let resume = Request::resume(None);
        let resume = if self.complaint.is_some() { resume.retried() } else { resume };
        while let Some(Err(failure)) =
            self.commander.unasked(&resume, &Vec::from_iter(party.clone()), &is_wanted)
        {
            self.complain("a call waits for the GPU", &failure);
            self.waiting = failure.is_for_lack_of_room().then(|| WAITS_FOR_ROOM.add());
            // One that cannot come back, as without its image file, must not keep the others away.
            let may_pass =
                failure.is_for_lack_of_room() || failure.kind == Some(ErrorKind::NotReady);
            if may_pass || !failure.pid.is_some_and(|pid| pid != own && party.remove(&pid)) {
                drop(descriptors);
                return thread::sleep(RETRY);
            }
        }
        (self.complaint, self.waiting) = (None, None);
    }

    fn suspend_as_idle(&mut self) {
        let Runtime { memory, lifecycle, .. } = self.runtime;
        self.idle_since = Instant::now();
        if gate::inside_if_open(|| memory.contexts()).is_none_or(|contexts| contexts.is_empty()) {
            return;
        }
        let request = Request::Suspend(Suspend {
            timeout_ms: Some(DRAIN_MS),
            wake: true,
            ..settings::get().suspend()
        });
        let is_idle = || lifecycle.status().settled == State::Running && !gate::look_for_work();
        match self.commander.unasked(&request, &[std::process::id()], &is_idle) {
            Some(Err(failure)) if failure.kind != Some(ErrorKind::NotReady) => {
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
