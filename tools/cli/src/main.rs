//! The `gpuckpt` command.

mod arguments;
mod changes;
mod containers;
mod daemon;
mod demo;
mod doctor;
mod images;
mod installation;
mod keeper;
mod launch;
mod metrics;
mod nvml;
mod processes;
mod progress;
mod render;
mod serve;
mod service;
mod snapshots;
mod top;
mod trace;
mod values;

use arguments::{Arguments, Command, Image, milliseconds};
use changes::change;
use gpuckpt_control::Client;
use gpuckpt_protocol::{Failure, Request, Resume, units};
use gpuckpt_snapshot::SignalForwarder;
use processes::{choose, failure, list, one_or_all};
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
    Forward(SignalForwarder),
}

fn main() -> ExitCode {
    if let Some(done) = gpuckpt_snapshot::as_action_script() {
        let done = done.inspect_err(|error| eprintln!("cannot finish the snapshot: {error}"));
        return ExitCode::from(u8::from(done.is_err()));
    }
    let Arguments { json, command } = Arguments::read();
    if let Ok(folder) = service::runtime_folder() {
        gpuckpt_control::reach_through_the_daemon_in(folder);
    }
    // A reader that has gone away, such as `head`, is no failure.
    let print = |text: &dyn std::fmt::Display| drop(writeln!(std::io::stdout(), "{text}"));
    let mut ending = Ending::Exit(0);
    match execute(command, json, &mut ending) {
        Ok(output) => {
            print(if json { &output.json } else { &output.text });
            match ending {
                Ending::Exit(code) => code.into(),
                Ending::Forward(forwarder) => forwarder.forward_until_exit().into(),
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

fn execute(command: Command, is_json: bool, ending: &mut Ending) -> Result<Output, Failure> {
    let refusal = |error: anyhow::Error| Failure::refusal(error.to_string());
    match command {
        Command::Run(arguments) if arguments.named.repo.is_some() => {
            std::process::exit(snapshots::run::run(Box::leak(arguments.into()))?.into())
        }
        Command::Run(arguments) => Err(Failure::refusal(launch::exec(&arguments))),
        Command::Suspend { targets, leaving } => {
            change(&targets, &Request::Suspend(leaving.request()), None, &leaving.tracing)
        }
        Command::Resume { targets, from, room, device_map, timeout, force, tracing } => {
            let device_map = device_map.into_iter().flat_map(|pairs| pairs.0).collect();
            let (timeout_ms, trace) = (milliseconds(timeout), tracing.trace.is_some());
            let request = Request::Resume(Resume {
                timeout_ms,
                force,
                device_map,
                from,
                trace,
                is_retry: false,
            });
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
        Command::Snapshot(arguments) => snapshots::take::run(&arguments),
        Command::Repo(arguments) => snapshots::repo::run(arguments),
        Command::Restore(arguments) => {
            let attach = arguments.attach;
            let (output, parent) = snapshots::restore::run(arguments)?;
            if attach {
                *ending = Ending::Forward(SignalForwarder::new(parent));
            }
            Ok(output)
        }
        Command::Push { folder, url } => snapshots::push::run(folder, &url),
        Command::Image(Image::Info { path }) => images::describe(&path, false),
        Command::Image(Image::Verify { path }) => images::describe(&path, true),
        Command::Metrics => Ok(metrics::collect()?.trim_end().to_owned().into()),
        Command::Serve { file } => {
            serve::run(&file).map(|()| "stopped".to_owned().into()).map_err(Failure::refusal)
        }
        Command::Daemon(arguments) => match daemon::run(arguments).map_err(Failure::refusal)? {},
        Command::Cdi(arguments) => {
            containers::cdi::run(arguments).map_err(|error| Failure::refusal(format!("{error:#}")))
        }
        Command::CdiHook => {
            containers::hook::run();
            std::process::exit(0)
        }
        Command::DevicePlugin(arguments) => {
            match containers::run_plugin(arguments).map_err(Failure::refusal)? {}
        }
        Command::Top { once } => top::run(once || is_json).map_err(Failure::refusal),
        Command::Guardian { words } => {
            let code = gpuckpt_host::be_guardian(&words).map_err(|error| refusal(error.into()))?;
            std::process::exit(code.into())
        }
        Command::Doctor => {
            let (output, has_problem) = doctor::examine();
            *ending = Ending::Exit(has_problem.into());
            Ok(output)
        }
        Command::Demo { share } => demo::run(share, is_json).map_err(refusal),
        Command::DemoServer => demo::programs::serve().map(Output::from).map_err(refusal),
        Command::DemoProgram { mebibytes } => {
            demo::programs::hold(mebibytes).map(Output::from).map_err(refusal)
        }
        Command::LibPath => launch::library_path().map(Output::from).map_err(Failure::refusal),
        Command::Completions { shell } => Ok(arguments::completions(shell).into()),
        Command::Reaper { root } => {
            snapshots::run::reaper::be_reaper(gpuckpt_host::Target(root));
            std::process::exit(0)
        }
        Command::Broker(keeping) => {
            snapshots::broker::run(&keeping);
            std::process::exit(0)
        }
        Command::Parent => std::process::exit(gpuckpt_snapshot::be_parent().into()),
    }
}
