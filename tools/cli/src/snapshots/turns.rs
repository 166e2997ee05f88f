//! Gets a server under `GPUCKPT_SHARE` its turn on the GPU, for the resume after a snapshot or a restore.

use crate::{changes, service};
use gpuckpt_control::{Client, daemon::Channel};
use gpuckpt_host::Target;
use gpuckpt_protocol::{Failure, Request, State, Status, Suspend, daemon::Call};
use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

/// How long a sharing server waits for the daemon to bring it back.
const TURN_LIMIT: Duration = Duration::from_secs(600);
/// How long the daemon keeps the room that it has made, for a resume that this command runs.
const RESUME_LIMIT_MS: u64 = 120_000;
/// A server takes a moment to register, and the daemon may be restarting.
const RETRY: Duration = Duration::from_millis(20);

/// Carries out a request. A server under `GPUCKPT_SHARE` that finds no room waits for its turn.
pub fn carry_out(
    request: &Request,
    pids: &[u32],
    wait: Option<Duration>,
) -> Result<Vec<Status>, Failure> {
    let folder = service::runtime_folder().map_err(Failure::refusal)?;
    let Request::Resume(resume) = request else { return changes::carry_out(request, pids, wait) };
    let may_queue = Channel::dial(&folder).is_ok()
        && statuses(pids)?.iter().all(|status| status.sharing.is_some());
    let failure = match changes::carry_out(request, pids, wait.filter(|_| !may_queue)) {
        Err(failure) if may_queue && failure.is_for_lack_of_room() => failure,
        done => return done,
    };
    let resumed = match &resume.device_map[..] {
        [] => have_the_daemon_resume(&folder, pids)?,
        device_map => resume_onto_other_gpus(&folder, request, pids, device_map)?,
    };
    resumed.ok_or(failure)
}

fn statuses(pids: &[u32]) -> Result<Vec<Status>, Failure> {
    pids.iter().map(|&pid| Ok(Client::new(pid).status()?)).collect()
}

/// The server then comes back also if this command is killed. `None` after [`TURN_LIMIT`].
fn have_the_daemon_resume(folder: &Path, pids: &[u32]) -> Result<Option<Vec<Status>>, Failure> {
    // The daemon leaves alone what was suspended by hand.
    let until_woken = Suspend { keep_context: true, wake: true, ..Suspend::default() };
    changes::carry_out(&Request::Suspend(until_woken), pids, None)?;
    let (before, start) = (statuses(pids)?, Instant::now());
    while start.elapsed() < TURN_LIMIT {
        lease(folder, pids, 0, &[]);
        let now = statuses(pids)?;
        let has_come_back = |(now, before): (&Status, &Status)| {
            now.state == State::Running || now.cycles > before.cycles
        };
        if now.iter().zip(&before).all(has_come_back) {
            return Ok(Some(now));
        }
        thread::sleep(RETRY);
    }
    Ok(None)
}

/// The daemon only makes the room. It sees other GPUs than a container does, so it could not complete the map.
fn resume_onto_other_gpus(
    folder: &Path,
    request: &Request,
    pids: &[u32],
    device_map: &[[String; 2]],
) -> Result<Option<Vec<Status>>, Failure> {
    let start = Instant::now();
    while start.elapsed() < TURN_LIMIT {
        let lease = lease(folder, pids, RESUME_LIMIT_MS, device_map);
        match changes::carry_out(&request.retried(), pids, None) {
            Err(failure) if failure.is_for_lack_of_room() => drop(lease),
            done => return done.map(Some),
        }
        thread::sleep(RETRY);
    }
    Ok(None)
}

/// Waits for the daemon's answer. The lease lasts as long as the result.
fn lease(
    folder: &Path,
    pids: &[u32],
    drain_ms: u64,
    device_map: &[[String; 2]],
) -> Option<Channel> {
    // The outermost, since a worker may lead a process group of its own.
    let above = std::iter::successors(Some(Target(pids[0])), |it| it.parent());
    // Where every program has the library, so has the `gpuckpt run` above the server.
    let is_the_servers = |it: &Target| it.is_preloaded().unwrap_or(false) && it.name() != "gpuckpt";
    let root = above.take_while(is_the_servers).last().unwrap_or(Target(pids[0]));
    let (channel, root) = (Channel::dial(folder).ok()?, root.own_name().ok()?);
    channel.set_patience(Some(TURN_LIMIT));
    channel.send(&Call::Lease { root, drain_ms, device_map: device_map.into() }, None).ok()?;
    channel.notice().ok().map(|_| channel)
}
