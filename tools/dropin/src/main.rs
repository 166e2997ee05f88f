//! `cuda-checkpoint`, with the flags, output and exit codes of NVIDIA's tool.
//!
//! A preloaded process is asked through its socket. Any other goes to the driver, and so does one whose
//! threads CRIU holds: its memory has left during `lock`, and comes back by itself after `unlock`.

mod arguments;
mod launch_job;
mod process;

use arguments::{Action, Arguments, Operation};
use gpuckpt_cuda::ProcessState;
use process::{Error, Process};
use std::{io::Write, process::ExitCode};

fn main() -> ExitCode {
    let done =
        launch_job::pass_on_if_asked().and_then(|()| Arguments::read()).and_then(|arguments| {
            match arguments {
                Some(arguments) => execute(&arguments),
                None => Ok(Some(arguments::HELP.into())),
            }
        });
    match done {
        Ok(output) => {
            output.inspect(|text| _ = writeln!(std::io::stdout(), "{text}"));
            ExitCode::SUCCESS
        }
        Err(line) => {
            eprintln!("{}", gpuckpt_protocol::units::plain(&line));
            ExitCode::FAILURE
        }
    }
}

fn execute(arguments: &Arguments) -> Result<Option<String>, String> {
    let (pid, process) = (arguments.pid, Process::new(arguments.pid)?);
    let state = || {
        process
            .state()
            .map_err(|error| format!("Error getting process state for process ID {pid}: {error}"))
    };
    let act = |action| process.act(action, arguments);
    match arguments.operation {
        Operation::GetState => state().map(|state| Some(name(state))),
        Operation::GetRestoreTid => match process.restore_thread() {
            Some(thread) => Ok(Some(thread.to_string())),
            None => Err(format!("Could not find restore thread for process ID {pid}")),
        },
        Operation::Act(action) => act(action)
            .map(|()| None)
            .map_err(|error| format!("Could not {action} on process ID {pid}: {error}")),
        Operation::Toggle => {
            let toggled: Result<(), Error> = match state()? {
                ProcessState::RUNNING => act(Action::Lock).and_then(|()| {
                    act(Action::Checkpoint).inspect_err(|_| _ = act(Action::Unlock))
                }),
                ProcessState::LOCKED => act(Action::Unlock),
                _ => act(Action::Restore).and_then(|()| act(Action::Unlock)),
            };
            toggled
                .map(|()| None)
                .map_err(|error| format!("Error toggling CUDA in process ID {pid}: {error}"))
        }
    }
}

fn name(state: ProcessState) -> String {
    match state {
        ProcessState::RUNNING => "running",
        ProcessState::LOCKED => "locked",
        ProcessState::CHECKPOINTED => "checkpointed",
        ProcessState::FAILED => "failed",
        ProcessState::CHECKPOINTING => "checkpointing",
        ProcessState::RESTORING => "restoring",
        ProcessState(number) => return format!("unknown state {number}"),
    }
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_failed_state_is_called_failed() {
        let names = [3, 4, 5, 6].map(|state| name(ProcessState(state)));
        assert_eq!(names, ["failed", "checkpointing", "restoring", "unknown state 6"]);
    }
}
