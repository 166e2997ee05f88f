//! The command line of `run`, `snapshot`, `restore` and `repo`.

use crate::values::{
    DeviceMap, Source, count, device_map, http_url, id, name, path, pid, place, size, source,
    timeout, variable, variable_name,
};
use clap::{
    Args, Subcommand,
    builder::{OsStringValueParser, TypedValueParser},
};
use gpuckpt_repo::Place;
use gpuckpt_snapshot::Launch;
use std::{ffi::OsString, path::PathBuf, time::Duration};

#[derive(Args)]
pub struct RunArguments {
    /// Have the kernel refuse it io_uring, which CRIU cannot save
    #[arg(long)]
    pub no_io_uring: bool,
    #[command(flatten)]
    pub named: Named,
    /// After a plain start, take a snapshot once this URL answers with success
    #[arg(long, value_name = "URL", value_parser = http_url, requires = "repo")]
    pub snapshot_when_ready: Option<String>,
    /// Take a snapshot this often, and a last one at SIGTERM
    #[arg(long, value_name = "TIME", value_parser = timeout, requires = "repo")]
    pub snapshot_every: Option<Duration>,
    /// After each snapshot, remove all but this many of this command on this kind of machine
    #[arg(long, value_name = "N", value_parser = count, requires = "repo")]
    pub keep: Option<usize>,
    /// Leave the memory that is marked as discardable out of the snapshots
    #[arg(long, requires = "repo")]
    pub discard: bool,
    /// A snapshot fits only if this variable had the same value
    #[arg(long, value_name = "KEY", value_parser = variable_name, value_delimiter = ',', requires = "repo")]
    pub match_env: Vec<String>,
    /// Write the server's pid here once it is restored or started, and its snapshot when ready is taken
    #[arg(long, value_name = "FILE", value_parser = path(), requires = "repo")]
    pub pid_file: Option<PathBuf>,
    #[command(flatten)]
    pub caching: Caching,
    #[command(flatten)]
    pub replica: ReplicaArguments,
    #[arg(long, hide = true)]
    pub own_session: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// A name in a repository.
#[derive(Args, Clone)]
pub struct Named {
    /// A repository of snapshots: a folder, s3://BUCKET/PREFIX, or in an unprivileged container `daemon`
    #[arg(long, value_name = "PLACE", value_parser = place(), requires = "name")]
    pub repo: Option<Place>,
    /// The snapshots' name there
    #[arg(long, value_parser = name, requires = "repo")]
    pub name: Option<String>,
    /// Use the repository although another user can change it, and so decides what runs as root
    #[arg(long, requires = "repo")]
    pub trust_others: bool,
}

impl Named {
    pub fn get(&self) -> Option<(&Place, &str)> {
        self.repo.as_ref().zip(self.name.as_deref())
    }
}

#[derive(Args, Clone)]
pub struct Caching {
    /// Where this machine keeps snapshots from a repository or from S3
    #[arg(long, value_name = "DIR", value_parser = path(), default_value = "/var/cache/gpuckpt")]
    pub cache: PathBuf,
    /// How much those from repositories may take there [default: half of the file system]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub cache_limit: Option<u64>,
}

/// The hidden subcommand that is a broker, and takes a [`Keeping`].
pub const BROKER_COMMAND: &str = "broker";

/// How the daemon keeps the snapshots of containers.
#[derive(Args)]
pub struct Keeping {
    /// Take and restore snapshots for unprivileged containers, in this folder or s3://BUCKET/PREFIX
    #[arg(long, value_name = "PLACE", value_parser = place())]
    pub repo: Option<Place>,
    #[command(flatten)]
    pub caching: Caching,
    /// The kubelet's folder of the pods' logs, whose names tell each pod's namespace
    #[arg(long, value_name = "DIR", value_parser = path(), default_value = "/var/log/pods")]
    pub pod_logs: PathBuf,
}

#[derive(Args, Clone)]
pub struct ReplicaArguments {
    /// Set a variable, also in a restored server's processes that use CUDA
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// Give the global generators of Python, NumPy and PyTorch in a restored server new seeds
    #[arg(long)]
    pub reseed: bool,
}

#[derive(Args)]
pub struct SnapshotArguments {
    /// The root of its tree of processes
    #[arg(value_parser = pid)]
    pub pid: u32,
    /// A new or empty folder
    #[arg(long, value_name = "DIR", value_parser = path(), required_unless_present = "repo", conflicts_with = "repo")]
    pub to: Option<PathBuf>,
    #[command(flatten)]
    pub named: Named,
    /// Then remove all but this many snapshots of this command on this kind of machine
    #[arg(long, value_name = "N", value_parser = count, requires = "repo")]
    pub keep: Option<usize>,
    /// Where it waits on its way to the repository, if the host has no memory for it
    #[arg(long, value_name = "DIR", value_parser = path(), default_value = "/var/cache/gpuckpt")]
    pub cache: PathBuf,
    /// Let the server run on
    #[arg(long)]
    pub leave_running: bool,
    /// Leave out the memory that is marked as discardable, such as a KV cache
    #[arg(long)]
    pub discard: bool,
    /// How `gpuckpt run` has started the root.
    #[arg(long, hide = true)]
    pub launch: Option<Launch>,
    /// The root's pid in its own namespace, which this process has been started in.
    #[arg(long, hide = true)]
    pub inside: Option<u32>,
}

#[derive(Args)]
pub struct RestoreArguments {
    /// The snapshot's folder, or the s3://BUCKET/PREFIX that it was pushed to
    #[arg(value_name = "DIR|URL", value_parser = OsStringValueParser::new().try_map(source))]
    #[arg(required_unless_present = "repo", conflicts_with = "repo")]
    pub source: Option<Source>,
    #[command(flatten)]
    pub named: Named,
    /// Which of that name's snapshots, by the start of its id [default: the newest that fits]
    #[arg(long, value_parser = id, requires = "repo")]
    pub id: Option<String>,
    /// Append the server's output to this file [default: this command's stderr]
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub log: Option<PathBuf>,
    /// Stay until the server ends, pass signals on to it, and exit with its code
    #[arg(long)]
    pub attach: bool,
    #[command(flatten)]
    pub caching: Caching,
    #[command(flatten)]
    pub room: Room,
    /// Start on another GPU of the same type, each by its index or UUID in nvidia-smi
    #[arg(long, value_name = "OLD=NEW", value_parser = device_map)]
    pub device_map: Vec<DeviceMap>,
    #[command(flatten)]
    pub replica: ReplicaArguments,
    /// The libgpuckpt.so that a snapshot of the first release was taken with, if it has been replaced
    #[arg(long, value_name = "FILE", value_parser = path())]
    pub library: Option<PathBuf>,
}

#[derive(Args)]
pub struct Room {
    /// If the GPU is full, wait for room: for 10 minutes, or as in --wait 30s
    #[arg(long, value_name = "TIME", value_parser = timeout)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "10m")]
    pub wait: Option<Duration>,
}

#[derive(Args)]
pub struct RepoArguments {
    /// Use a repository although another user can change it
    #[arg(long, global = true)]
    pub trust_others: bool,
    #[command(subcommand)]
    pub command: RepoCommand,
}

#[derive(Subcommand)]
pub enum RepoCommand {
    /// Show its snapshots
    List {
        #[command(flatten)]
        at: At,
        /// Only those with this name
        #[arg(value_parser = name)]
        name: Option<String>,
    },
    /// Check every byte of every snapshot
    Verify(At),
    /// Delete the chunks that no snapshot has; safe beside other commands
    Gc(At),
    /// Remove a name's snapshots; `gc` then frees their space
    Remove {
        #[command(flatten)]
        at: At,
        #[command(flatten)]
        which: Which,
        /// Leave this many of the newest, for each command and kind of machine
        #[arg(long, value_name = "N", value_parser = count, conflicts_with = "id")]
        keep: Option<usize>,
    },
    /// Copy a name's snapshots to another repository, with the chunks that it lacks
    Copy {
        /// A repository, or the folder of one snapshot
        #[arg(value_parser = place())]
        from: Place,
        /// A repository, which is made if it is missing
        #[arg(value_parser = place())]
        to: Place,
        #[command(flatten)]
        which: Which,
    },
    /// Bring a name's newest snapshot into this machine's cache, and print its folder
    Fetch {
        #[command(flatten)]
        at: At,
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        caching: Caching,
    },
}

#[derive(Args)]
pub struct At {
    /// The repository: a folder, or s3://BUCKET/PREFIX
    #[arg(value_parser = place())]
    pub place: Place,
}

#[derive(Args)]
pub struct Which {
    /// The snapshots' name
    #[arg(value_parser = name)]
    pub name: String,
    /// Only the snapshot whose id starts so
    #[arg(long, value_parser = id)]
    pub id: Option<String>,
}
