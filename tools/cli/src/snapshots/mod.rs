//! The commands that take, keep and restore snapshots.

pub mod arguments;
pub mod broker;
mod choice;
mod namespace;
pub mod push;
pub mod repo;
pub mod restore;
pub mod run;
pub mod take;

use crate::{changes, service};
use gpuckpt_control::{Client, daemon::Channel};
use gpuckpt_host::{Target, locks};
use gpuckpt_protocol::{Failure, Request, State, Status, Suspend, daemon::Call, units::plain};
use std::{
    fmt::Display,
    path::Path,
    thread,
    time::{Duration, Instant},
};

/// How long a sharing server waits for the daemon to bring it back.
const TURN_LIMIT: Duration = Duration::from_secs(600);

/// One line for the user, on stderr.
fn say(line: impl Display) {
    let line = format!("gpuckpt: {}\n", plain(&line.to_string()));
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

/// Comes before `path` is made for root alone, which may lie in the folder that is for every user.
fn spare_the_runtime_folder(path: &Path) {
    let runtime = service::runtime_folder().unwrap_or(locks::RUNTIME_FOLDER.into());
    locks::make_runtime_folder_above(path, &runtime);
}

/// Makes a failure that says what could not be done, with the error's causes.
fn cannot(what: impl Display) -> impl FnOnce(anyhow::Error) -> Failure {
    move |error| {
        // An outer error may have quoted an inner one already.
        let chain = error.chain().map(ToString::to_string);
        let joined = chain
            .reduce(|all, next| if all.contains(&next) { all } else { format!("{all}: {next}") });
        let reason =
            Vec::from_iter(joined.unwrap_or_default().split_whitespace().map(String::from));
        Failure::refusal(format!("cannot {what}: {}", reason.join(" ")))
    }
}

/// Carries out a request. A server under `GPUCKPT_SHARE` that finds no room waits for its turn.
fn carry_out(
    request: &Request,
    pids: &[u32],
    wait: Option<Duration>,
) -> Result<Vec<Status>, Failure> {
    let statuses = || {
        pids.iter().map(|&pid| Ok(Client::new(pid).status()?)).collect::<Result<Vec<_>, Failure>>()
    };
    let folder = service::runtime_folder().map_err(Failure::refusal)?;
    let may_queue = matches!(request, Request::Resume(resume) if resume.device_map.is_empty())
        && Channel::dial(&folder).is_ok()
        && statuses()?.iter().all(|status| status.sharing.is_some());
    let failure = match changes::carry_out(request, pids, wait.filter(|_| !may_queue)) {
        Err(failure) if may_queue && failure.is_for_lack_of_room() => failure,
        done => return done,
    };
    // The daemon leaves alone what was suspended by hand.
    let until_woken = Suspend { keep_context: true, wake: true, ..Suspend::default() };
    changes::carry_out(&Request::Suspend(until_woken), pids, None)?;
    // The outermost, since a worker may lead a process group of its own.
    let above = std::iter::successors(Some(Target(pids[0])), |it| it.parent());
    // Where every program has the library, so has the `gpuckpt run` above the server.
    let is_the_servers = |it: &Target| it.is_preloaded().unwrap_or(false) && it.name() != "gpuckpt";
    let root = above.take_while(is_the_servers).last().unwrap_or(Target(pids[0]));
    let (before, start) = (statuses()?, Instant::now());
    while start.elapsed() < TURN_LIMIT {
        // It takes a moment to register, and the daemon may be restarting.
        await_turn(&folder, root);
        let now = statuses()?;
        if now
            .iter()
            .zip(&before)
            .all(|(now, before)| now.state == State::Running || now.cycles > before.cycles)
        {
            return Ok(now);
        }
        thread::sleep(Duration::from_millis(20));
    }
    Err(failure)
}

fn await_turn(folder: &Path, root: Target) -> Option<()> {
    let channel = Channel::dial(folder).ok()?;
    channel.set_patience(Some(TURN_LIMIT));
    channel.send(&Call::Lease { root: root.own_name().ok()?, drain_ms: 0 }, None).ok()?;
    channel.notice().ok().map(drop)
}
