//! The driver's checkpoint API, on the fast path where the target is preloaded.

use super::{Call, Ptr};
use crate::runtime;
use gpuckpt_control::{Client, ClientError, Reply, Request, Status};
use gpuckpt_cuda::{CheckpointArgs, Code, CuResult, ProcessState};
use std::num::NonZeroU32;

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
        act(&call, pid, Request::Lock { timeout_ms: Some(timeout.into()) })
    }

    fn checkpoint["cuCheckpointProcessCheckpoint"](call; pid: i32, args: Ptr<CheckpointArgs>) {
        act_plainly(&call, pid, Request::Checkpoint, args)
    }

    fn restore["cuCheckpointProcessRestore"](call; pid: i32, args: Ptr<CheckpointArgs>) {
        act_plainly(&call, pid, Request::Restore, args)
    }

    fn unlock["cuCheckpointProcessUnlock"](call; pid: i32, args: usize) {
        act(&call, pid, Request::Unlock)
    }
}

fn act<R>(call: &Call<impl Fn() -> CuResult, R>, pid: i32, request: Request) -> CuResult {
    ask(pid, request).map_or_else(|| call.real(), |status| status.map(drop))
}

/// The fast path has neither a device map nor custom storage, and must not ignore them.
fn act_plainly<R>(
    call: &Call<impl Fn() -> CuResult, R>,
    pid: i32,
    request: Request,
    args: Ptr<CheckpointArgs>,
) -> CuResult {
    if args.get().is_ok_and(|args| args != CheckpointArgs::default()) {
        return ask(pid, Request::Status).map_or_else(|| call.real(), |_| Err(Code::NOT_SUPPORTED));
    }
    act(call, pid, request)
}

/// The answer of process `pid`, or `None` if gpuckpt does not run in it.
fn ask(pid: i32, request: Request) -> Option<Result<Status, Code>> {
    let pid = u32::try_from(pid).ok()?;
    let answer = if pid == std::process::id() {
        runtime::get()?;
        match runtime::handle_for_application(request) {
            Reply::Status(status) => Ok(status),
            Reply::Error(failure) => Err(failure.into()),
            Reply::Inspection(_) | Reply::Shared(_) => return Some(Err(Code::UNKNOWN)),
        }
    } else {
        Client::new(pid).command(request, || ())
    };
    Some(match answer {
        Ok(status) => Ok(status),
        Err(ClientError::Absent(_)) => return None,
        Err(ClientError::Failed(failure)) => {
            Err(failure.cuda_error.and_then(NonZeroU32::new).map_or(Code::OPERATING_SYSTEM, Code))
        }
        Err(_) => Err(Code::OPERATING_SYSTEM),
    })
}
