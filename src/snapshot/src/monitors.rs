//! Processes that have the GPU open without a context, as a server's front has through NVML. gpuckpt
//! has not started in them, and the driver's own checkpoint closes what they hold.

use crate::obstacles::gpu_file;
use gpuckpt_control::NO_DRIVER;
use gpuckpt_cuda::{CallError, Driver, Process, ProcessState, Uuid};
use gpuckpt_host::Target;
use gpuckpt_protocol::{ErrorKind, Failure};
use std::time::Duration;

const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// Those of `processes` that hold a GPU and that the driver can checkpoint.
pub(crate) fn among(processes: impl Iterator<Item = Target>) -> Result<Vec<u32>, Failure> {
    let holders = Vec::from_iter(processes.filter(|&process| gpu_file(process).is_some()));
    // The driver asks a thread in the process, and would wait for its answer without a limit.
    if let Some(Target(pid)) = holders.iter().find(|process| process.is_stopped()) {
        let why = format!(
            "process {pid} holds a GPU and is stopped; continue it with `kill -CONT {pid}`"
        );
        return Err(Failure::with_kind(why, ErrorKind::NotReady));
    }
    let Some(Ok(driver)) = (!holders.is_empty()).then(Driver::load) else { return Ok(Vec::new()) };
    // A forked child has its parent's pipes to the driver's thread, and not the thread.
    let has_thread = |process: &Target| {
        let thread = driver.process(process.0).restore_thread();
        thread.is_ok_and(|id| process.threads().contains(&Target(id.cast_unsigned())))
    };
    Ok(holders.into_iter().filter(has_thread).map(|process| process.0).collect())
}

pub(crate) fn checkpoint(pids: &[u32]) -> Result<(), Failure> {
    each(pids, |process| process.lock(Some(LOCK_TIMEOUT)).and_then(|()| process.checkpoint()))
}

/// Undoes [`checkpoint`], however far that came.
pub(crate) fn restore(pids: &[u32], device_map: &[[String; 2]]) -> Result<(), Failure> {
    let pairs = Uuid::pairs(device_map).unwrap_or_default();
    each(pids, |process| match process.state()? {
        ProcessState::CHECKPOINTED => process.restore(&pairs).and_then(|()| process.unlock()),
        ProcessState::LOCKED => process.unlock(),
        _ => Ok(()),
    })
}

/// Goes on after a failure, and returns the first.
fn each(pids: &[u32], work: impl Fn(Process) -> Result<(), CallError>) -> Result<(), Failure> {
    if pids.is_empty() {
        return Ok(());
    }
    let driver = Driver::load().map_err(|_| Failure::refusal(NO_DRIVER))?;
    let one = |&pid| {
        work(driver.process(pid)).map_err(|error| Failure::refusal(error.to_string()).of(pid))
    };
    Vec::from_iter(pids.iter().map(one)).into_iter().collect()
}
