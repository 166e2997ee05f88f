//! Answers requests: those on the socket, the signals', and the application's own.

use crate::{
    alarm::Way,
    contained,
    member::{Member, Terms},
    report,
    runtime::{self, Runtime},
    say, settings, sharing, signals,
};
use gpuckpt_control::{Absence, Answer, Caller, ClientError, Failure, Reply, Request, Status};
use gpuckpt_group::{Choice, Steps, ask_nvidia_smi, carry_out, choose, with_room};
use std::{cell::Cell, thread, time::Duration};

pub const PANIC: &str = "gpuckpt panicked, which is a bug";

/// The socket's handler.
pub fn answer(request: Request, caller: &mut Caller) -> Answer {
    let answer = contained(None, || Some(answer_in(runtime::get()?, request, caller)));
    answer.unwrap_or_else(|| Reply::Error(Failure::refusal(PANIC)).into())
}

fn answer_in(runtime: &'static Runtime, request: Request, caller: &mut Caller) -> Answer {
    Answer::from(match request {
        Request::Status => Reply::Status(runtime.status()),
        Request::Inspect => Reply::Inspection(report::inspection(runtime)),
        Request::Trace => Reply::Trace(report::timeline()),
        Request::Join { request, party } => {
            match Member::join(runtime, &request, party, &Terms::default()) {
                Ok(member) => follow(member, Reply::Status(runtime.status()), caller),
                Err(failure) => Reply::Error(failure),
            }
        }
        Request::Share(loan) => return sharing::lend(runtime, loan, caller.pid),
        Request::Reshare(loan) => return sharing::lend_again(runtime, loan, caller.pid),
        Request::Unshare(loan) => {
            sharing::take_back(runtime, loan, caller.pid);
            Reply::Status(runtime.status())
        }
        Request::Detach => {
            runtime.memory.borrower_detached(caller.pid);
            Reply::Status(runtime.status())
        }
        command => on_itself(&command).map_or_else(Reply::Error, Reply::Status),
    })
}

/// Takes the caller's steps, and returns the last reply.
fn follow(mut member: Member, mut reply: Reply, caller: &mut Caller) -> Reply {
    while !member.has_left() {
        reply = match caller.next_step(reply) {
            Some(step) => member.take(step),
            None => member.leave(Some("the controller went away during the command".into())),
        };
    }
    reply
}

/// Carries out a command on process `pid` for one of the application's threads, whose state it leaves
/// alone. For as long as `wait`, it tries again while there is no room.
pub fn for_application(
    request: &Request,
    pid: u32,
    way: Option<Way>,
    wait: Duration,
) -> Result<Status, Failure> {
    let work = || {
        let terms = Terms { way, wanted: None };
        let result = with_room(wait, || coordinate(request, &[pid], &terms));
        result
            .inspect_err(|failure| _ = (pid == std::process::id()).then(|| complain(failure)))
            .and_then(only)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("gpuckpt-command".into());
        let started = signals::while_blocked(|| thread.spawn_scoped(scope, work));
        let started = started.map_err(|_| Failure::refusal("the host refused a thread"))?;
        started.join().unwrap_or_else(|_| Err(Failure::refusal(PANIC)))
    })
}

/// Carries out a command of the process's own accord. `None` if it is no longer `wanted` once no
/// other command holds the process.
pub fn unasked(
    request: &Request,
    pids: &[u32],
    wanted: impl Fn() -> bool,
) -> Option<Result<(), Failure>> {
    let was_wanted = Cell::new(true);
    let wanted = || {
        was_wanted.set(wanted());
        was_wanted.get()
    };
    let result = coordinate(request, pids, &Terms { wanted: Some(&wanted), way: None });
    was_wanted.get().then(|| result.map(drop))
}

/// Carries out a signal's command. The launcher's is for all of its descendants too.
pub fn for_signal(request: &Request) {
    let (own, has_cuda) = (std::process::id(), runtime::get().is_some());
    let chosen =
        if settings::get().is_launcher() { choose(&[own], Choice::Trees) } else { Ok(Vec::new()) };
    let mut pids: Vec<_> = match chosen {
        Ok(statuses) => statuses.iter().map(|status| status.pid).collect(),
        Err((_, ClientError::Absent(Absence::NoCuda))) => Vec::new(),
        Err((pid, error)) => return complain(&Failure::from(error).of(pid)),
    };
    if let (true, Err(place)) = (has_cuda, pids.binary_search(&own)) {
        pids.insert(place, own);
    }
    if !pids.is_empty() {
        let _ = coordinate(request, &pids, &Terms::default()).inspect_err(complain);
    } else if settings::get().log >= tracing::Level::WARN {
        say(signals::TOO_EARLY);
    }
}

/// Carries out a command on this process. The thread must be one of ours.
pub fn on_itself(request: &Request) -> Result<Status, Failure> {
    coordinate(request, &[std::process::id()], &Terms::default())
        .inspect_err(complain)
        .and_then(only)
}

fn only(mut statuses: Vec<Status>) -> Result<Status, Failure> {
    statuses.pop().ok_or(Failure::refusal(PANIC))
}

fn coordinate(request: &Request, pids: &[u32], terms: &Terms) -> Result<Vec<Status>, Failure> {
    let local = |request: &Request, party| {
        let runtime = runtime::get().ok_or(Failure::from(ClientError::from(Absence::NoCuda)))?;
        let mut member = Member::join(runtime, request, party, terms)?;
        Ok(Box::new(move |step| member.take(step)) as Steps)
    };
    carry_out(request, pids, Some(&local), ask_nvidia_smi)
}

/// A signal has no reply, so its failure goes to the log and to `status`.
fn complain(failure: &Failure) {
    let own = failure.pid == Some(std::process::id());
    let text = if own { failure.message.clone() } else { failure.to_string() };
    tracing::warn!("{text}");
    if let Some(runtime) = runtime::get() {
        runtime.lifecycle.set_last_error(Some(text));
    }
}
