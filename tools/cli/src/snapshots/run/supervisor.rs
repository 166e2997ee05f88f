//! Stays beside a server: passes signals on, and has its snapshots taken, each by a `gpuckpt snapshot`, or
//! by a thread that asks the daemon.

use super::by_daemon;
use crate::snapshots::{arguments::RunArguments, carry_out, say};
use gpuckpt_control::{Absence, Client, ClientError};
use gpuckpt_coordinator::{Choice, choose};
use gpuckpt_host::Target;
use gpuckpt_protocol::Request;
use gpuckpt_snapshot::{Launch, this_program};
use rustix::process::{
    Pid, Signal, WaitOptions, getpgid, getpgrp, kill_process, kill_process_group, wait,
};
use signal_hook::{
    consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::{SignalsInfo, exfiltrator::WithRawSiginfo},
};
use std::{
    io::{self, PipeReader, Read, Write},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    sync::mpsc::{Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

/// A health check's connection can be in the way of the first snapshot, so that is tried so often.
const FIRST_TRIES: u32 = 3;
/// A node that is drained or upgraded replaces its daemon at about the time that it ends a job.
const LAST_TRIES: u32 = 3;
const RETRY: Duration = Duration::from_secs(1);
/// How long it tries to resume a server that a snapshot has left suspended.
const REVIVAL_LIMIT: Duration = Duration::from_secs(600);
const KILLED: u8 = 128 + libc::SIGKILL as u8;
const TERMINATED: u8 = 128 + SIGTERM as u8;

pub enum Event {
    /// With whether a terminal has sent it, which means it for the whole job.
    Signal(i32, bool),
    Ready,
    /// A root that the daemon has restored has ended, with this code.
    Ended(u8),
    /// Whether a snapshot through the daemon has succeeded.
    Taken(bool),
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Periodic,
    /// With the tries that are left.
    First(u32),
    /// Likewise.
    Last(u32),
}

pub struct Supervisor {
    arguments: &'static RunArguments,
    launch: Launch,
    /// The top of the server's tree.
    root: u32,
    /// The root, or the parent of a restored one, which passes signals on and ends as it does.
    child: Pid,
    exit_code: Option<u8>,
    /// Where a thread that has asked the daemon for a snapshot reports, if that is how they are taken.
    by_daemon: Option<Sender<Event>>,
    /// The snapshot that is being taken, with any process that does that, and the one that is next.
    taking: Option<(Option<Pid>, Purpose)>,
    next: Option<(Instant, Purpose)>,
    /// Its processes that use CUDA and were running when that snapshot began.
    running: Vec<u32>,
    is_terminating: bool,
}

/// From here on, those signals no longer end this process.
pub fn pass_signals_to(events: Sender<Event>) -> io::Result<()> {
    let numbers = [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(numbers)?;
    let event =
        |info: libc::siginfo_t| Event::Signal(info.si_signo, info.si_code == libc::SI_KERNEL);
    thread::spawn(move || signals.forever().try_for_each(|info| events.send(event(info))));
    Ok(())
}

/// The `pipe` of a parent that has been killed gives no code, and its tree is then ended too.
pub fn pass_exit_code_to(events: Sender<Event>, mut pipe: PipeReader, root: Target) {
    thread::spawn(move || {
        let mut code = [KILLED];
        let _ = pipe.read_exact(&mut code).inspect_err(|_| gpuckpt_snapshot::end(root));
        events.send(Event::Ended(code[0]))
    });
}

impl Supervisor {
    pub fn new(
        arguments: &'static RunArguments,
        launch: Launch,
        (root, child): (u32, Pid),
        by_daemon: Option<Sender<Event>>,
    ) -> Self {
        let (exit_code, taking, next, running, is_terminating) = Default::default();
        Self {
            arguments,
            launch,
            root,
            child,
            by_daemon,
            exit_code,
            taking,
            next,
            running,
            is_terminating,
        }
    }

    /// Returns the server's exit code. If it `awaits_readiness`, its start is over only after an [`Event::Ready`].
    pub fn run(mut self, events: &Receiver<Event>, awaits_readiness: bool) -> u8 {
        if !awaits_readiness {
            self.announce();
        }
        loop {
            self.reap();
            match (self.exit_code, self.taking, self.next) {
                (Some(code), None, _) => return code,
                (None, None, Some((at, purpose))) if Instant::now() >= at => {
                    self.take(purpose);
                    continue;
                }
                _ => {}
            }
            let due = self.next.filter(|_| self.taking.is_none()).map(|(at, _)| at);
            let pause =
                due.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            match events.recv_timeout(pause) {
                Ok(Event::Signal(SIGTERM, _)) if self.arguments.snapshot_every.is_some() => {
                    if !std::mem::replace(&mut self.is_terminating, true) {
                        say("taking a last snapshot, for SIGTERM");
                        let tries = if self.by_daemon.is_some() { LAST_TRIES } else { 1 };
                        self.next = Some((Instant::now(), Purpose::Last(tries)));
                    }
                }
                Ok(Event::Signal(SIGCHLD, _)) | Err(_) => {}
                Ok(Event::Signal(signal, is_for_all)) => self.forward(signal, is_for_all),
                Ok(Event::Ended(code)) => self.note_the_end(code),
                Ok(Event::Taken(has_succeeded)) => {
                    if let Some((_, purpose)) = self.taking.take() {
                        self.conclude(purpose, has_succeeded);
                    }
                }
                Ok(Event::Ready) if self.is_terminating => {}
                Ok(Event::Ready) => self.next = Some((Instant::now(), Purpose::First(FIRST_TRIES))),
            }
        }
    }

    fn forward(&self, signal: i32, is_for_all: bool) {
        let Some(signal) = Signal::from_named_raw(signal).filter(|_| self.exit_code.is_none())
        else {
            return;
        };
        let group =
            Pid::from_raw(self.root.cast_signed()).and_then(|root| getpgid(Some(root)).ok());
        let _ = match group.filter(|&group| is_for_all && group != getpgrp()) {
            Some(group) => kill_process_group(group, signal),
            None => kill_process(self.child, signal),
        };
    }

    /// As the first process of a container, this one gets every orphan too.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let code =
                status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            if pid == self.child {
                code.into_iter().for_each(|code| self.note_the_end(code as u8));
            } else if let Some((_, purpose)) = self.taking.take_if(|(taker, _)| *taker == Some(pid))
            {
                self.conclude(purpose, code == Some(0));
            }
        }
    }

    fn note_the_end(&mut self, code: u8) {
        // After SIGTERM, that code says that the last snapshot is stored.
        let is_unsaved = self.is_terminating && code == TERMINATED;
        self.exit_code.get_or_insert(if is_unsaved { 1 } else { code });
    }

    /// Returns the process that takes it, or `None` for a thread.
    fn start_taking(&self, purpose: Purpose) -> io::Result<Option<Pid>> {
        if let Some(events) = self.by_daemon.clone() {
            let (arguments, launch, root) =
                (self.arguments, self.launch.clone(), Target(self.root));
            let take = move || {
                let taken =
                    by_daemon::take(arguments, &launch, root, matches!(purpose, Purpose::Last(_)));
                events.send(Event::Taken(taken.map(say).map_err(say).is_ok()))
            };
            return thread::Builder::new().spawn(take).map(|_| None);
        }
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
            .args((!matches!(purpose, Purpose::Last(_))).then_some("--leave-running"))
            // No progress bar then mixes with the server's output.
            .env("TERM", "dumb")
            .stdin(Stdio::null())
            .stdout(io::stderr())
            .process_group(0);
        command.spawn().map(|taker| Some(Pid::from_child(&taker)))
    }

    fn take(&mut self, purpose: Purpose) {
        let members = choose(&[self.root], Choice::Trees);
        if purpose == Purpose::Periodic
            && matches!(members, Err((_, ClientError::Absent(Absence::NoCuda))))
        {
            return self.plan_the_next();
        }
        let members = members.unwrap_or_default();
        self.running = members.iter().filter(|it| !it.awaits_a_resume()).map(|it| it.pid).collect();
        self.next = None;
        match self.start_taking(purpose) {
            Ok(taker) => self.taking = Some((taker, purpose)),
            Err(error) => {
                say(format!("cannot start a snapshot: {error}"));
                self.conclude(purpose, false);
            }
        }
    }

    fn conclude(&mut self, purpose: Purpose, has_succeeded: bool) {
        if !has_succeeded && self.exit_code.is_none() {
            self.revive();
        }
        match purpose {
            Purpose::Last(_) if has_succeeded => self.exit_code = Some(TERMINATED),
            Purpose::Last(tries @ 2..) => {
                self.next = Some((Instant::now(), Purpose::Last(tries - 1)))
            }
            Purpose::Last(_) => {
                say("the job gets the SIGTERM, without a last snapshot");
                self.forward(SIGTERM, true);
            }
            _ if self.is_terminating => {}
            Purpose::First(tries @ 2..) if !has_succeeded => {
                self.next = Some((Instant::now() + RETRY, Purpose::First(tries - 1)))
            }
            Purpose::First(_) => self.announce(),
            Purpose::Periodic => self.plan_the_next(),
        }
    }

    /// A snapshot that was killed, or whose resume has failed, has left the server suspended or stopped.
    fn revive(&mut self) {
        let is_left = |&pid: &u32| {
            Target(pid).is_frozen()
                || Client::new(pid)
                    .status()
                    .is_ok_and(|it| it.phase.is_some() || it.awaits_a_resume())
        };
        let (root, start) = (Target(self.root), Instant::now());
        while self.running.iter().any(is_left) {
            gpuckpt_snapshot::go_on(root);
            match carry_out(&Request::resume(None), &self.running, Some(REVIVAL_LIMIT)) {
                Ok(_) => say("the server has been resumed, after a snapshot that has failed"),
                Err(failure) if start.elapsed() >= REVIVAL_LIMIT => {
                    return say(format!(
                        "the server stays off its GPU until `gpuckpt resume --tree {}`: {failure}",
                        self.root
                    ));
                }
                Err(_) => thread::sleep(RETRY),
            }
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
