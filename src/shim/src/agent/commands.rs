//! Answers requests: those on the socket, the signals', and the application's own.

use crate::{
    agent::{
        commander::Commander,
        hand_over,
        member::{Member, Terms},
        report, sharing,
        spare_descriptors::Lease,
    },
    base::contained,
    gate::alarm::Way,
    replica,
    runtime::{self, Runtime},
    signals::events,
};
use gpuckpt_control::{Absence, Answer, Caller, ClientError};
use gpuckpt_coordinator::{Choice, Steps, ask_nvidia_smi, carry_out, choose, with_room};
use gpuckpt_protocol::{Failure, Reply, Request, Status};
use std::{cell::Cell, thread, time::Duration};

pub const PANIC: &str = "gpuckpt panicked, which is a bug";

/// The socket's handler.
pub fn answer(request: Request, caller: &mut Caller) -> Answer {
    let answer = contained(None, || Some(answer_in(runtime::get()?, request, caller)));
    answer.unwrap_or_else(|| Reply::Error(Failure::refusal(PANIC)).into())
}

fn answer_in(runtime: &'static Runtime, request: Request, caller: &mut Caller) -> Answer {
    Answer::from(match request {
        Request::Status => Reply::Status(report::current(runtime)),
        Request::Signal { root, request } => {
            events::note_relayed(root, *request);
            Reply::Status(report::current(runtime))
        }
        Request::StepAside => {
            // A dump by CRIU follows, and its snapshot needs the image files as they are.
            gpuckpt_image::keep_image_files();
            Reply::Status(report::current(runtime))
        }
        Request::Restored(told) => {
            replica::note(told);
            Reply::Status(report::current(runtime))
        }
        Request::Inspect => Reply::Inspection(report::inspection(runtime)),
        Request::Trace => Reply::Trace(gpuckpt_transfer::timeline::take()),
        Request::Join { request, party } => {
            match Member::join(runtime, &Commands, &request, party, &Terms::default()) {
                Ok(member) => follow(member, Reply::Status(report::current(runtime)), caller),
                Err(failure) => Reply::Error(failure),
            }
        }
        Request::Share(loan) => return sharing::lend(runtime, loan, caller.pid),
        Request::Reshare(loan) => return sharing::lend_again(runtime, loan, caller.pid),
        Request::Unshare(loan) => {
            sharing::take_back(runtime, loan, caller.pid);
            Reply::Status(report::current(runtime))
        }
        Request::Detach => {
            runtime.memory.borrower_detached(caller.pid);
            Reply::Status(report::current(runtime))
        }
        lock @ Request::Lock { hand_over: true, .. } => {
            hand_over::lock_for(&Commands, caller, &lock).map_or_else(Reply::Error, Reply::Status)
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
        let result = with_room(request, wait, |request| coordinate(request, &[pid], &terms));
        if let Err(failure) = &result
            && pid == std::process::id()
        {
            complain(failure);
        }
        result.and_then(only)
    };
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("gpuckpt-command".into());
        let started = gpuckpt_host::with_signals_blocked(|| thread.spawn_scoped(scope, work));
        let started = started.map_err(|_| Failure::refusal("the host refused a thread"))?;
        started.join().unwrap_or_else(|_| Err(Failure::refusal(PANIC)))
    })
}

/// Carries out the commands that the agent's own threads give.
pub struct Commands;

impl Commander for Commands {
    fn on_itself(&self, request: &Request) -> Result<Status, Failure> {
        on_itself(request)
    }

    fn unasked(
        &self,
        request: &Request,
        pids: &[u32],
        wanted: &dyn Fn() -> bool,
    ) -> Option<Result<(), Failure>> {
        let was_wanted = Cell::new(true);
        let wanted = || {
            was_wanted.set(wanted());
            was_wanted.get()
        };
        let result = coordinate(request, pids, &Terms { wanted: Some(&wanted), way: None });
        was_wanted.get().then(|| result.map(drop))
    }
}

/// Carries out a signal's command, on this process and on the tree of `root` if there is one.
pub fn for_signal(request: &Request, root: Option<u32>) {
    let (own, _descriptors) = (std::process::id(), Lease::new());
    let mut pids: Vec<_> = match root.map_or(Ok(Vec::new()), |root| choose(&[root], Choice::Trees))
    {
        Ok(statuses) => statuses.iter().map(|status| status.pid).collect(),
        Err((_, ClientError::Absent(Absence::NoCuda))) => Vec::new(),
        Err((pid, error)) => return complain(&Failure::from(error).of(pid)),
    };
    if let Err(place) = pids.binary_search(&own) {
        pids.insert(place, own);
    }
    let _ = coordinate(request, &pids, &Terms::default()).inspect_err(complain);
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
    let _descriptors = Lease::new();
    let local = |request: &Request, party| {
        let runtime = runtime::get().ok_or(Failure::from(ClientError::from(Absence::NoCuda)))?;
        let mut member = Member::join(runtime, &Commands, request, party, terms)?;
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
