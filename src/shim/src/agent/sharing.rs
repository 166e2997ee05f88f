//! Carries loans of memory between preloaded processes, over their control sockets.

use crate::{agent::descriptors, gate, runtime::Runtime};
use gpuckpt_control::{Absence, Answer, Client, ClientError};
use gpuckpt_cuda::Code;
use gpuckpt_engine::{Cause, Export, Neighbours, NewDescriptor, Shareable};
use gpuckpt_host::Target;
use gpuckpt_protocol::{Failure, Loan, Reply, Request, Shared, State};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::OwnedFd,
};

const AWAY: &str = "that process is suspended; resume it first, or both together";

/// The stack's start of each process that this one has shared memory with, as of the latest loan.
static PROGRAMS: Mutex<BTreeMap<u32, u64>> = Mutex::new(BTreeMap::new());

/// Whether the process is no longer the program that it was, after which it has none of its memory.
fn has_called_exec(pid: u32) -> bool {
    let before = PROGRAMS.lock().get(&pid).copied();
    before.is_some_and(|before| Target(pid).stack_start().is_some_and(|now| now != before))
}

fn note_program(pid: u32) {
    let start = Target(pid).stack_start();
    let mut programs = PROGRAMS.lock();
    programs.retain(|&other, _| other != pid && Target(other).path("").exists());
    programs.extend(start.map(|start| (pid, start)));
}

/// The borrower's side.
pub struct Sockets;

impl Neighbours for Sockets {
    fn is_alive(&self, pid: u32) -> bool {
        Target(pid).is_alive() && !has_called_exec(pid)
    }

    fn check_is_whole(&self, pid: u32) -> Result<(), String> {
        let state = Client::new(pid).status().map_err(explain)?.state;
        matches!(state, State::Running | State::Locked).then_some(()).ok_or(AWAY.into())
    }

    fn borrow(&self, what: Shareable) -> Result<Export, Code> {
        match Client::new(what.pid).borrow(&Request::Share(loan(what))) {
            Ok((Shared { size, mapped_bytes }, descriptor)) => {
                note_program(what.pid);
                Ok(Export { descriptor, size, mapped: mapped_bytes })
            }
            Err(ClientError::Failed(_)) => Err(Code::INVALID_HANDLE),
            // A descriptor from a process that is out of reach can still be imported as it is.
            Err(ClientError::Absent(_)) if what.is_export() => Err(Code::INVALID_HANDLE),
            Err(error) => {
                tracing::warn!(
                    "cannot borrow the memory of process {}: {error}. \
                     Or start that process with GPUCKPT_REMAP=0",
                    what.pid
                );
                let is_absent = matches!(error, ClientError::Absent(_) | ClientError::Ended);
                Err(if is_absent { Code::INVALID_HANDLE } else { Code::OPERATING_SYSTEM })
            }
        }
    }

    fn give_back(&self, what: Shareable) {
        // An owner that has ended needs no telling.
        let _ = Client::new(what.pid).tell(&Request::Unshare(loan(what)));
    }

    fn report_detached(&self, owner: u32) -> Result<(), String> {
        Client::new(owner).tell(&Request::Detach).map(drop).map_err(explain)
    }

    fn borrow_again(&self, what: Shareable) -> Result<OwnedFd, String> {
        Ok(Client::new(what.pid).borrow(&Request::Reshare(loan(what))).map_err(explain)?.1)
    }

    fn replace_descriptors(
        &self,
        handles: &BTreeSet<(u32, u64)>,
        new: NewDescriptor,
    ) -> Result<(), Cause> {
        if handles.is_empty() { Ok(()) } else { descriptors::replace(handles, new) }
    }
}

fn explain(error: ClientError) -> String {
    match error {
        ClientError::Absent(Absence::NoProcess) | ClientError::Ended => {
            "that process has ended, and the memory with it".into()
        }
        error => error.to_string(),
    }
}

fn loan(what: Shareable) -> Loan {
    Loan { address: what.address, id: what.id }
}

fn own(loan: Loan) -> Shareable {
    Shareable { pid: std::process::id(), address: loan.address, id: loan.id }
}

/// The owner's side of a new loan. It waits while the gate is closed.
pub fn lend(runtime: &Runtime, loan: Loan, borrower: u32) -> Answer {
    let lent = gate::inside(|| {
        if has_called_exec(borrower) {
            runtime.memory.release_orphans();
        }
        note_program(borrower);
        runtime.memory.lend(own(loan), borrower)
    });
    answer(lent.unwrap_or(Err(Code::DEINITIALIZED)))
}

/// This does not pass the gate, since both processes are behind theirs.
pub fn lend_again(runtime: &Runtime, loan: Loan, borrower: u32) -> Answer {
    answer(runtime.memory.lend_again(own(loan), borrower))
}

pub fn take_back(runtime: &Runtime, loan: Loan, borrower: u32) {
    runtime.memory.take_back(own(loan), borrower);
    gate::inside_if_open(|| runtime.memory.release_orphans());
}

fn answer(export: Result<Export, Code>) -> Answer {
    let refusal = |why: String| Reply::Error(Failure::refusal(why)).into();
    match export {
        Ok(Export { descriptor, size, mapped }) => Answer {
            reply: Reply::Shared(Shared { size, mapped_bytes: mapped }),
            descriptor: Some(descriptor),
        },
        Err(Code::NOT_READY) => refusal(AWAY.into()),
        Err(code) => refusal(format!("the memory cannot be shared: {code}")),
    }
}
