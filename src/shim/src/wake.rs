//! Scale to zero: one thread suspends the process when it is idle, and resumes it when a call waits.

use crate::{
    alarm, commands, contained, gate,
    runtime::{self, Runtime},
    settings,
};
use gpuckpt_control::{Client, Failure, Request, Suspend, Target};
use gpuckpt_engine::State;
use gpuckpt_group::ask_nvidia_smi;
use std::{
    collections::BTreeSet,
    sync::{Once, OnceLock},
    thread,
    time::{Duration, Instant},
};

/// How often within the idle time it looks for work.
const LOOKS: u32 = 16;
/// How long an idle suspend waits for work that was launched earlier. The gate is closed meanwhile.
const DRAIN_MS: u64 = 100;
/// How often a resume that has failed is tried again.
const RETRY: Duration = Duration::from_millis(500);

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

/// A process that wakes has to find out by itself whether the GPU has room.
pub fn check_is_possible() -> Result<(), Failure> {
    static ANSWERED: OnceLock<()> = OnceLock::new();
    if ANSWERED.get().is_none() {
        ask_nvidia_smi(&[]).map_err(|why| {
            let remedy = "put a working nvidia-smi on its PATH, or keep the context";
            let why = format!("it could not check for room to wake in, since {why}; {remedy}");
            Failure::with_code(format!("check failed: {why}"), Failure::NOT_SUPPORTED)
        })?;
    }
    ANSWERED.get_or_init(|| ());
    Ok(())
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
        let is_suspended = || lifecycle.snapshot().settled == State::Suspended;
        if alarm::listen(idle.map(|idle| idle / LOOKS), is_suspended) {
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
        let is_wanted = || alarm::rings() || lifecycle.snapshot().settled == State::Running;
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
