//! The driver's checkpoint API, on the fast path where the target is preloaded.

use super::{Call, Ptr};
use crate::{
    agent::{commands, report},
    base::say,
    runtime,
};
use gpuckpt_control::{Client, ClientError};
use gpuckpt_cuda::{CheckpointArgs, Code, CuResult, GpuPair, ProcessState, RestoreArgs};
use gpuckpt_host::Target;
use gpuckpt_protocol::{Request, Status};
use std::time::Duration;

hooks! {
    fn get_state["cuCheckpointProcessGetState"](call; pid: i32, state: Ptr<ProcessState>) {
        match ask(pid, Request::Status) {
            Some(status) => state.set(ProcessState(status?.cuda_state)),
            None => call.real(),
        }
    }

    fn lock["cuCheckpointProcessLock"](call; pid: i32, args: Ptr<CheckpointArgs>) {
        // Zero means no timeout.
        let timeout = args.get().ok().map(|args| args.0[0]).filter(|&ms| ms != 0).unwrap_or(u32::MAX);
        act(&call, pid, Request::Lock { timeout_ms: Some(timeout.into()), hand_over: false })
    }

    fn checkpoint["cuCheckpointProcessCheckpoint"](call; pid: i32, args: Ptr<CheckpointArgs>) {
        if args.get().is_ok_and(|args| args != CheckpointArgs::default()) {
            return not_on_the_fast_path(&call, pid);
        }
        act(&call, pid, Request::Checkpoint)
    }

    fn restore["cuCheckpointProcessRestore"](call; pid: i32, args: Ptr<RestoreArgs>) {
        let RestoreArgs { pairs, count, reserved } = args.get().unwrap_or_default();
        // SAFETY: the API has the caller pass so many pairs at that address.
        let pairs = unsafe { Ptr::<GpuPair>::new(std::ptr::with_exposed_provenance_mut(pairs)).all(count as usize) };
        let Some(pairs) = pairs.ok().filter(|_| reserved == [0; _]) else {
            return not_on_the_fast_path(&call, pid);
        };
        let device_map = pairs.iter().map(|pair| pair.map(|uuid| uuid.to_string())).collect();
        act(&call, pid, Request::Restore { device_map })
    }

    fn unlock["cuCheckpointProcessUnlock"](call; pid: i32, args: usize) {
        act(&call, pid, Request::Unlock)
    }
}

fn act<R>(call: &Call<impl Fn() -> CuResult, R>, pid: i32, request: Request) -> CuResult {
    ask(pid, request).map_or_else(|| call.real(), |status| status.map(drop))
}

/// For arguments that the fast path does not know, such as custom storage, and must not ignore.
fn not_on_the_fast_path<R>(call: &Call<impl Fn() -> CuResult, R>, pid: i32) -> CuResult {
    ask(pid, Request::Status).map_or_else(|| call.real(), |_| Err(Code::NOT_SUPPORTED))
}

/// The answer of process `pid`, or `None` if gpuckpt does not run in it.
fn ask(pid: i32, request: Request) -> Option<Result<Status, Code>> {
    let pid = u32::try_from(pid).ok()?;
    let answer = if pid == std::process::id() {
        match (runtime::get()?, request) {
            (runtime, Request::Status) => Ok(report::current(runtime)),
            (_, command) => commands::for_application(&command, pid, None, Duration::ZERO)
                .map_err(ClientError::from),
        }
    } else {
        Client::across_namespaces(pid).command(&request)
    };
    Some(match answer {
        Ok(status) => Ok(status),
        // The driver would lose such a process if it holds the keeper's memory, or shares any.
        Err(ClientError::Absent(absence)) if Target(pid).process().is_served() => {
            say(format_args!("process {pid} runs under gpuckpt, but {absence}"));
            Err(Code::OPERATING_SYSTEM)
        }
        Err(ClientError::Absent(_)) => return None,
        Err(ClientError::Failed(failure)) => {
            Err(failure.cuda_error().map_or(Code::OPERATING_SYSTEM, Code))
        }
        Err(_) => Err(Code::OPERATING_SYSTEM),
    })
}
