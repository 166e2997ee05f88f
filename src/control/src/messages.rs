//! Requests and replies: one line of JSON each. Readers ignore fields that they do not know.

use crate::Needs;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The protocol version that this build speaks.
pub const VERSION: u32 = 1;

/// A message with its protocol version.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Versioned<T> {
    pub version: u32,
    #[serde(flatten)]
    pub body: T,
}

pub(crate) fn encode(body: impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Versioned { version: VERSION, body })?;
    line.push(b'\n');
    Ok(line)
}

/// What a controller asks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Report the state, at once.
    Status,
    /// Report the state and every allocation.
    Inspect,
    /// Leave the GPU.
    Suspend {
        /// Skip the driver's checkpoint.
        #[serde(default)]
        keep_context: bool,
        /// How long to wait for another command, and for the GPU's work to end.
        timeout_ms: Option<u64>,
        /// Go ahead although an RDMA device is open.
        #[serde(default)]
        ignore_rdma: bool,
        /// Skip the check for room on the host.
        #[serde(default)]
        force: bool,
        /// The folder that the image goes to.
        to: Option<PathBuf>,
    },
    /// Come back.
    Resume {
        /// How long to wait for another command, and for the turn on a GPU.
        timeout_ms: Option<u64>,
        /// Skip the check for room on the GPUs.
        #[serde(default)]
        force: bool,
        /// Old and new GPUs, each by index or UUID.
        #[serde(default)]
        device_map: Vec<[String; 2]>,
        /// The folder that the image has been moved to.
        from: Option<PathBuf>,
    },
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
    /// Carry out one of the six above in the [`Step`](crate::Step)s that follow.
    Join {
        /// Which.
        request: Box<Request>,
        /// All processes that do so, by their pids in the receiver's namespace.
        party: Vec<u32>,
    },
    /// Listen on the spare name until the next command, so that a copy can be restored beside it.
    StepAside,
    /// Lend the caller some memory.
    Share(Loan),
    /// The caller has closed what it got by [`Request::Share`].
    Unshare(Loan),
    /// The caller has unmapped all that it has borrowed, for a suspend.
    Detach,
    /// Give the caller the memory of a loan again.
    Reshare(Loan),
}

impl Request {
    /// A resume with the process's own settings.
    pub const RESUME: Self = Self::resume(None);

    /// A resume that sets only how long it waits.
    pub const fn resume(timeout_ms: Option<u64>) -> Self {
        Self::Resume { timeout_ms, force: false, device_map: Vec::new(), from: None }
    }

    /// A suspend that sets only how far it goes, and where to.
    pub const fn suspend(keep_context: bool, to: Option<PathBuf>) -> Self {
        Self::Suspend { keep_context, timeout_ms: None, ignore_rdma: false, force: false, to }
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
    /// The answer to [`Request::Share`]. A descriptor of the memory comes with it.
    Shared(Shared),
    /// The answer to a step that checks.
    Needs(Needs),
    /// The answer to a step that moves: what a drain still waits for, or `None`.
    WaitingFor(Option<String>),
    /// The request failed.
    Error(Failure),
}

/// A lent allocation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shared {
    /// The size that the owner asked for.
    pub size: usize,
    /// The size of the memory behind the descriptor.
    pub mapped_bytes: usize,
}

/// Why a request failed.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}{message}", pid.map(|pid| format!("process {pid}: ")).unwrap_or_default())]
pub struct Failure {
    /// One line for a person.
    pub message: String,
    /// Whether the process may be beyond recovery.
    pub harmed: bool,
    /// The `CUresult` that the driver's checkpoint API would give, if any.
    pub cuda_error: Option<u32>,
    /// The process that the failure is about, where a controller knows of one.
    pub pid: Option<u32>,
    /// How much of the message is its cause, if the rest says where the processes are left.
    #[serde(skip)]
    pub cause_len: Option<usize>,
}

#[expect(missing_docs, reason = "named as in cuda.h")]
impl Failure {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NOT_READY: u32 = 600;
    pub const NOT_SUPPORTED: u32 = 801;
}

impl Failure {
    /// A request that was turned down before anything happened.
    pub fn refusal(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            harmed: false,
            cuda_error: None,
            pid: None,
            cause_len: None,
        }
    }

    /// A failure for which the driver's API has a code.
    pub fn with_code(message: impl Into<String>, code: u32) -> Self {
        Self { cuda_error: Some(code), ..Self::refusal(message) }
    }

    /// The message, without where the processes are left.
    pub fn cause(&self) -> &str {
        self.cause_len.and_then(|len| self.message.get(..len)).unwrap_or(&self.message)
    }

    /// The same failure, as that of process `pid`.
    pub fn of(self, pid: u32) -> Self {
        Self { pid: Some(pid), ..self }
    }
}

/// A process's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its driver calls go through.
    #[default]
    Running,
    /// On the way out.
    Suspending,
    /// Its driver calls wait, and its memory is on the GPU.
    Locked,
    /// Its memory is on the host.
    Suspended,
    /// On the way back.
    Resuming,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A process at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Its pid.
    pub pid: u32,
    /// Its state.
    pub state: State,
    /// The `CUprocessState` that `cuCheckpointProcessGetState` gives.
    pub cuda_state: u32,
    /// The step under way.
    pub phase: Option<String>,
    /// How much of `tracked_bytes` the latest copy has moved.
    pub copied_bytes: u64,
    /// Whether it is suspended with its contexts still on the GPU.
    pub context_kept: bool,
    /// Whether an outside caller of the driver's checkpoint API could cycle it without harm.
    pub stock_safe: bool,
    /// The device memory that gpuckpt moves.
    pub tracked_bytes: u64,
    /// The application's allocations that the driver moves.
    pub driver_bytes: u64,
    /// The size of the host image, in use or kept.
    pub image_bytes: u64,
    /// The files that hold its memory.
    pub image_files: Vec<String>,
    /// The GPUs that it has left.
    pub gpus: Vec<String>,
    /// How often the memory has left and come back.
    pub cycles: u64,
    /// The signal that suspends it.
    pub suspend_signal: Trigger,
    /// The signal that resumes it.
    pub resume_signal: Trigger,
    /// Its dealings with the keeper.
    pub keeper: KeeperUse,
    /// The latest suspend that succeeded.
    pub last_suspend: Option<Timing>,
    /// The latest resume that succeeded.
    pub last_resume: Option<Timing>,
    /// The latest command's failure, if it failed.
    pub last_error: Option<String>,
}

impl Status {
    /// Whether the driver's restore has failed, or memory that it has borrowed is gone.
    pub fn is_harmed(&self) -> bool {
        self.cuda_state == 3
    }

    /// A sentence on where a failed command has left the process.
    pub fn outcome(&self) -> &'static str {
        match self.state {
            _ if self.is_harmed() => "The process could not be restored, and may need a restart",
            State::Running => "The process runs on",
            State::Locked => "The process is locked, with its memory on the GPU",
            _ => "The process is suspended, and can be resumed",
        }
    }
}

/// Whether a process uses the keeper.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KeeperUse {
    /// Whether it has opted in.
    pub enabled: bool,
    /// Whether the keeper took its image at the latest suspend, or uploaded it at the latest resume.
    pub in_use: bool,
    /// Why not.
    pub error: Option<String>,
}

/// A signal trigger.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Trigger {
    /// The signal's name, unless the trigger is turned off.
    pub signal: Option<String>,
    /// False also where the application has its own handler.
    pub active: bool,
}

/// How long a suspend or a resume took.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timing {
    /// All phases together.
    pub seconds: f64,
    /// The device memory that gpuckpt moved.
    pub bytes: u64,
    /// The part of it for which nothing crossed the link.
    pub skipped_bytes: u64,
    /// The part of that which one value fills. The rest was in the kept image.
    pub filled_bytes: u64,
    /// What crossed the link.
    pub sent_bytes: u64,
    /// The part of that which went straight from the image.
    pub direct_bytes: u64,
    /// The device memory whose digests were compared.
    pub verified_bytes: u64,
    /// The device memory that the keeper made and filled.
    pub keeper_bytes: u64,
    /// How long that took the keeper.
    pub keeper_seconds: f64,
    /// The streams that moved it.
    pub streams: usize,
    /// Each step, in order.
    pub phases: Vec<PhaseTiming>,
}

/// How long one step took.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PhaseTiming {
    /// The step.
    pub name: String,
    /// Its duration.
    pub seconds: f64,
}

/// A process's state and its memory's layout.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Inspection {
    /// As for [`Request::Status`].
    #[serde(flatten)]
    pub status: Status,
    /// What gpuckpt moves, in address order.
    pub allocations: Vec<Allocation>,
    /// What the driver moves.
    pub left_to_driver: Vec<LeftToDriver>,
    /// Whether some uploads are missing, because there were too many separate ones.
    pub uploads_partial: bool,
}

/// One allocation that gpuckpt moves.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Allocation {
    /// `allocation`, `handle` or `pool`.
    pub kind: String,
    /// Its device address, or 0 for a handle that is not mapped.
    pub address: u64,
    /// The size that the application asked for.
    pub size: u64,
    /// The device memory that it takes.
    pub mapped_bytes: u64,
    /// The device's ordinal in the process.
    pub device: i32,
    /// The parts that the host has uploaded to.
    pub uploads: Vec<Upload>,
}

/// A part of an allocation that the host has uploaded to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upload {
    /// Where it starts in the allocation.
    pub offset: u64,
    /// Its length.
    pub size: u64,
}

/// The allocations on one device that stay with the driver for one reason.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeftToDriver {
    /// The device's ordinal in the process.
    pub device: i32,
    /// Why.
    pub reason: String,
    /// How many.
    pub count: u64,
    /// Their sizes together.
    pub bytes: u64,
}
