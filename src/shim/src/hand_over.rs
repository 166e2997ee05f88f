//! Brings the memory back after the driver's lock was lifted from outside.
//!
//! CRIU's plugin freezes our threads between `lock` and `unlock`, and may restore the process
//! somewhere else. So the memory leaves during `lock`, and a thread waits here for the rest.

use crate::{commands, contained, runtime, runtime::Runtime};
use gpuckpt_control::{Request, Target, knock};
use gpuckpt_cuda::ProcessState;
use gpuckpt_engine::State;
use std::{thread, time::Duration};

const POLL: Duration = Duration::from_millis(20);
/// How often a GPU without room is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// Watches the process until it is back, which ends the cycle of this number.
pub fn watch(runtime: &'static Runtime, cycle: u64) {
    let name = Target::own_socket_name().unwrap_or_default();
    let wait = move || contained((), || await_unlock(runtime, cycle, &name));
    if let Err(error) = runtime::spawn("gpuckpt-watch", wait) {
        tracing::warn!("after an unlock from outside, run `gpuckpt resume`: {error}");
    }
}

fn await_unlock(runtime: &Runtime, cycle: u64, socket_name: &str) {
    loop {
        // This waits for the unlock. A thread that polled could be frozen in the middle of a
        // question to the very thread that the plugin has to talk to.
        let _ = runtime.driver.cuInit(0);
        if Target::own_socket_name().is_ok_and(|now| now != socket_name) {
            knock(socket_name);
        }
        let now = runtime.lifecycle.snapshot();
        if now.cycles != cycle {
            return;
        }
        let is_left_to_us = now.state == State::Suspended && now.phase.is_none();
        if !is_left_to_us || runtime.driver.own_process().state() != Ok(ProcessState::RUNNING) {
            thread::sleep(POLL);
            continue;
        }
        gpuckpt_engine::keep_image_files();
        match commands::on_itself(&Request::resume(None)) {
            Err(failure) if failure.is_for_lack_of_room() => thread::sleep(RETRY),
            _ => return,
        }
    }
}
