//! Brings the application to rest: no capture open, no call in flight, no work on any GPU.

use crate::{Cause, Memory, sync_lock::Hold};
use gpuckpt_cuda::CallError;
use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

/// How long the first attempt waits. Each further one waits twice as long.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
/// How long the application runs between two attempts.
const BREATHER: Duration = Duration::from_millis(10);

/// Holds the application's driver calls.
pub trait Gate: Sync {
    /// Parks every call that starts from now on.
    fn close(&self);
    /// Whether every call that got in before has returned.
    fn is_idle(&self) -> bool;
    /// Lets the parked calls go on.
    fn open(&self);
}

/// A closed gate. Dropping it lets the application go on.
pub(crate) struct Closed {
    gate: &'static dyn Gate,
    hold: Arc<Hold>,
}

impl Drop for Closed {
    fn drop(&mut self) {
        self.gate.open();
    }
}

/// Closes the gate and drains.
///
/// The work may be waiting for a thread that is parked, through a lock, a host function or a kernel
/// that it has yet to launch. So a drain that stalls opens the gate briefly and tries again.
pub(crate) fn quiesce(
    memory: &Memory,
    gate: &'static dyn Gate,
    timeout: Duration,
) -> Result<Closed, Cause> {
    let deadline = Instant::now() + timeout;
    let timed_out = |what| Cause::Timeout { what, timeout };
    let mut patience = FIRST_PATIENCE;
    loop {
        let hold = memory.contexts.sync_lock.hold(deadline);
        let hold = Arc::new(hold.ok_or_else(|| timed_out("a stream capture to end"))?);
        gate.close();
        let closed = Closed { gate, hold };
        let give_up = deadline.min(Instant::now() + patience);
        let stalled_on = if !wait_until_idle(gate, give_up) {
            "a driver call to return"
        } else {
            let done = start_synchronize(memory, closed.hold.clone())?;
            match done.recv_timeout(give_up.saturating_duration_since(Instant::now())) {
                Ok(result) => return Ok(result.map(|()| closed)?),
                Err(RecvTimeoutError::Timeout) => "work on the GPU to finish",
                Err(RecvTimeoutError::Disconnected) => return Err(Cause::Panic),
            }
        };
        drop(closed);
        if Instant::now() + BREATHER >= deadline {
            return Err(timed_out(stalled_on));
        }
        tracing::debug!("still waiting for {stalled_on}; opening the gate briefly");
        thread::sleep(BREATHER);
        patience *= 2;
    }
}

fn wait_until_idle(gate: &dyn Gate, give_up: Instant) -> bool {
    while !gate.is_idle() {
        if Instant::now() >= give_up {
            return false;
        }
        thread::sleep(Duration::from_micros(100));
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
        let result = contexts.iter().try_for_each(|&(context, _)| driver.synchronize(context));
        drop(hold);
        let _ = sender.send(result);
    };
    match thread::Builder::new().name("gpuckpt-drain".into()).spawn(synchronize) {
        Ok(_) => Ok(done),
        Err(source) => Err(Cause::Host { what: "a thread".into(), source }),
    }
}
