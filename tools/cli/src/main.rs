//! The `gpuckpt` command.

mod arguments;
mod changes;
mod demo;
mod demo_program;
mod doctor;
mod images;
mod installation;
mod keeper;
mod launch;
mod metrics;
mod nvml;
mod progress;
mod render;
mod snapshots;
mod trace;
mod values;

use arguments::{Arguments, Command, Image, Targets, milliseconds};
use changes::change;
use clap::{CommandFactory, Parser};
use gpuckpt_control::{
    Absence, Client, ClientError, Failure, NO_DRIVER, Request, Resume, Status, Target, units,
};
use gpuckpt_group::Choice;
use gpuckpt_snapshot::Tender;
use serde_json::{Value, json};
use std::{io::Write, process::ExitCode};

/// A result, in both forms.
struct Output {
    text: String,
    json: Value,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { json: json!(text), text }
    }
}

/// What the command does once it has printed its result.
enum Ending {
    Exit(u8),
    /// It stays with a child, and exits as that does.
    Tend(Tender),
}

fn main() -> ExitCode {
    if let Some(done) = gpuckpt_snapshot::as_action_script() {
        let done = done.inspect_err(|error| eprintln!("cannot finish the snapshot: {error}"));
        return ExitCode::from(u8::from(done.is_err()));
    }
    let Arguments { json, command } = Arguments::parse();
    // A reader that has gone away, such as `head`, is no failure.
    let print = |text: &dyn std::fmt::Display| drop(writeln!(std::io::stdout(), "{text}"));
    let mut ending = Ending::Exit(0);
    match execute(command, &mut ending) {
        Ok(output) => {
            print(if json { &output.json } else { &output.text });
            match ending {
                Ending::Exit(code) => code.into(),
                Ending::Tend(tender) => tender.tend().into(),
            }
        }
        Err(failure) => {
            eprintln!("gpuckpt: {}", units::plain(&failure.to_string()));
            if json {
                print(&json!({ "error": failure }));
            }
            failure.exit_code().into()
        }
    }
}

fn execute(command: Command, ending: &mut Ending) -> Result<Output, Failure> {
    let text = |text: anyhow::Result<String>| {
        text.map(Output::from).map_err(|error| Failure::refusal(error.to_string()))
    };
    match command {
        Command::Run { command, no_io_uring } => {
            Err(Failure::refusal(launch::exec(&command, no_io_uring)))
        }
        Command::Suspend { targets, leaving } => {
            change(&targets, &Request::Suspend(leaving.request()), None, &leaving.tracing)
        }
        Command::Resume { targets, from, room, device_map, timeout, force, tracing } => {
            let device_map = device_map.into_iter().flat_map(|pairs| pairs.0).collect();
            let (timeout_ms, trace) = (milliseconds(timeout), tracing.trace.is_some());
            let request = Request::Resume(Resume { timeout_ms, force, device_map, from, trace });
            change(&targets, &request, room.wait, &tracing)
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
            if attach {
                *ending = Ending::Tend(Tender::new(parent));
            }
            Ok(output)
        }
        Command::Push { folder, url } => snapshots::push(folder, &url),
        Command::Image(Image::Info { path }) => images::describe(&path, false),
        Command::Image(Image::Verify { path }) => images::describe(&path, true),
        Command::Metrics => {
            let keeper = keeper::own_place().and_then(|place| place.status()).ok();
            text(
                metrics::render(&all_processes()?, keeper)
                    .map(|text| text.trim_end().into())
                    .map_err(Into::into),
            )
        }
        Command::Doctor => {
            let (output, has_problem) = doctor::examine();
            *ending = Ending::Exit(has_problem.into());
            Ok(output)
        }
        Command::Demo => text(demo::run()),
        Command::DemoProgram { mebibytes } => text(demo_program::run(mebibytes)),
        Command::LibPath => launch::library_path().map(Output::from).map_err(Failure::refusal),
        Command::Completions { shell } => Ok(completions(shell).into()),
        Command::Parent => std::process::exit(gpuckpt_snapshot::be_parent().into()),
    }
}

fn completions(shell: clap_complete::Shell) -> String {
    // The generator would offer the hidden commands too.
    let all = Arguments::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let command = clap::Command::new("gpuckpt").version(env!("CARGO_PKG_VERSION"));
    let mut command = command.args(all.get_arguments()).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "gpuckpt", &mut script);
    String::from_utf8_lossy(&script).into()
}

fn choose(targets: &Targets) -> Result<Vec<Status>, Failure> {
    let choice = if targets.tree { Choice::Trees } else { Choice::Listed };
    gpuckpt_group::choose(&targets.pids, choice).map_err(|(pid, error)| failure(pid, error))
}

/// The form follows the command line, and not how many processes turn out to use CUDA.
fn one_or_all(targets: &Targets, statuses: &[Status]) -> Value {
    if targets.tree || targets.pids.len() > 1 { json!(statuses) } else { json!(statuses.first()) }
}

/// Those that can be suspended.
fn all_processes() -> Result<Vec<Status>, Failure> {
    let targets = gpuckpt_control::preloaded_processes()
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

fn list() -> Result<Output, Failure> {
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

fn failure(pid: u32, error: ClientError) -> Failure {
    match error {
        ClientError::Absent(Absence::NoCuda) if !launch::has_driver() => {
            Failure::refusal(NO_DRIVER)
        }
        error => error.into(),
    }
    .of(pid)
}
