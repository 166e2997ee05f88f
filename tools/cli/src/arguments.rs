//! The command line.

use clap::{Args, Parser, Subcommand};
use gpuckpt_control::units;
use std::{ffi::OsString, time::Duration};

const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed with the process unharmed, 2 wrong usage, \
    3 the process was harmed.";

/// Takes a CUDA process off its GPU, and brings it back.
#[derive(Parser)]
#[command(name = "gpuckpt", version, after_help = EXIT_CODES)]
pub struct Arguments {
    /// Print one JSON value instead of text
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a program with libgpuckpt.so preloaded
    Run {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Move a process's GPU memory to the host, and free the GPU
    Suspend {
        #[command(flatten)]
        targets: Targets,
        /// Free the memory but keep the CUDA context: quicker, and works before driver 570
        #[arg(long)]
        keep_context: bool,
        /// How long to wait for the GPU's work to end, such as 10s [default: GPUCKPT_TIMEOUT]
        #[arg(long, value_parser = timeout)]
        timeout: Option<Duration>,
        /// Go ahead although an RDMA device is open: safe only if no GPU memory is registered with it
        #[arg(long)]
        ignore_rdma: bool,
        /// Skip the check for room on the host: without room, the kernel kills a process
        #[arg(long)]
        force: bool,
    },
    /// Bring a suspended process back
    Resume {
        #[command(flatten)]
        targets: Targets,
        /// If the GPU is full, wait for room: for 10 minutes, or as in --wait=30s
        #[arg(long, value_name = "TIME", value_parser = timeout)]
        #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "10m")]
        wait: Option<Duration>,
        /// Come back on another GPU of the same type, each by its index or UUID in nvidia-smi
        #[arg(long, value_name = "OLD=NEW", value_parser = device_map)]
        device_map: Vec<DeviceMap>,
        /// How long to wait for another command to end [default: GPUCKPT_TIMEOUT]
        #[arg(long, value_parser = timeout)]
        timeout: Option<Duration>,
        /// Skip the check for room on the GPU: without room, the process is lost
        #[arg(long)]
        force: bool,
    },
    /// Show a process's state and its last cycle
    Status {
        #[command(flatten)]
        targets: Targets,
    },
    /// Show a process's allocations, and what the host uploaded to them
    Inspect {
        #[arg(value_parser = pid)]
        pid: u32,
    },
    /// Show the processes that can be suspended
    List,
}

#[derive(Args)]
pub struct Targets {
    /// One process, or several that are handled as one
    #[arg(value_name = "PID", required = true, value_parser = pid, value_delimiter = ',')]
    pub pids: Vec<u32>,
    /// Take in all of their descendants
    #[arg(long)]
    pub tree: bool,
}

/// Old and new GPUs.
#[derive(Clone)]
pub struct DeviceMap(pub Vec<[String; 2]>);

fn device_map(text: &str) -> Result<DeviceMap, String> {
    units::pairs(text).map(DeviceMap).map_err(|expected| format!("expected {expected}"))
}

fn pid(text: &str) -> Result<u32, &'static str> {
    let pid = units::clean(text).parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
    pid.ok_or("expected a process id; `gpuckpt list` shows them")
}

fn timeout(text: &str) -> Result<Duration, String> {
    units::duration(text).map_err(|expected| format!("expected {expected}"))
}
