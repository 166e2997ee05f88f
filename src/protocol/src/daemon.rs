//! What processes and commands say to the daemon. Each connection starts with one [`Call`].
//!
//! ```text
//! Register  ---->                                   stays open for the life of the process
//!           <----  Connection, with a descriptor    for each `Connect` that names the process
//! Room, Wake ---->
//!           <----  Granted or Refused               once it is the caller's turn
//! Lease     ---->
//!           <----  Granted                          once the workload runs
//! Busy      ---->                                   whenever that changes
//!           <----  Yield                            the holder closes the connection once it is not busy
//!           <----  Granted                          if it may stay after all
//! ```

use crate::Sharing;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

/// A process, by the inode of its pid namespace and its pid there. That is the same from every namespace.
pub type ProcessName = (u64, u32);

/// The most bytes that a workload's name has.
pub const MAX_NAME: usize = 256;

/// What the daemon is asked. It learns from the kernel who is asking.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum Call {
    /// The caller uses CUDA under the library.
    Register(Registration),
    /// Pass the socket that comes with this on to a process, which serves it as a connection.
    Connect {
        /// The process.
        process: ProcessName,
    },
    /// Make room for an allocation of the caller's.
    Room {
        /// The GPU's UUID.
        gpu: String,
        /// Its size, or 0 where only the driver knows.
        bytes: u64,
        /// How often it has failed for lack of memory.
        failures: u32,
    },
    /// Bring the caller's workload back.
    Wake,
    /// The same for a caller that is ending. It is refused where an allocation would be, and does not wait for ever.
    WakeToEnd,
    /// Say what would be free if the other sharing workloads left a GPU.
    Free {
        /// The GPU's UUID.
        gpu: String,
    },
    /// Bring a workload back, and ask before it is moved again.
    Lease {
        /// The workload's top process.
        root: ProcessName,
        /// How long the holder may stay busy after a [`Notice::Yield`].
        drain_ms: u64,
        /// Old and new UUIDs, for a workload that awaits a resume by hand. With any, the daemon only makes
        /// room on the new GPUs, and keeps it for `drain_ms` while the holder resumes the workload.
        #[serde(default)]
        device_map: Vec<[String; 2]>,
    },
    /// Whether the holder of a lease has requests under way. It starts out so.
    Busy {
        /// The answer.
        is_busy: bool,
    },
    /// Show the GPUs, and the caller's workloads.
    Overview,
    /// The same in Prometheus's text format, with the history.
    Metrics,
    /// Hand the connection to a [broker](crate::broker), which grants or refuses it.
    Snapshots,
}

/// What a process says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Registration {
    /// The top process of its tree, by its pid in the caller's namespace, if it knows.
    pub launcher: Option<u32>,
    /// `GPUCKPT_NAME`.
    pub name: Option<String>,
    /// `None` unless it lets the daemon move it.
    pub sharing: Option<Sharing>,
    /// Whether it resumes through a keeper.
    pub uses_keeper: bool,
}

/// What the daemon says.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// The call has succeeded.
    Granted(()),
    /// It has not, for this reason.
    Refused(String),
    /// A descriptor of a controller's connection comes with it.
    Connection(()),
    /// Another workload needs the room of the leased one.
    Yield(()),
    /// The answer to [`Call::Free`].
    Free(u64),
    /// The answer to [`Call::Overview`].
    Overview(Overview),
    /// The answer to [`Call::Metrics`].
    Metrics(String),
}

/// How much of a workload is on its GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Tier {
    /// Everything.
    Running,
    /// Everything but memory that is discarded or nearly all zeros.
    Trimmed,
    /// The contexts, and whatever memory need not leave.
    ContextKept,
    /// Nothing.
    OnHost,
    /// None of its memory, and its image takes no host memory either.
    OnDisk,
}

/// The machine, as one user may see it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Overview {
    /// Each GPU.
    pub gpus: Vec<Card>,
    /// The user's workloads.
    pub workloads: Vec<WorkloadView>,
    /// The user's waiters, in the order in which they will be served.
    pub waiters: Vec<WaiterView>,
    /// The latest moves of the user's workloads, the oldest first.
    pub moves: Vec<MoveView>,
}

/// One GPU's memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Card {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    /// `GPU-` and its UUID.
    pub uuid: String,
    /// Its type.
    pub name: String,
    /// Its capacity.
    pub total_bytes: u64,
    /// What no process has.
    pub free_bytes: u64,
}

/// A tree of processes that moves as one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkloadView {
    /// Its top process, in the daemon's pid namespace.
    pub pid: u32,
    /// `GPUCKPT_NAME`, or else the top process's program.
    pub name: String,
    /// Its user.
    pub user: u32,
    /// `None` unless the daemon may move it.
    pub sharing: Option<Sharing>,
    /// Where it is.
    pub tier: Tier,
    /// Whether all of its processes answer. If not, the other fields are the latest that are known.
    pub answers: bool,
    /// What it holds of each GPU that it uses, by UUID. The contexts' part is an estimate.
    pub gpu_bytes: std::collections::BTreeMap<String, u64>,
    /// Its images in host memory.
    pub image_bytes: u64,
    /// For how long it has given its GPUs no work. `None` unless it shares.
    pub idle_seconds: Option<f64>,
    /// The driver calls that are held at its gates.
    pub waiting_calls: u32,
    /// Why the daemon's latest move of it has failed, if it has.
    pub last_error: Option<String>,
}

/// A workload that waits for room.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaiterView {
    /// As in [`WorkloadView`].
    pub pid: u32,
    /// Likewise.
    pub name: String,
    /// What it needs of each GPU, by UUID.
    pub gpu_bytes: std::collections::BTreeMap<String, u64>,
    /// How long it has waited.
    pub seconds: f64,
    /// What it waits for, in words.
    pub reason: String,
}

/// A workload's change of tier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveView {
    /// As in [`WorkloadView`].
    pub pid: u32,
    /// Likewise.
    pub name: String,
    /// Where it was.
    pub from: Tier,
    /// Where it went.
    pub to: Tier,
    /// How long that took.
    pub seconds: f64,
    /// How long ago it ended.
    pub seconds_ago: f64,
}
