//! The `gpuckpt` command.

mod arguments;
mod changes;
mod images;
mod keeper;
mod launch;
mod nvml;
mod progress;
mod render;
mod snapshots;

use arguments::{Arguments, Command, Image, Targets};
use changes::change;
use clap::Parser;
use gpuckpt_control::{Absence, Client, ClientError, Failure, NO_DRIVER, Request, Status, units};
use gpuckpt_group::Choice;
use gpuckpt_snapshot::Tender;
use serde_json::{Value, json};
use std::{io::Write, process::ExitCode, time::Duration};

/// A result, in both forms.
struct Output {
    text: String,
    json: Value,
}

fn main() -> ExitCode {
    if let Some(done) = gpuckpt_snapshot::as_action_script() {
        let done = done.inspect_err(|error| eprintln!("cannot finish the snapshot: {error}"));
        return ExitCode::from(u8::from(done.is_err()));
    }
    let Arguments { json, command } = Arguments::parse();
    // A reader that has gone away, such as `head`, is no failure.
    let print = |text: &dyn std::fmt::Display| drop(writeln!(std::io::stdout(), "{text}"));
    let mut attached = None;
    match execute(command, &mut attached) {
        Ok(output) => {
            print(if json { &output.json } else { &output.text });
            attached.map_or(0, Tender::tend).into()
        }
        Err(failure) => {
            eprintln!("gpuckpt: {}", units::plain(&failure.to_string()));
            if json {
                print(&json!({ "error": failure }));
            }
            ExitCode::from(if failure.harmed { 3 } else { 1 })
        }
    }
}

/// `attached` gets a child that the command is to stay with.
fn execute(command: Command, attached: &mut Option<Tender>) -> Result<Output, Failure> {
    match command {
        Command::Run { command, no_io_uring } => {
            Err(Failure::refusal(launch::exec(&command, no_io_uring)))
        }
        Command::Suspend { targets, to, keep_context, timeout, ignore_rdma, force } => {
            let timeout_ms = milliseconds(timeout);
            change(
                &targets,
                &Request::Suspend { keep_context, timeout_ms, ignore_rdma, force, to },
                None,
            )
        }
        Command::Resume { targets, from, room, device_map, timeout, force } => {
            let device_map = device_map.into_iter().flat_map(|pairs| pairs.0).collect();
            let timeout_ms = milliseconds(timeout);
            change(&targets, &Request::Resume { timeout_ms, force, device_map, from }, room.wait)
        }
        Command::Swap(arguments) => changes::swap(arguments),
        Command::Keeper(arguments) => keeper::execute(arguments),
        Command::Status { targets } => {
            let statuses = choose(&targets)?;
            let text = statuses.iter().map(render::status).collect::<Vec<_>>().join("\n\n");
            Ok(Output { text, json: one_or_all(&targets, &statuses) })
        }
        Command::Inspect { pid } => {
            let inspection = Client::new(pid).inspect().map_err(|error| failure(pid, error))?;
            let usage = nvml::usage(&inspection);
            let mut json = json!(inspection);
            json["gpu_bytes"] = json!(usage.map(|usage| usage.total));
            json["context_bytes"] = json!(usage.map(|usage| usage.context));
            Ok(Output { text: render::inspection(&inspection, usage), json })
        }
        Command::List => list(),
        Command::Snapshot { pid, to, leave_running } => snapshots::take(pid, to, leave_running),
        Command::Restore(arguments) => {
            let attach = arguments.attach;
            let (output, parent) = snapshots::restore(arguments)?;
            *attached = attach.then(|| Tender::new(parent));
            Ok(output)
        }
        Command::Push { folder, url } => snapshots::push(folder, &url),
        Command::Image(Image::Info { path }) => images::describe(&path, false),
        Command::Image(Image::Verify { path }) => images::describe(&path, true),
        Command::Parent => std::process::exit(gpuckpt_snapshot::be_parent().into()),
    }
}

fn milliseconds(time: Option<Duration>) -> Option<u64> {
    time.map(|time| time.as_millis() as u64)
}

fn choose(targets: &Targets) -> Result<Vec<Status>, Failure> {
    let choice = if targets.tree { Choice::Trees } else { Choice::Listed };
    gpuckpt_group::choose(&targets.pids, choice).map_err(|(pid, error)| failure(pid, error))
}

/// The form follows the command line, and not how many processes turn out to use CUDA.
fn one_or_all(targets: &Targets, statuses: &[Status]) -> Value {
    if targets.tree || targets.pids.len() > 1 { json!(statuses) } else { json!(statuses.first()) }
}

fn list() -> Result<Output, Failure> {
    let targets = gpuckpt_control::preloaded_processes()
        .map_err(|error| Failure::refusal(format!("cannot read /proc: {error}")))?;
    let mut rows = Vec::new();
    for target in targets {
        match Client::new(target.0).status() {
            Ok(status) => rows.push((status, target.command_line())),
            Err(ClientError::Absent(Absence::NoCuda | Absence::NoProcess | Absence::Disabled)) => {}
            Err(error) => eprintln!("gpuckpt: process {}: {error}", target.0),
        }
    }
    let entry = |(status, command): &(_, String)| {
        let mut entry = json!(status);
        entry["command"] = json!(command);
        entry
    };
    Ok(Output { text: render::list(&rows), json: rows.iter().map(entry).collect() })
}

fn failure(pid: u32, error: ClientError) -> Failure {
    match error {
        ClientError::Absent(Absence::NoCuda) if !launch::has_driver() => {
            Failure::refusal(NO_DRIVER)
        }
        error => error.into(),
    }
    .of(pid)
}
