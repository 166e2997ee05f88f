//! Brings the application to rest: no capture open, no call in flight, no work on any GPU.

use crate::{Cause, Memory, memory::sync_lock::Hold};
use gpuckpt_cuda::{CallError, Code, Context, Driver, Span, retry_once};
use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

const POLL: Duration = Duration::from_micros(100);
/// How long a nudge waits for a launch.
const NUDGE: Duration = Duration::from_millis(1);
/// How long nudges hold back a call that makes a stream wait for a value.
const BEFORE_A_WAIT: Duration = Duration::from_millis(100);

/// Holds the application's driver calls.
pub trait Gate: Sync {
    /// Parks every call that starts from now on.
    fn close(&self);
    /// Whether every call that got in before has returned.
    fn is_idle(&self) -> bool;
    /// Lets calls through a closed gate, up to the first that gives the GPU work, or until then.
    fn admit_one_launch(&self, until: Instant);
    /// The same for a drain that has stalled, if a call has been parked for `parked_for`. A call that makes
    /// a stream wait for a value is let through only `with_waits`. `None` if nothing is parked, and
    /// otherwise whether a launch got through.
    fn nudge(&self, parked_for: Duration, with_waits: bool, until: Instant) -> Option<bool>;
    /// Also parks the threads that touch these host addresses while they are unmapped.
    fn hold_faults_in(&self, ranges: Vec<Span>);
    /// Lets the parked calls go on.
    fn open(&self);
}

/// A closed gate. Dropping it lets the application go on.
pub(crate) struct Closed {
    gate: &'static dyn Gate,
    hold: Arc<Hold>,
    /// Set once every call has returned, until the GPUs' work has ended too.
    synchronized: Option<Receiver<Result<(), CallError>>>,
    /// Whether calls have got through since that synchronise began.
    is_outdated: bool,
    /// When a nudge last let a launch through, or else when the gate closed.
    launched_at: Instant,
}

impl Closed {
    /// Lets the application go on to its next launch, in case the GPU's work is waiting for that. The
    /// caller looks for rest for a `step` between two nudges.
    ///
    /// A call that has only just come may follow the end of the work, and is left parked. So is a new
    /// wait on a stream, until the work before it has had time to end.
    pub fn nudge(&mut self, step: Duration) {
        let with_waits = self.launched_at.elapsed() > BEFORE_A_WAIT;
        if let Some(has_launched) = self.gate.nudge(step / 2, with_waits, Instant::now() + NUDGE) {
            self.is_outdated = true;
            if has_launched {
                self.launched_at = Instant::now();
            }
        }
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        self.gate.open();
    }
}

/// Closes the gate unless it is `closed`, and waits for rest. Returns what still goes on at `until`,
/// and can then be called again.
pub(crate) fn quiesce(
    closed: &mut Option<Closed>,
    memory: &Memory,
    gate: &'static dyn Gate,
    until: Instant,
) -> Result<Option<&'static str>, Cause> {
    let closed = match closed {
        Some(closed) => closed,
        None => {
            let Some(hold) = memory.contexts.sync_lock.hold(until) else {
                return Ok(Some("a stream capture to end"));
            };
            gate.close();
            closed.insert(Closed {
                gate,
                hold: Arc::new(hold),
                synchronized: None,
                is_outdated: false,
                launched_at: Instant::now(),
            })
        }
    };
    loop {
        let done = match closed.synchronized.take() {
            Some(done) => done,
            None if wait_until_idle(gate, until) => {
                closed.is_outdated = false;
                start_synchronize(memory, closed.hold.clone())?
            }
            None => return Ok(Some("a driver call to return")),
        };
        match done.recv_timeout(until.saturating_duration_since(Instant::now())) {
            Ok(Ok(())) if closed.is_outdated => {}
            Ok(result) => return Ok(result.map(|()| None)?),
            Err(RecvTimeoutError::Disconnected) => return Err(Cause::Panic),
            Err(RecvTimeoutError::Timeout) => {
                closed.synchronized = Some(done);
                return Ok(Some("work on the GPU to finish"));
            }
        }
    }
}

fn wait_until_idle(gate: &dyn Gate, give_up: Instant) -> bool {
    while !gate.is_idle() {
        if Instant::now() >= give_up {
            return false;
        }
        thread::sleep(POLL);
    }
    true
}

/// Synchronises every context on a thread that can be abandoned. It keeps `hold` until it ends.
fn start_synchronize(
    memory: &Memory,
    hold: Arc<Hold>,
) -> Result<Receiver<Result<(), CallError>>, Cause> {
    let (driver, contexts) = (memory.driver, memory.contexts.live()?);
    let (sender, done) = mpsc::channel();
    let synchronize = move || {
        let is_abandoned = || Arc::strong_count(&hold) == 1;
        let result = contexts.iter().try_for_each(|&(context, _)| {
            // If this fails, the synchronise does the waiting and gives the reason.
            let _ = poll_until_idle(driver, context, is_abandoned);
            if is_abandoned() { Ok(()) } else { driver.synchronize(context) }
        });
        drop(hold);
        let _ = sender.send(result);
    };
    match thread::Builder::new().name("gpuckpt-drain".into()).spawn(synchronize) {
        Ok(_) => Ok(done),
        Err(source) => Err(Cause::Host { what: "a thread".into(), source }),
    }
}

/// A synchronise cannot be given up, and no capture can begin while one runs. This wait can.
fn poll_until_idle(
    driver: &Driver,
    context: Context,
    give_up: impl Fn() -> bool,
) -> Result<(), CallError> {
    driver.in_context(context, || {
        let event = driver.event()?;
        let is_busy =
            || driver.cuEventQuery(event).is_err_and(|error| error.code == Code::NOT_READY);
        let recorded = driver.cuCtxRecordEvent(context, event);
        while recorded.is_ok() && is_busy() && !give_up() {
            thread::sleep(POLL);
        }
        retry_once(|| driver.cuEventDestroy_v2(event))
    })
}
