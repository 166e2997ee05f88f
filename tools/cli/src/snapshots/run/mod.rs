//! `gpuckpt run --repo`: restores a server or starts it, and then stays beside it.
//!
//! The server has a session of its own, so a signal to this process's group reaches it only through here.

mod by_daemon;
pub mod reaper;
mod supervisor;

use super::{
    arguments::RunArguments,
    cannot, carry_out,
    choice::{Chosen, Miss, Wish, restore_newest},
    repo, restore, say,
};
use gpuckpt_host::Target;
use gpuckpt_protocol::{Failure, Request};
use gpuckpt_snapshot::{Ending, Launch, check_criu, this_program};
use reaper::Reaper;
use rustix::process::Pid;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag::register_conditional_shutdown,
};
use std::{
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Sender},
    },
    thread,
    time::{Duration, Instant},
};
use supervisor::{Event, Supervisor};

const PROBE_PAUSE: Duration = Duration::from_millis(250);
/// How long a restore waits for room. The server before this one may still be leaving.
const ROOM_LIMIT: Duration = Duration::from_secs(30);

/// Returns the server's exit code.
pub fn run(arguments: &'static RunArguments) -> Result<u8, Failure> {
    let launch = Launch::new(&arguments.command, &arguments.replica.env, &arguments.match_env);
    let asks_the_daemon = by_daemon::is_needed(&arguments.named);
    let is_starting = exit_at_signals_as_first_process()
        .map_err(|error| cannot("handle signals")(error.into()))?;
    let restored = restore(arguments, &launch, asks_the_daemon)?;
    let (sender, events) = mpsc::channel();
    let awaits_readiness =
        restored.is_none() && prepare_snapshots(arguments, asks_the_daemon, sender.clone())?;
    supervisor::pass_signals_to(sender.clone())
        .map_err(|error| cannot("handle signals")(error.into()))?;
    is_starting.store(false, SeqCst);
    let (root, child) = match restored.map(|it| (it.restored.pid, it.restored.ending)) {
        Some((root, Ending::Parent(parent))) => (root, Pid::from_child(&parent)),
        Some((root, Ending::Pipe(pipe))) => {
            supervisor::pass_exit_code_to(sender.clone(), pipe, Target(root));
            (root, Pid::from_raw(root.cast_signed()).expect("no process has pid 0"))
        }
        None => {
            if asks_the_daemon {
                gpuckpt_snapshot::leave_a_gap();
            }
            start_plainly(arguments, &launch)
                .map_err(|error| cannot("start the command")(error.into()))?
        }
    };
    let _reaper = Reaper::start(root).inspect_err(|error| {
        say(format!("warning: the server would outlive this command: {error}"))
    });
    let by_daemon = asks_the_daemon.then_some(sender);
    Ok(Supervisor::new(arguments, launch, (root, child), by_daemon).run(&events, awaits_readiness))
}

/// A container's first process gets no signal that it does not handle. This holds while the result is true.
fn exit_at_signals_as_first_process() -> io::Result<Arc<AtomicBool>> {
    let is_starting = Arc::new(AtomicBool::new(true));
    for signal in [SIGINT, SIGTERM].into_iter().filter(|_| std::process::id() == 1) {
        register_conditional_shutdown(signal, 128 + signal, is_starting.clone())?;
    }
    Ok(is_starting)
}

/// `None` if the command is to be started. It says which, and why.
fn restore(
    arguments: &RunArguments,
    launch: &Launch,
    asks_the_daemon: bool,
) -> Result<Option<Chosen>, Failure> {
    let (start, RunArguments { named, caching, command, replica, .. }) =
        (Instant::now(), arguments);
    let carry_out = |request: &Request, pids: &[u32]| carry_out(request, pids, Some(ROOM_LIMIT));
    let job =
        || restore::prepare(replica, [io::stdout().as_fd(), io::stderr().as_fd()], &carry_out);
    let is_strict = arguments.snapshot_every.is_some();
    let wish = Wish {
        named,
        id: None,
        caching,
        differs: &|manifest| manifest.differs_from(command, launch),
        is_strict,
    };
    let restored = match asks_the_daemon {
        true => by_daemon::restore_newest(&wish, job),
        false => job().map_err(Miss::Trouble).and_then(|job| restore_newest(&wish, &job)),
    };
    match restored {
        Ok(chosen) => {
            let (label, pid) = (&chosen.label, chosen.restored.pid);
            let seconds = start.elapsed().as_secs_f64();
            say(format!("restored {label}, the newest that fits, as {pid} in {seconds:.3} s"));
            Ok(Some(chosen))
        }
        // A job that started afresh would write over its logs, and soon have --keep remove its progress.
        Err(Miss::Trouble(failure) | Miss::Unsure(failure)) if is_strict => {
            let remedy = "for that, remove its snapshots or change --name";
            let message = format!(
                "{failure}. The job is not started afresh, since it may have one to go on from; {remedy}"
            );
            Err(Failure { message, ..failure })
        }
        Err(miss) => {
            say(format!("starting the command; {}", miss.failure()));
            Ok(None)
        }
    }
}

/// Fails for a job that could never be saved. Returns whether `events` will get an [`Event::Ready`].
fn prepare_snapshots(
    arguments: &RunArguments,
    asks_the_daemon: bool,
    events: Sender<Event>,
) -> Result<bool, Failure> {
    let RunArguments { named, snapshot_when_ready, snapshot_every, .. } = arguments;
    // The broker has made these checks when it was asked for the job's history.
    if let (Some((place, _)), Some(_), false) = (named.get(), snapshot_every, asks_the_daemon) {
        check_criu()
            .map_err(|why| Failure::refusal(format!("the job could not be saved: {why}")))?;
        repo::open(place, true, named.trust_others)?;
    }
    let Some(url) = snapshot_when_ready.clone() else { return Ok(false) };
    if gpuckpt_serve::answers(&url) {
        say(format!(
            "warning: something else already answers at {url}, so no snapshot is taken when ready"
        ));
        return Ok(false);
    }
    say(format!("a snapshot follows once {url} answers"));
    thread::spawn(move || {
        while !gpuckpt_serve::answers(&url) {
            thread::sleep(PROBE_PAUSE);
        }
        events.send(Event::Ready)
    });
    Ok(true)
}

fn start_plainly(arguments: &RunArguments, launch: &Launch) -> io::Result<(u32, Pid)> {
    let is_to_be_saved =
        arguments.snapshot_when_ready.is_some() || arguments.snapshot_every.is_some();
    let mut command = Command::new(this_program());
    command
        .arg0("gpuckpt")
        .args(["run", "--own-session"])
        .env(Launch::VARIABLE, launch.to_string());
    command.args((arguments.no_io_uring || is_to_be_saved).then_some("--no-io-uring"));
    command.arg("--").args(&arguments.command).envs(arguments.replica.env.iter().cloned());
    command.spawn().map(|server| (server.id(), Pid::from_child(&server)))
}
