//! Brings the application to rest: no capture open, no call in flight, no work on any GPU.

use crate::{Cause, Memory, sync_lock::Hold};
use gpuckpt_cuda::{CallError, Code, Context, Driver, insist};
use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

const POLL: Duration = Duration::from_micros(100);

/// Holds the application's driver calls.
pub trait Gate: Sync {
    /// Parks every call that starts from now on.
    fn close(&self);
    /// Whether every call that got in before has returned.
    fn is_idle(&self) -> bool;
    /// Lets calls through a closed gate, up to the first that gives the GPU work, or until then.
    fn admit_one_launch(&self, until: Instant);
    /// Lets the parked calls go on.
    fn open(&self);
}

/// A closed gate. Dropping it lets the application go on.
pub(crate) struct Closed {
    gate: &'static dyn Gate,
    hold: Arc<Hold>,
    /// Set once every call has returned, until the GPUs' work has ended too.
    synchronized: Option<Receiver<Result<(), CallError>>>,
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
            closed.insert(Closed { gate, hold: Arc::new(hold), synchronized: None })
        }
    };
    let done = match closed.synchronized.take() {
        Some(done) => done,
        None if wait_until_idle(gate, until) => start_synchronize(memory, closed.hold.clone())?,
        None => return Ok(Some("a driver call to return")),
    };
    match done.recv_timeout(until.saturating_duration_since(Instant::now())) {
        Ok(result) => Ok(result.map(|()| None)?),
        Err(RecvTimeoutError::Disconnected) => Err(Cause::Panic),
        Err(RecvTimeoutError::Timeout) => {
            closed.synchronized = Some(done);
            Ok(Some("work on the GPU to finish"))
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
        insist(|| driver.cuEventDestroy_v2(event))
    })
}
