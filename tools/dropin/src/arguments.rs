//! The stock tool's command line.

use clap::{ArgGroup, Parser, ValueEnum};
use gpuckpt_cuda::Uuid;
use gpuckpt_protocol::units;
use std::fmt;

/// CRIU's plugin looks for `--action` in the first 2 KiB of this.
pub const HELP: &str = concat!(
    "gpuckpt ",
    env!("CARGO_PKG_VERSION"),
    "'s cuda-checkpoint: fast on processes under libgpuckpt.so, and the driver's on others.

Operations:
--get-state --pid <pid>
\tPrints running, locked, checkpointed or failed
--action lock | checkpoint | restore | unlock --pid <pid> [--timeout <ms>] [--device-map <uuids>]
\tTakes the process one step off its GPUs, or one step back
--toggle --pid <pid>
\tTakes it from running to checkpointed, or back
--get-restore-tid --pid <pid>
\tPrints the id of the driver's thread that does the work
--launch-job|-j <program> [<arguments>]
\tIs passed on to NVIDIA's tool, which must be on the PATH too

Options:
--pid|-p <pid>
\tThe process, or one of its threads
--timeout|-t <ms>
\tHow long a lock may wait. Without it, or with 0, there is no limit
--device-map|-d <oldUuid=newUuid,...>
\tThe GPUs that a restore comes back on
--help|-h
\tPrints this"
);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Action {
    Lock,
    Checkpoint,
    Restore,
    Unlock,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

#[derive(Clone, Copy)]
pub enum Operation {
    GetState,
    GetRestoreTid,
    Toggle,
    Act(Action),
}

pub struct Arguments {
    pub operation: Operation,
    pub pid: u32,
    pub timeout_ms: Option<u32>,
    /// By UUID.
    pub device_map: Vec<[String; 2]>,
}

#[derive(Parser)]
#[command(disable_help_flag = true, group = ArgGroup::new("operation").required(true))]
struct Flags {
    #[arg(long, group = "operation")]
    get_state: bool,
    #[arg(long, group = "operation")]
    get_restore_tid: bool,
    #[arg(long, group = "operation")]
    toggle: bool,
    #[arg(long, group = "operation", ignore_case = true)]
    action: Option<Action>,
    #[arg(long, short, value_parser = number)]
    pid: u32,
    #[arg(long, short, value_parser = number)]
    timeout: Option<u32>,
    #[arg(long, short)]
    device_map: Option<String>,
}

fn number(text: &str) -> Result<u32, &'static str> {
    units::clean(text).parse().or(Err("expected a number"))
}

impl Arguments {
    /// `None` if they ask for help.
    pub fn read() -> Result<Option<Self>, String> {
        if std::env::args_os().skip(1).any(|word| word == "-h" || word == "--help") {
            return Ok(None);
        }
        let flags = Flags::try_parse().map_err(|error| {
            let text = error.to_string();
            let first = text.split("\n\n").next().unwrap_or_default().split_whitespace();
            format!("{}; see --help", Vec::from_iter(first).join(" "))
        })?;
        let operation = match flags.action {
            Some(action) => Operation::Act(action),
            None if flags.toggle => Operation::Toggle,
            None if flags.get_state => Operation::GetState,
            None => Operation::GetRestoreTid,
        };
        let device_map = flags.device_map.map_or(Ok(Vec::new()), |text| units::pairs(&text));
        let device_map = (device_map.ok().filter(|pairs| Uuid::pairs(pairs).is_some()))
            .ok_or("--device-map takes oldUuid=newUuid, with commas between the pairs")?;
        let restores = flags.toggle || flags.action == Some(Action::Restore);
        if !device_map.is_empty() && !restores {
            return Err("--device-map is only for a restore".into());
        }
        let timeout_ms = flags.timeout.filter(|&ms| ms > 0);
        Ok(Some(Self { operation, pid: flags.pid, timeout_ms, device_map }))
    }
}
