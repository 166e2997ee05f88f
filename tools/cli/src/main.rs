//! The `gpuckpt` command.

mod launch;
mod nvml;
mod progress;
mod render;

use clap::{Parser, Subcommand};
use gpuckpt_control::{Absence, Client, ClientError, Failure, NO_DRIVER, Request, units};
use serde_json::{Value, json};
use std::{ffi::OsString, io::Write, process::ExitCode, time::Duration};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed with the process unharmed, 2 wrong usage, \
    3 the process was harmed.";

/// Takes a CUDA process off its GPU, and brings it back.
#[derive(Parser)]
#[command(name = "gpuckpt", version, after_help = EXIT_CODES)]
struct Arguments {
    /// Print one JSON value instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program with libgpuckpt.so preloaded
    Run {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Move a process's GPU memory to the host, and free the GPU
    Suspend {
        #[arg(value_parser = pid)]
        pid: u32,
        /// Free the memory but keep the CUDA context: quicker, and works before driver 570
        #[arg(long)]
        keep_context: bool,
        /// How long to wait for the GPU's work to end, such as 10s [default: GPUCKPT_TIMEOUT]
        #[arg(long, value_parser = timeout)]
        timeout: Option<Duration>,
        /// Go ahead although an RDMA device is open: safe only if no GPU memory is registered with it
        #[arg(long)]
        ignore_rdma: bool,
    },
    /// Bring a suspended process back
    Resume {
        #[arg(value_parser = pid)]
        pid: u32,
    },
    /// Show a process's state and its last cycle
    Status {
        #[arg(value_parser = pid)]
        pid: u32,
    },
    /// Show a process's allocations, and what the host uploaded to them
    Inspect {
        #[arg(value_parser = pid)]
        pid: u32,
    },
    /// Show the processes that can be suspended
    List,
}

fn pid(text: &str) -> Result<u32, &'static str> {
    let pid = units::clean(text).parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
    pid.ok_or("expected a process id; `gpuckpt list` shows them")
}

fn timeout(text: &str) -> Result<Duration, String> {
    units::duration(text).map_err(|expected| format!("expected {expected}"))
}

/// A result, in both forms.
struct Output {
    text: String,
    json: Value,
}

fn main() -> ExitCode {
    let Arguments { json, command } = Arguments::parse();
    // A reader that has gone away, such as `head`, is no failure.
    let print = |text: &dyn std::fmt::Display| drop(writeln!(std::io::stdout(), "{text}"));
    match execute(command) {
        Ok(output) => {
            print(if json { &output.json } else { &output.text });
            ExitCode::SUCCESS
        }
        Err(failure) => {
            eprintln!("gpuckpt: {failure}");
            if json {
                print(&json!({ "error": failure }));
            }
            ExitCode::from(if failure.harmed { 3 } else { 1 })
        }
    }
}

fn execute(command: Command) -> Result<Output, Failure> {
    match command {
        Command::Run { command } => Err(Failure::refusal(launch::exec(&command))),
        Command::Suspend { pid, keep_context, timeout, ignore_rdma } => {
            let timeout_ms = timeout.map(|timeout| timeout.as_millis() as u64);
            change(pid, Request::Suspend { keep_context, timeout_ms, ignore_rdma })
        }
        Command::Resume { pid } => change(pid, Request::Resume),
        Command::Status { pid } => {
            let status = ask(pid, Client::status)?;
            Ok(Output { text: render::status(&status), json: json!(status) })
        }
        Command::Inspect { pid } => {
            let inspection = ask(pid, Client::inspect)?;
            let usage = nvml::usage(&inspection);
            let mut json = json!(inspection);
            json["gpu_bytes"] = json!(usage.map(|usage| usage.total));
            json["context_bytes"] = json!(usage.map(|usage| usage.context));
            Ok(Output { text: render::inspection(&inspection, usage), json })
        }
        Command::List => list(),
    }
}

fn change(pid: u32, request: Request) -> Result<Output, Failure> {
    let (before, after) =
        ask(pid, |client| Ok((client.status()?, progress::command(client, request)?)))?;
    Ok(Output { text: render::change(&before, &after), json: json!(after) })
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

fn ask<T>(pid: u32, request: impl FnOnce(&Client) -> Result<T, ClientError>) -> Result<T, Failure> {
    request(&Client::new(pid)).map_err(|error| {
        let failure = match error {
            ClientError::Failed(failure) => failure,
            ClientError::Absent(Absence::NoCuda) if !launch::has_driver() => {
                Failure::refusal(NO_DRIVER)
            }
            ClientError::Ended => Failure { harmed: true, ..Failure::refusal(error.to_string()) },
            error => Failure::refusal(error.to_string()),
        };
        Failure { message: format!("process {pid}: {failure}"), ..failure }
    })
}
