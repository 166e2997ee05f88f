//! The application's callbacks before a suspend and after a resume.
//!
//! They run while the gate is open, so they may call CUDA. Each call has a thread of its own, which a
//! command can abandon when its time is up.

use crate::{base::tally::Tally, replica, signals::actions};
use gpuckpt_protocol::Replica;
use parking_lot::{Condvar, Mutex, MutexGuard};
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

const THREAD_NAME: &str = "gpuckpt-callback";
/// How often a command that waits for a callback looks whether that may be waiting for the command.
const POLL: Duration = Duration::from_millis(20);
/// How long `before_suspend` may go on while an allocation waits for the daemon.
const BESIDE_AN_ALLOCATION: Duration = Duration::from_secs(2);

/// The allocations that wait for the daemon. It serves none during a command, and a callback may be waiting
/// for one, on whichever thread that is made.
pub static WAITING_ALLOCATIONS: Tally = Tally::new();

/// What a callback is told about the suspend.
#[derive(Clone, Copy, Default)]
pub struct Suspension {
    pub keep_context: bool,
    pub discard: bool,
    pub wake: bool,
    /// How long the callback has.
    pub timeout: Duration,
}

/// A note for the user, which may be empty, or why the suspend must fail.
pub type Verdict = Result<String, String>;

/// One pair of callbacks.
pub trait Callbacks: Send + Sync {
    fn before_suspend(&self, suspension: Suspension) -> Verdict;
    /// Follows each `before_suspend` that has succeeded, once the process runs again.
    fn after_resume(&self);
    /// Comes right before `after_resume`, in a copy that has been started from a snapshot.
    fn after_restore(&self);
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Idle,
    InBeforeSuspend,
    /// `before_suspend` is still running, and its command has stopped waiting.
    Abandoned,
    /// `before_suspend` has returned, and its command has yet to read this.
    Answered(Verdict),
    OwesAfterResume,
    InAfterResume,
    Removed,
}

struct Entry {
    name: String,
    callbacks: Box<dyn Callbacks>,
    state: Mutex<State>,
    changed: Condvar,
}

/// By id, which is the order of registration.
static ENTRIES: Mutex<BTreeMap<u64, Arc<Entry>>> = Mutex::new(BTreeMap::new());
/// What the callbacks of the latest suspend have said.
static NOTES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Registers a pair of callbacks, and returns its id.
pub fn add(name: String, callbacks: Box<dyn Callbacks>) -> u64 {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    let id = LAST_ID.fetch_add(1, Relaxed) + 1;
    let entry = Entry { name, callbacks, state: Mutex::default(), changed: Condvar::new() };
    ENTRIES.lock().insert(id, Arc::new(entry));
    id
}

/// Makes sure that neither callback starts again. Returns false if one still runs after `timeout`.
/// A callback that calls this does not wait.
pub fn remove(id: u64, timeout: Duration) -> bool {
    let Some(entry) = ENTRIES.lock().remove(&id) else { return true };
    let is_callback = thread::current().name() == Some(THREAD_NAME);
    let deadline = Instant::now() + if is_callback { Duration::ZERO } else { timeout };
    let mut state = entry.wait_until(deadline, |state| !state.is_running());
    let has_ended = !state.is_running();
    entry.set(&mut state, State::Removed);
    has_ended || is_callback
}

/// For a process that exits, whose callbacks may need what its exit handlers destroy.
pub fn forget_all() {
    ENTRIES.lock().clear();
}

pub fn is_one_running() -> bool {
    entries().iter().any(|entry| entry.state.lock().is_running())
}

pub fn notes() -> Vec<String> {
    NOTES.lock().clone()
}

/// Forgets the last suspend's notes, and says whether the next has any callbacks to run.
pub fn begin_suspend() -> bool {
    NOTES.lock().clear();
    !ENTRIES.lock().is_empty()
}

/// Runs each `before_suspend` in the order of registration, up to the first that fails.
pub fn before_suspend(suspension: Suspension) -> Result<(), String> {
    let deadline = Instant::now() + suspension.timeout;
    for entry in entries() {
        let verdict = entry.before_suspend(suspension, deadline);
        let note = verdict.map_err(|why| format!("the callback of {} {why}", entry.name))?;
        if !note.is_empty() {
            let note = format!("{}: {note}", entry.name);
            tracing::warn!("{note}");
            NOTES.lock().push(note);
        }
    }
    Ok(())
}

/// The `after_resume` callbacks that are due, newest first. No `before_suspend` overtakes them.
#[derive(Clone)]
pub struct Due(Vec<Arc<Entry>>, Option<Replica>);

impl Due {
    /// The process must be running, and still held by its command.
    pub fn collect() -> Self {
        let is_due = |entry: &Arc<Entry>| *entry.state.lock() == State::OwesAfterResume;
        Self(entries().into_iter().rev().filter(is_due).collect(), replica::take())
    }

    /// Runs them. It returns before their end only if an allocation waits for the daemon.
    pub fn run(self, timeout: Duration, shares: bool) {
        let (due, (running, ended)) = (self.clone(), mpsc::channel::<()>());
        let run = move || {
            due.run_in_turn(timeout);
            drop(running);
        };
        if !shares || self.0.is_empty() || spawn(run).is_err() {
            return self.run_in_turn(timeout);
        }
        while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout)
            && !WAITING_ALLOCATIONS.any()
        {}
    }

    /// Gives each `timeout` before it goes on to the next.
    fn run_in_turn(self, timeout: Duration) {
        let is_restored = self.1.is_some();
        if let Some(told) = self.1.filter(|told| *told != Replica::default()) {
            let (running, ended) = mpsc::channel::<()>();
            let tell = move || {
                replica::tell_python(&told);
                drop(running);
            };
            if spawn(tell).is_err() || ended.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout)
            {
                tracing::warn!(
                    "Python has not taken its new variables and seeds within {timeout:?}"
                );
            }
        }
        let call = move |entry: &Entry| {
            if is_restored {
                entry.callbacks.after_restore();
            }
            entry.after_resume();
        };
        for entry in self.0 {
            let mut state = entry.state.lock();
            if *state != State::OwesAfterResume {
                continue;
            }
            *state = State::InAfterResume;
            drop(state);
            if entry.spawn(call).is_err() {
                call(&entry);
            }
            let has_returned = |state: &State| *state != State::InAfterResume;
            if !has_returned(&entry.wait_until(Instant::now() + timeout, has_returned)) {
                let name = &entry.name;
                tracing::warn!("the callback of {name} still runs {timeout:?} after the resume");
            }
        }
    }
}

fn entries() -> Vec<Arc<Entry>> {
    ENTRIES.lock().values().cloned().collect()
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // The application's code gets as large a stack as its own threads have.
    let thread = thread::Builder::new().name(THREAD_NAME.into()).stack_size(8 << 20);
    let run = move || {
        actions::unblock_faults();
        work();
    };
    gpuckpt_host::with_signals_blocked(|| thread.spawn(run)).map(drop)
}

impl State {
    fn is_running(&self) -> bool {
        matches!(self, Self::InBeforeSuspend | Self::Abandoned | Self::InAfterResume)
    }
}

impl Entry {
    fn before_suspend(self: &Arc<Self>, suspension: Suspension, deadline: Instant) -> Verdict {
        let mut state =
            self.wait_until(deadline, |state| matches!(state, State::Idle | State::Removed));
        match *state {
            State::Idle => *state = State::InBeforeSuspend,
            State::Removed => return Ok(String::new()),
            _ => return Err("has still not returned from an earlier command".into()),
        }
        let timeout = deadline.saturating_duration_since(Instant::now());
        if let Err(error) = self.spawn(move |this| this.ask(Suspension { timeout, ..suspension })) {
            self.set(&mut state, State::Idle);
            return Err(format!("cannot run, since the host refused a thread: {error}"));
        }
        let mut give_up_at = Instant::now() + BESIDE_AN_ALLOCATION;
        while *state == State::InBeforeSuspend && Instant::now() < deadline.min(give_up_at) {
            self.changed.wait_until(&mut state, deadline.min(Instant::now() + POLL));
            // The daemon's suspends all wake, and it tries again. Any other waits out its timeout.
            if !(suspension.wake && WAITING_ALLOCATIONS.any()) {
                give_up_at = Instant::now() + BESIDE_AN_ALLOCATION;
            }
        }
        let (next, verdict) = match std::mem::take(&mut *state) {
            State::Answered(Ok(note)) => (State::OwesAfterResume, Ok(note)),
            State::Answered(Err(why)) => (State::Idle, Err(format!("has refused: {why}"))),
            State::Removed => (State::Removed, Ok(String::new())),
            _ if Instant::now() < deadline => {
                let why =
                    "has not returned, and may need an allocation that waits for room; try again";
                (State::Abandoned, Err(why.into()))
            }
            _ => {
                let remedy = "try again, or raise --timeout";
                let why = format!("has not returned in {:?}; {remedy}", suspension.timeout);
                (State::Abandoned, Err(why))
            }
        };
        self.set(&mut state, next);
        verdict
    }

    /// Runs `before_suspend`. If that succeeds too late, the process has never left, and it is undone.
    fn ask(&self, suspension: Suspension) {
        let verdict = self.callbacks.before_suspend(suspension);
        let mut state = self.state.lock();
        match *state {
            State::InBeforeSuspend => self.set(&mut state, State::Answered(verdict)),
            State::Abandoned if verdict.is_ok() => {
                *state = State::InAfterResume;
                drop(state);
                self.after_resume();
            }
            State::Abandoned => self.set(&mut state, State::Idle),
            _ => {}
        }
    }

    fn after_resume(&self) {
        self.callbacks.after_resume();
        let mut state = self.state.lock();
        if *state == State::InAfterResume {
            self.set(&mut state, State::Idle);
        }
    }

    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> std::io::Result<()> {
        let this = self.clone();
        spawn(move || work(&this))
    }

    fn set(&self, state: &mut State, next: State) {
        *state = next;
        self.changed.notify_all();
    }

    fn wait_until(
        &self,
        deadline: Instant,
        is_reached: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        self.changed.wait_while_until(&mut state, |state| !is_reached(state), deadline);
        state
    }
}
