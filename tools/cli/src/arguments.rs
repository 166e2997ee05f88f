//! The command line.

use clap::{
    Args, Parser, Subcommand,
    builder::{OsStringValueParser, TypedValueParser},
};
use gpuckpt_control::units;
use std::{ffi::OsString, path::PathBuf, time::Duration};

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
        /// Have the kernel refuse it io_uring, which CRIU cannot save
        #[arg(long)]
        no_io_uring: bool,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Move a process's GPU memory to the host, and free the GPU
    Suspend {
        #[command(flatten)]
        targets: Targets,
        /// Write the memory to a file in this folder, and not to host memory [default: GPUCKPT_STORE]
        #[arg(long, value_name = "DIR", value_parser = path())]
        to: Option<PathBuf>,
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
    /// Save a server and all of its processes to a folder, with CRIU, and end it
    Snapshot {
        /// The root of its tree of processes
        #[arg(value_parser = pid)]
        pid: u32,
        /// A new or empty folder
        #[arg(long, value_name = "DIR", value_parser = path())]
        to: PathBuf,
        /// Let the server run on
        #[arg(long)]
        leave_running: bool,
    },
    /// Start a server from a snapshot
    Restore(RestoreArguments),
    /// Copy a snapshot to S3, with the usual AWS_* variables
    Push {
        /// The snapshot
        #[arg(value_name = "DIR", value_parser = path())]
        folder: PathBuf,
        /// s3://BUCKET/PREFIX
        #[arg(value_parser = url)]
        url: String,
    },
    /// Run the daemon that uploads while the driver restores, or talk to it
    Keeper(KeeperArguments),
    /// Look at image files; needs no GPU
    #[command(subcommand)]
    Image(Image),
    #[command(name = gpuckpt_snapshot::PARENT_COMMAND, hide = true)]
    Parent,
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
    /// Keep the CUDA context of the process that leaves
    #[arg(long)]
    pub keep_context: bool,
    /// How long to wait for another command, and for the GPU's work to end [default: GPUCKPT_TIMEOUT]
    #[arg(long, value_parser = timeout)]
    pub timeout: Option<Duration>,
    /// Go ahead although an RDMA device is open: safe only if no GPU memory is registered with it
    #[arg(long)]
    pub ignore_rdma: bool,
    /// Skip the check for room on the host: without room, the kernel kills a process
    #[arg(long)]
    pub force: bool,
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

#[derive(Args)]
pub struct RestoreArguments {
    /// The snapshot's folder, or s3://BUCKET/PREFIX
    #[arg(value_name = "DIR|URL", value_parser = OsStringValueParser::new().try_map(source))]
    pub source: Source,
    /// Append the server's output to this file [default: this command's stderr]
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub log: Option<PathBuf>,
    /// Stay until the server ends, pass signals on to it, and exit with its code
    #[arg(long)]
    pub attach: bool,
    /// Where snapshots from S3 are kept
    #[arg(long, value_name = "DIR", value_parser = path(), default_value = "/var/cache/gpuckpt")]
    pub cache: PathBuf,
    #[command(flatten)]
    pub room: Room,
    /// Start on another GPU of the same type, each by its index or UUID in nvidia-smi
    #[arg(long, value_name = "OLD=NEW", value_parser = device_map)]
    pub device_map: Vec<DeviceMap>,
}

#[derive(Args)]
pub struct Room {
    /// If the GPU is full, wait for room: for 10 minutes, or as in --wait=30s
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "10m")]
    pub wait: Option<Duration>,
}

#[derive(Clone)]
pub enum Source {
    Folder(PathBuf),
    Url(String),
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

/// Old and new GPUs.
#[derive(Clone)]
pub struct DeviceMap(pub Vec<[String; 2]>);

fn device_map(text: &str) -> Result<DeviceMap, String> {
    units::pairs(text).map(DeviceMap).map_err(|expected| format!("expected {expected}"))
}

fn path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(absolute)
}

/// The path goes to other processes, as text. A shell leaves `~` alone in `--to=~/images`.
fn absolute(text: OsString) -> Result<PathBuf, &'static str> {
    let text = text.to_str().ok_or("expected a path in UTF-8")?.trim_end_matches('\r');
    if text.contains("://") {
        return Err("expected a local path; `gpuckpt push` copies a snapshot to S3");
    }
    let in_home = text.strip_prefix("~/").zip(std::env::home_dir());
    let path = in_home.map_or(text.into(), |(rest, home)| home.join(rest));
    std::path::absolute(path).map(|path| path.components().collect()).or(Err("expected a path"))
}

fn url(text: &str) -> Result<String, &'static str> {
    let url = Some(units::unquote(text)).filter(|url| gpuckpt_objects::is_url(url));
    url.map(String::from).ok_or("expected s3://BUCKET/PREFIX")
}

fn source(text: OsString) -> Result<Source, &'static str> {
    match text.to_str().filter(|text| text.contains("://")) {
        Some(text) => url(text).map(Source::Url),
        None => absolute(text).map(Source::Folder),
    }
}

fn pid(text: &str) -> Result<u32, &'static str> {
    let pid = units::clean(text).parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
    pid.ok_or("expected a process id; `gpuckpt list` shows them")
}

#[derive(Clone)]
pub struct Pids(pub Vec<u32>);

fn pids(text: &str) -> Result<Pids, &'static str> {
    units::unquote(text).split(',').map(pid).collect::<Result<_, _>>().map(Pids)
}

fn size(text: &str) -> Result<u64, String> {
    units::size(text).map_err(|expected| format!("expected {expected}"))
}

fn timeout(text: &str) -> Result<Duration, String> {
    units::duration(text).map_err(|expected| format!("expected {expected}"))
}
