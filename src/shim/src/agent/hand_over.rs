//! Brings the memory back after the driver's lock was lifted from outside.
//!
//! CRIU's plugin freezes our threads between `lock` and `unlock`, and may restore the process
//! somewhere else. So the memory leaves during `lock`, and a thread waits here for the rest.

use crate::{
    agent::commander::Commander,
    base::{contained, spawn},
    runtime::Runtime,
};
use gpuckpt_control::{Caller, knock};
use gpuckpt_cuda::ProcessState;
use gpuckpt_protocol::{Failure, Request, State, Status};
use std::{
    thread,
    time::{Duration, Instant},
};

const POLL: Duration = Duration::from_millis(20);
/// How often a resume that has failed is tried again. Nobody else is there to ask for it.
const RETRY: Duration = Duration::from_secs(1);

/// Carries out a `lock` that hands over, and undoes it if `caller` has not waited for its end.
///
/// CRIU kills the tool when its timeout runs out, and nobody would then unlock the process.
pub fn lock_for(
    commander: &dyn Commander,
    caller: &Caller,
    lock: &Request,
) -> Result<Status, Failure> {
    let start = Instant::now();
    let status = commander.on_itself(lock)?;
    if !caller.has_gone() {
        return Ok(status);
    }
    tracing::warn!(
        "the caller gave up on a lock that took {:.1?}, so it is undone; the lock moves the GPU memory, \
         so raise CRIU's --timeout, which is 10 s by default",
        start.elapsed()
    );
    commander.on_itself(&Request::resume(None))
}

/// Watches the process until it is back, which ends the cycle of this number.
pub fn watch(runtime: &'static Runtime, commander: &'static dyn Commander, cycle: u64) {
    let name = gpuckpt_control::own_socket_name().unwrap_or_default();
    let wait = move || contained((), || await_unlock(runtime, commander, cycle, &name));
    if let Err(error) = spawn("gpuckpt-watch", wait) {
        tracing::warn!("after an unlock from outside, run `gpuckpt resume`: {error}");
    }
}

fn await_unlock(runtime: &Runtime, commander: &dyn Commander, cycle: u64, socket_name: &str) {
    loop {
        // This waits for the unlock. A thread that polled could be frozen in the middle of a
        // question to the very thread that the plugin has to talk to.
        let _ = runtime.driver.cuInit(0);
        if gpuckpt_control::own_socket_name().is_ok_and(|now| now != socket_name) {
            knock(socket_name);
        }
        let now = runtime.lifecycle.status();
        if now.cycles != cycle {
            return;
        }
        let is_left_to_us = now.state == State::Suspended && now.phase.is_none();
        if !is_left_to_us || runtime.driver.own_process().state() != Ok(ProcessState::RUNNING) {
            thread::sleep(POLL);
            continue;
        }
        gpuckpt_image::keep_image_files();
        match commander.on_itself(&Request::resume(None)) {
            Err(failure) if !failure.harmed => thread::sleep(RETRY),
            _ => return,
        }
    }
}
