//! Requests and replies. Readers ignore fields that they do not know.

use crate::{Failure, Inspection, Needs, Status};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::PathBuf};

/// The share in [`Suspend::keep`] that stands for all of the memory.
pub const WHOLE_SHARE: u64 = 1_000_000;

/// What a controller asks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Report the state, at once.
    Status,
    /// Report the state and every allocation.
    Inspect,
    /// Leave the GPU.
    Suspend(Suspend),
    /// Come back.
    Resume(Resume),
    /// Hand over the timeline of the latest command that asked for one.
    Trace,
    /// `cuCheckpointProcessLock`.
    Lock {
        /// How long to wait for the GPU's work to end.
        timeout_ms: Option<u64>,
        /// Release the memory and take the driver's lock too, and resume once that is lifted.
        #[serde(default)]
        hand_over: bool,
    },
    /// `cuCheckpointProcessCheckpoint`.
    Checkpoint,
    /// `cuCheckpointProcessRestore`.
    Restore {
        /// As for [`Request::Resume`].
        #[serde(default)]
        device_map: Vec<[String; 2]>,
    },
    /// `cuCheckpointProcessUnlock`.
    Unlock,
    /// Carry out one of the six that change the state, in the [`Step`](crate::Step)s that follow.
    Join {
        /// Which.
        request: Box<Request>,
        /// All processes that do so, by their pids in the receiver's namespace.
        party: Vec<u32>,
    },
    /// Act as on a signal, for a whole tree. The reply comes at once.
    Signal {
        /// The top of the tree, by its pid in the receiver's namespace.
        root: u32,
        /// A suspend or a resume.
        request: Box<Request>,
    },
    /// Listen on the spare name until the next command, so that a copy can be restored beside it.
    StepAside,
    /// The process is a copy that has been started from a snapshot, and is about to be resumed.
    Restored(Replica),
    /// Lend the caller some memory.
    Share(Loan),
    /// The caller has closed what it got by [`Request::Share`].
    Unshare(Loan),
    /// The caller has unmapped all that it has borrowed, for a suspend.
    Detach,
    /// Give the caller the memory of a loan again.
    Reshare(Loan),
}

/// How to leave the GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Suspend {
    /// Skip the driver's checkpoint.
    pub keep_context: bool,
    /// How long to wait for another command, and for the GPU's work to end.
    pub timeout_ms: Option<u64>,
    /// Go ahead although an RDMA device is open.
    pub ignore_rdma: bool,
    /// Skip the check for room on the host.
    pub force: bool,
    /// The folder that the image goes to.
    pub to: Option<PathBuf>,
    /// The image goes to a file in `GPUCKPT_SPILL_DIR` that has no name, and so ends with the cycle.
    pub spill: bool,
    /// With `keep_context`: the millionths of its memory that may stay on each GPU, by UUID.
    pub keep: BTreeMap<String, u64>,
    /// With `keep_context`: release all of the memory, and the contexts' stacks too.
    pub shrink: bool,
    /// Drop the memory that is marked as discardable.
    pub discard: bool,
    /// Resume at the next call that needs the GPU.
    pub wake: bool,
    /// Record a timeline.
    pub trace: bool,
}

/// How a copy from a snapshot is to differ from the original.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Replica {
    /// The variables that it gets.
    pub env: BTreeMap<String, String>,
    /// Random text, the same for all of its processes, which is mixed into Python's global generators.
    pub reseed: Option<String>,
}

/// How to come back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resume {
    /// How long to wait for another command, and for a GPU's lock.
    pub timeout_ms: Option<u64>,
    /// Skip the check for room on the GPUs.
    pub force: bool,
    /// Old and new GPUs, each by index or UUID.
    pub device_map: Vec<[String; 2]>,
    /// The folder that the image has been moved to.
    pub from: Option<PathBuf>,
    /// Record a timeline.
    pub trace: bool,
    /// For the coordinator alone: the last try has failed, so look for room before holding others up.
    #[serde(skip)]
    pub is_retry: bool,
}

impl Request {
    /// A resume that sets only how long it waits.
    pub fn resume(timeout_ms: Option<u64>) -> Self {
        Self::Resume(Resume { timeout_ms, ..Resume::default() })
    }

    /// The same request, for another try after a failure.
    pub fn retried(&self) -> Self {
        match self {
            Self::Resume(resume) => Self::Resume(Resume { is_retry: true, ..resume.clone() }),
            other => other.clone(),
        }
    }

    /// A suspend that sets only how far it goes, and where to.
    pub fn suspend(keep_context: bool, to: Option<PathBuf>) -> Self {
        Self::Suspend(Suspend { keep_context, to, ..Suspend::default() })
    }
}

/// The memory that an IPC handle or an exported descriptor names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loan {
    /// Its address in the owner, or for a descriptor the number of the export.
    pub address: u64,
    /// Its id.
    pub id: u64,
}

/// What a process answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The state after the request.
    Status(Status),
    /// The answer to [`Request::Inspect`].
    Inspection(Inspection),
    /// The answer to [`Request::Trace`].
    Trace(Vec<TraceEvent>),
    /// The answer to [`Request::Share`]. A descriptor of the memory comes with it.
    Shared(Shared),
    /// The answer to a step that checks.
    Needs(Needs),
    /// The answer to a step that moves: what a drain still waits for, or `None`.
    WaitingFor(Option<String>),
    /// The request failed.
    Error(Failure),
}

/// One piece of work in a timeline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceEvent {
    /// The row that it is shown in.
    pub track: String,
    /// What it is.
    pub name: String,
    /// On the machine's monotonic clock.
    pub start_us: u64,
    /// Likewise.
    pub end_us: u64,
    /// What crossed the link.
    pub bytes: u64,
}

/// A lent allocation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shared {
    /// The size that the owner asked for.
    pub size: usize,
    /// The size of the memory behind the descriptor.
    pub mapped_bytes: usize,
}
