//! The command line.

use crate::{
    containers::{CdiArguments, PluginArguments},
    snapshots::arguments::{
        BROKER_COMMAND, Keeping, RepoArguments, RestoreArguments, Room, RunArguments,
        SnapshotArguments,
    },
    values::{DeviceMap, Pids, address, device_map, path, pid, pids, size, timeout, url},
};
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use gpuckpt_coordinator::{Choice, choose};
use gpuckpt_host::Target;
use gpuckpt_protocol::Suspend;
use std::{ffi::OsString, net::SocketAddr, path::PathBuf, time::Duration};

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

impl Arguments {
    /// Also takes `--wait 30s`, which clap cannot tell from `--wait PID`.
    pub fn read() -> Self {
        let mut words = Vec::from_iter(std::env::args_os());
        let is_tree = words.iter().any(|word| word == "--tree");
        let is_process = |pid: u32| {
            Target(pid).is_preloaded().unwrap_or(false)
                || (is_tree && choose(&[pid], Choice::Trees).is_ok())
        };
        let is_time = |text: &str| timeout(text).is_ok() && !pid(text).is_ok_and(is_process);
        let is_split =
            |pair: &[OsString]| pair[0] == "--wait" && pair[1].to_str().is_some_and(is_time);
        let joined = words.windows(2).position(is_split).and_then(|place| {
            let time = words.remove(place + 1);
            words[place].extend(["=".as_ref(), &*time]);
            Self::try_parse_from(words).ok()
        });
        joined
            .filter(|it| !matches!(it.command, Command::Run { .. } | Command::Guardian { .. }))
            .unwrap_or_else(Self::parse)
    }
}

pub fn completions(shell: Shell) -> String {
    // The generator would offer the hidden commands too.
    let all = Arguments::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let command = clap::Command::new("gpuckpt").version(env!("CARGO_PKG_VERSION"));
    let mut command = command.args(all.get_arguments()).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "gpuckpt", &mut script);
    String::from_utf8_lossy(&script).into()
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a program with libgpuckpt.so preloaded, or restore it from its newest snapshot
    Run(RunArguments),
    /// Move a process's GPU memory to the host, and free the GPU
    Suspend {
        #[command(flatten)]
        targets: Targets,
        #[command(flatten)]
        leaving: Leaving,
    },
    /// Bring a suspended process back
    Resume {
        #[command(flatten)]
        targets: Targets,
        /// The folder that its image file has been moved to
        #[arg(long, value_name = "DIR", value_parser = path())]
        from: Option<PathBuf>,
        #[command(flatten)]
        room: Room,
        /// Come back on another GPU of the same type, each by its index or UUID in nvidia-smi
        #[arg(long, value_name = "OLD=NEW", value_parser = device_map)]
        device_map: Vec<DeviceMap>,
        /// How long to wait for another command to end [default: GPUCKPT_TIMEOUT]
        #[arg(long, value_parser = timeout)]
        timeout: Option<Duration>,
        /// Skip the check for room on the GPU: without room, the process is lost
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        tracing: Tracing,
    },
    /// Suspend one process while another resumes, also if the two do not fit on the GPU together
    Swap(SwapArguments),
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
    /// Save a server and all of its processes to a folder or a repository, with CRIU, and end it
    Snapshot(SnapshotArguments),
    /// Start a server from a snapshot
    Restore(RestoreArguments),
    /// Look after a repository of snapshots
    Repo(RepoArguments),
    /// Copy a snapshot to S3, with the usual AWS_* variables
    Push {
        /// The snapshot
        #[arg(value_name = "DIR", value_parser = path())]
        folder: PathBuf,
        /// s3://BUCKET/PREFIX
        #[arg(value_parser = url)]
        url: String,
    },
    /// Serve many models behind one OpenAI-compatible endpoint, also if they do not fit together
    Serve {
        /// The models, and how to start each
        #[arg(value_name = "MODELS.TOML", value_parser = path())]
        file: PathBuf,
    },
    /// Share the GPUs between the programs that run with GPUCKPT_SHARE=1, and reach into containers
    Daemon(DaemonArguments),
    /// Write a CDI spec that brings gpuckpt into unchanged container images
    Cdi(CdiArguments),
    /// Offer the kubelet shares of the GPUs, as the resource gpuckpt.io/gpu-share
    DevicePlugin(PluginArguments),
    /// Show who holds each GPU, who waits, and the daemon's latest moves
    Top {
        /// Print it once, also on a terminal
        #[arg(long)]
        once: bool,
    },
    /// Run the service that uploads while the driver restores, or talk to it
    Keeper(KeeperArguments),
    /// Look at image files; needs no GPU
    #[command(subcommand)]
    Image(Image),
    /// Print every process's state in Prometheus's text format
    Metrics,
    /// Check this machine, and say what to expect of it
    Doctor,
    /// Suspend, resume and check a small program; works without a GPU
    Demo {
        /// Show three programs that share a GPU on which only one fits
        #[arg(long)]
        share: bool,
    },
    /// Print the value for LD_PRELOAD
    LibPath,
    /// Print the completions for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
    #[command(hide = true)]
    DemoProgram { mebibytes: usize },
    #[command(hide = true)]
    DemoServer,
    #[command(name = gpuckpt_host::GUARDIAN_COMMAND, hide = true)]
    Guardian { words: Vec<OsString> },
    #[command(name = gpuckpt_snapshot::PARENT_COMMAND, hide = true)]
    Parent,
    #[command(name = crate::snapshots::run::reaper::COMMAND, hide = true)]
    Reaper { root: u32 },
    #[command(name = BROKER_COMMAND, hide = true)]
    Broker(Keeping),
    #[command(name = crate::containers::hook::COMMAND, hide = true)]
    CdiHook,
}

#[derive(Args)]
pub struct DaemonArguments {
    /// The least time that a busy program keeps its GPU while others wait
    #[arg(long, value_name = "TIME", value_parser = timeout, default_value = "5s")]
    pub turn: Duration,
    /// The host memory that images may take before some go to the disk [default: all but a tenth]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub host_budget: Option<u64>,
    /// Serve Prometheus's metrics over HTTP, such as on 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    pub metrics: Option<SocketAddr>,
    /// Run no keeper, which takes about 400 MiB of each GPU and makes resumes quicker
    #[arg(long)]
    pub no_keeper: bool,
    #[command(flatten)]
    pub keeping: Keeping,
}

#[derive(Args)]
pub struct SwapArguments {
    /// The process that leaves, or several with commas between
    #[arg(value_name = "OUT_PID", value_parser = pids)]
    pub out: Pids,
    /// The process that arrives, likewise
    #[arg(value_name = "IN_PID", value_parser = pids)]
    pub back: Pids,
    /// Take in all of their descendants
    #[arg(long)]
    pub tree: bool,
    #[command(flatten)]
    pub leaving: Leaving,
}

/// How a process leaves the GPU.
#[derive(Args)]
pub struct Leaving {
    /// Write the memory to a file in this folder, and not to host memory [default: GPUCKPT_STORE]
    #[arg(long, value_name = "DIR", value_parser = path())]
    to: Option<PathBuf>,
    /// Free the memory but keep the CUDA context: quicker, and works before driver 570
    #[arg(long)]
    keep_context: bool,
    /// Drop the memory that the program has marked as discardable; it comes back as zeros
    #[arg(long)]
    discard: bool,
    /// Resume by itself at its next call that needs the GPU
    #[arg(long)]
    wake: bool,
    /// How long to wait for the GPU's work to end, such as 10s [default: GPUCKPT_TIMEOUT]
    #[arg(long, value_parser = timeout)]
    timeout: Option<Duration>,
    /// Go ahead although an RDMA device is open: safe only if no GPU memory is registered with it
    #[arg(long)]
    ignore_rdma: bool,
    /// Skip the check for room on the host: without room, the kernel kills a process
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    pub tracing: Tracing,
}

impl Leaving {
    pub fn request(&self) -> Suspend {
        let Self { keep_context, discard, wake, ignore_rdma, force, .. } = *self;
        let (to, timeout_ms) = (self.to.clone(), milliseconds(self.timeout));
        let trace = self.tracing.trace.is_some();
        Suspend {
            keep_context,
            timeout_ms,
            ignore_rdma,
            force,
            to,
            discard,
            wake,
            trace,
            ..Suspend::default()
        }
    }
}

#[derive(Args)]
pub struct Tracing {
    /// Write a timeline of the phases and the streams, which Perfetto opens
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub trace: Option<PathBuf>,
}

pub fn milliseconds(time: Option<Duration>) -> Option<u64> {
    time.map(|time| time.as_millis() as u64)
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct KeeperArguments {
    /// The host memory that staged snapshots may take, such as 64G [default: half of the memory]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub budget: Option<u64>,
    #[command(subcommand)]
    pub command: Option<KeeperCommand>,
}

#[derive(Subcommand)]
pub enum KeeperCommand {
    /// Show what it holds
    Status,
    /// Hold a snapshot's GPU images in pinned memory, for a quicker restore
    Stage {
        /// A snapshot, or a folder of image files
        #[arg(value_name = "DIR", value_parser = path())]
        path: PathBuf,
    },
    /// Give that memory back
    Unstage {
        /// What was staged
        #[arg(value_name = "DIR", value_parser = path())]
        path: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum Image {
    /// Show what they hold
    Info {
        /// A file, a folder of them, or a snapshot
        #[arg(value_parser = path())]
        path: PathBuf,
    },
    /// Check every byte against its checksum
    Verify {
        /// A file, a folder of them, or a snapshot
        #[arg(value_parser = path())]
        path: PathBuf,
    },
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
