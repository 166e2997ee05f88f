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

/// A process that uses CUDA under the library, with its status or the reason why it gives none.
pub type Found = (Target, Result<Status, String>);

/// Those that the caller may control.
pub fn all_processes() -> Result<Vec<Found>, Failure> {
    let targets = gpuckpt_host::preloaded_processes()
        .map_err(|error| Failure::refusal(format!("cannot read /proc: {error}")))?;
    let ask = |target: Target| {
        // A question to a stopped process would only end with its timeout.
        let status = match target.is_served() {
            false => return None,
            true if target.is_stopped() => Err(ClientError::Silent),
            true => Client::new(target.0).status(),
        };
        match status {
            Err(
                ClientError::Absent(Absence::NoCuda | Absence::NoProcess | Absence::Disabled)
                | ClientError::Ended,
            ) => None,
            status => Some((target, status.map_err(|error| error.to_string()))),
        }
    };
    Ok(targets.into_iter().filter_map(ask).collect())
}

pub fn list() -> Result<Output, Failure> {
    let found = all_processes()?;
    let entry = |(target, status): &Found| {
        let mut entry =
            json!(status.clone().unwrap_or(Status { pid: target.0, ..Status::default() }));
        if let Err(why) = status {
            eprintln!("gpuckpt: process {}: {why}", target.0);
            (entry["state"], entry["last_error"]) = (json!("unreachable"), json!(why));
        }
        entry["command"] = json!(target.command_line());
        entry
    };
    Ok(Output { text: render::list(&found), json: found.iter().map(entry).collect() })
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
