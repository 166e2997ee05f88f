//! Finds the processes that a command is for, and `gpuckpt list`.

use crate::{Output, arguments::Targets, launch, render};
use gpuckpt_control::{Absence, Client, ClientError, NO_DRIVER};
use gpuckpt_coordinator::Choice;
use gpuckpt_host::Target;
use gpuckpt_protocol::{Failure, Status};
use serde_json::{Value, json};

pub fn choose(targets: &Targets) -> Result<Vec<Status>, Failure> {
    let choice = if targets.tree { Choice::Trees } else { Choice::Listed };
    gpuckpt_coordinator::choose(&targets.pids, choice).map_err(|(pid, error)| failure(pid, error))
}

/// The form follows the command line, and not how many processes turn out to use CUDA.
pub fn one_or_all(targets: &Targets, statuses: &[Status]) -> Value {
    if targets.tree || targets.pids.len() > 1 { json!(statuses) } else { json!(statuses.first()) }
}

/// Those that can be suspended.
pub fn all_processes() -> Result<Vec<Status>, Failure> {
    let targets = gpuckpt_host::preloaded_processes()
        .map_err(|error| Failure::refusal(format!("cannot read /proc: {error}")))?;
    let mut statuses = Vec::new();
    for target in targets {
        match Client::new(target.0).status() {
            Ok(status) => statuses.push(status),
            Err(ClientError::Absent(Absence::NoCuda | Absence::NoProcess | Absence::Disabled)) => {}
            Err(error) => eprintln!("gpuckpt: process {}: {error}", target.0),
        }
    }
    Ok(statuses)
}

pub fn list() -> Result<Output, Failure> {
    let with_command = |status: Status| {
        let command = Target(status.pid).command_line();
        (status, command)
    };
    let rows = Vec::from_iter(all_processes()?.into_iter().map(with_command));
    let entry = |(status, command): &(_, String)| {
        let mut entry = json!(status);
        entry["command"] = json!(command);
        entry
    };
    Ok(Output { text: render::list(&rows), json: rows.iter().map(entry).collect() })
}

pub fn failure(pid: u32, error: ClientError) -> Failure {
    let lacks_cuda = matches!(error, ClientError::Absent(Absence::NoCuda | Absence::NotPreloaded));
    let below = lacks_cuda
        .then(|| gpuckpt_coordinator::choose(&[pid], Choice::Trees).ok()?.pop())
        .flatten();
    match (error, below) {
        (_, Some(Status { pid: below, .. })) => Failure::refusal(format!(
            "it does not use CUDA itself, but its descendant {below} does; name that, or add --tree"
        )),
        (ClientError::Absent(Absence::NoCuda), _) if !launch::has_driver() => {
            Failure::refusal(NO_DRIVER)
        }
        (error, _) => error.into(),
    }
    .of(pid)
}
