//! `gpuckpt run --repo`: restores a server or starts it, stays beside it, and takes its snapshots.
//!
//! The server has a session of its own, so a signal to this process's group does not reach it. Each snapshot is
//! a `gpuckpt snapshot` in a process of its own.

use super::{
    arguments::RunArguments,
    cannot, carry_out,
    choice::{Chosen, Miss, Wish, restore_newest},
    repo, restore, say,
};
use gpuckpt_protocol::{Failure, Request};
use gpuckpt_snapshot::{Launch, this_program};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use signal_hook::{
    consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::Signals,
};
use std::{
    io::{self, Write},
    os::{fd::AsFd, unix::process::CommandExt},
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

const PROBE_PAUSE: Duration = Duration::from_millis(250);
/// A health check's connection can be in the way of the first snapshot, so that is tried so often.
const FIRST_TRIES: u32 = 3;
const RETRY: Duration = Duration::from_secs(1);
/// How long a restore waits for room. The server before this one may still be leaving.
const ROOM_LIMIT: Duration = Duration::from_secs(30);
const TERMINATED: u8 = 128 + SIGTERM as u8;

enum Event {
    Signal(i32),
    Ready,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// With the tries that are left.
    First(u32),
    Periodic,
    Last,
}

struct Supervisor<'a> {
    arguments: &'a RunArguments,
    launch: Launch,
    /// The top of the server's tree.
    root: u32,
    /// The root, or the parent of a restored one, which passes signals on and ends as it does.
    child: Pid,
    exit_code: Option<u8>,
    /// The snapshot that is being taken, and the one that is next.
    taking: Option<(Pid, Purpose)>,
    next: Option<(Instant, Purpose)>,
    is_terminating: bool,
}

/// Returns the server's exit code.
pub fn run(arguments: &RunArguments) -> Result<u8, Failure> {
    let (start, launch) = (Instant::now(), Launch::new(&arguments.command, &arguments.match_env));
    let restored = match restore(arguments, &launch) {
        Ok(chosen) => Some(chosen),
        // A job that started afresh would soon have --keep remove what it has done so far.
        Err(Miss::Trouble(failure)) if arguments.snapshot_every.is_some() => {
            let why = format!(
                "{failure}. The job is not started afresh, since it may have a snapshot to go on from"
            );
            return Err(Failure { message: why, ..failure });
        }
        Err(miss) => {
            say(format!("starting the command; {}", miss.failure()));
            None
        }
    };
    let (sender, events) = mpsc::channel();
    pass_signals_to(sender.clone()).map_err(|error| cannot("handle signals")(error.into()))?;
    let (root, child, awaits_readiness) = match restored {
        Some(Chosen { key, restored, .. }) => {
            restored.notes.iter().for_each(say);
            let (id, date, seconds) =
                (key.short_id(), repo::date(&key), start.elapsed().as_secs_f64());
            say(format!(
                "restored snapshot {id} of {date}, the newest that fits, as {} in {seconds:.3} s",
                restored.pid
            ));
            (restored.pid, Pid::from_child(&restored.parent), false)
        }
        None => {
            let awaits_readiness =
                arguments.snapshot_when_ready.clone().is_some_and(|url| watch(url, sender));
            let server = start_plainly(arguments)
                .map_err(|error| cannot("start the command")(error.into()))?;
            (server.as_raw_pid().cast_unsigned(), server, awaits_readiness)
        }
    };
    let (exit_code, taking, next, is_terminating) = Default::default();
    let mut supervisor =
        Supervisor { arguments, launch, root, child, exit_code, taking, next, is_terminating };
    if !awaits_readiness {
        supervisor.announce();
    }
    Ok(supervisor.run(&events))
}

fn restore(arguments: &RunArguments, launch: &Launch) -> Result<Chosen, Miss> {
    let RunArguments { named, caching, command, replica, .. } = arguments;
    let carry_out = |request: &Request, pids: &[u32]| carry_out(request, pids, Some(ROOM_LIMIT));
    let job = restore::prepare(replica, [io::stdout().as_fd(), io::stderr().as_fd()], &carry_out);
    let wish = Wish {
        named,
        id: None,
        caching,
        differs: &|manifest| manifest.differs_from(command, launch),
    };
    restore_newest(&wish, &job.map_err(Miss::Trouble)?)
}

fn pass_signals_to(events: Sender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    thread::spawn(move || {
        signals.forever().try_for_each(|signal| events.send(Event::Signal(signal)))
    });
    Ok(())
}

/// Reports once that the `url` answers. Returns false if it does so already, before the server has started.
fn watch(url: String, events: Sender<Event>) -> bool {
    if gpuckpt_serve::answers(&url) {
        say(format!(
            "warning: something else already answers at {url}, so no snapshot is taken when ready"
        ));
        return false;
    }
    thread::spawn(move || {
        while !gpuckpt_serve::answers(&url) {
            thread::sleep(PROBE_PAUSE);
        }
        events.send(Event::Ready)
    });
    true
}

fn start_plainly(arguments: &RunArguments) -> io::Result<Pid> {
    let is_to_be_saved =
        arguments.snapshot_when_ready.is_some() || arguments.snapshot_every.is_some();
    let mut command = Command::new(this_program());
    command.arg0("gpuckpt").args(["run", "--own-session"]);
    command.args((arguments.no_io_uring || is_to_be_saved).then_some("--no-io-uring"));
    let server = command
        .arg("--")
        .args(&arguments.command)
        .envs(arguments.replica.env.iter().cloned())
        .spawn();
    server.map(|server| Pid::from_child(&server))
}

impl Supervisor<'_> {
    fn run(mut self, events: &Receiver<Event>) -> u8 {
        loop {
            self.reap();
            match (self.exit_code, self.taking, self.next) {
                (Some(code), None, _) => return code,
                (None, None, Some((at, purpose))) if Instant::now() >= at => self.take(purpose),
                _ => {}
            }
            let due = self.next.filter(|_| self.taking.is_none()).map(|(at, _)| at);
            let pause =
                due.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            match events.recv_timeout(pause) {
                Ok(Event::Signal(SIGTERM)) if self.arguments.snapshot_every.is_some() => {
                    if !std::mem::replace(&mut self.is_terminating, true) {
                        say("taking a last snapshot, for SIGTERM");
                        self.next = Some((Instant::now(), Purpose::Last));
                    }
                }
                Ok(Event::Signal(SIGCHLD)) | Err(_) => {}
                Ok(Event::Signal(signal)) => self.forward(signal),
                Ok(Event::Ready) if self.is_terminating => {}
                Ok(Event::Ready) => self.next = Some((Instant::now(), Purpose::First(FIRST_TRIES))),
            }
        }
    }

    fn forward(&self, signal: i32) {
        if let Some(signal) = Signal::from_named_raw(signal).filter(|_| self.exit_code.is_none()) {
            let _ = kill_process(self.child, signal);
        }
    }

    /// As the first process of a container, this one gets every orphan too.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let code =
                status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            if pid == self.child {
                self.exit_code = self.exit_code.or(code.map(|code| code as u8));
            } else if let Some((_, purpose)) = self.taking.take_if(|(taker, _)| *taker == pid) {
                self.conclude(purpose, code == Some(0));
            }
        }
    }

    fn take(&mut self, purpose: Purpose) {
        let RunArguments { named, caching, keep, discard, .. } = self.arguments;
        let (place, name) = named.get().expect("it has a repository");
        let mut command = Command::new(this_program());
        command
            .arg0("gpuckpt")
            .args(["snapshot", &self.root.to_string(), &format!("--launch={}", self.launch)])
            .args([
                format!("--repo={place}"),
                format!("--name={name}"),
                format!("--cache={}", caching.cache.display()),
            ])
            .args(keep.map(|count| format!("--keep={count}")))
            .args(named.trust_others.then_some("--trust-others"))
            .args(discard.then_some("--discard"))
            .args((purpose != Purpose::Last).then_some("--leave-running"))
            .stdin(Stdio::null())
            .stdout(io::stderr())
            .process_group(0);
        self.next = None;
        match command.spawn() {
            Ok(taker) => self.taking = Some((Pid::from_child(&taker), purpose)),
            Err(error) => {
                say(format!("cannot start `gpuckpt snapshot`: {error}"));
                self.conclude(purpose, false);
            }
        }
    }

    fn conclude(&mut self, purpose: Purpose, has_succeeded: bool) {
        match purpose {
            Purpose::Last if has_succeeded => self.exit_code = Some(TERMINATED),
            Purpose::Last => self.forward(SIGTERM),
            _ if self.is_terminating => {}
            Purpose::First(tries @ 2..) if !has_succeeded => {
                self.next = Some((Instant::now() + RETRY, Purpose::First(tries - 1)))
            }
            Purpose::First(_) => self.announce(),
            Purpose::Periodic => self.plan_the_next(),
        }
    }

    fn plan_the_next(&mut self) {
        self.next =
            self.arguments.snapshot_every.map(|time| (Instant::now() + time, Purpose::Periodic));
    }

    /// The server's start is over.
    fn announce(&mut self) {
        self.plan_the_next();
        let Some(path) = &self.arguments.pid_file else { return };
        let written = gpuckpt_host::open_output(path, false, 0o644)
            .and_then(|mut it| it.write_all(format!("{}\n", self.root).as_bytes()));
        if let Err(error) = written {
            say(format!("warning: cannot write {path:?}: {error}"));
        }
    }
}
