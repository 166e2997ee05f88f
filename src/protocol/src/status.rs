//! What a process reports of itself.

use serde::{Deserialize, Serialize};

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
    /// Whether it is suspended until its next call that needs the GPU.
    pub wakes: bool,
    /// The driver calls that are held at its gate.
    pub waiting_calls: u32,
    /// Whether a call waits for room on a GPU, to allocate or to come back.
    pub waits_for_room: bool,
    /// For how long it has given its GPUs no work. `None` unless it watches for that.
    pub idle_ms: Option<u64>,
    /// `GPUCKPT_NAME`.
    pub name: Option<String>,
    /// `None` unless it lets the daemon move it.
    pub sharing: Option<Sharing>,
    /// Its part of each GPU that it has used.
    pub holdings: Vec<Holding>,
    /// The processes that it has left the GPU with, by their pids in its own namespace.
    pub party: Option<Vec<u32>>,
    /// The memory that is marked as discardable.
    pub discardable_bytes: u64,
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
    /// What the application's callbacks have said at the latest suspend.
    pub notes: Vec<String>,
}

impl Status {
    /// Whether the driver's restore has failed, or memory that it has borrowed is gone.
    pub fn is_harmed(&self) -> bool {
        self.cuda_state == 3
    }

    /// Whether it stays suspended until somebody resumes it.
    pub fn awaits_a_resume(&self) -> bool {
        self.state == State::Suspended && !self.wakes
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

/// The terms on which a process shares its GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sharing {
    /// From 0 to [`Self::MAX_PRIORITY`].
    pub priority: u32,
    /// Whether its marked memory is dropped when it yields.
    pub discards: bool,
    /// Whether its contexts must stay on the GPU.
    pub keeps_context: bool,
}

impl Sharing {
    /// The highest priority.
    pub const MAX_PRIORITY: u32 = 9;
}

/// What sharing processes leave free of a GPU with this capacity. The driver takes memory that no hook
/// sees, as when a launch loads a kernel, and a suspend takes some to compress.
pub fn headroom(capacity: u64) -> u64 {
    (capacity / 64).min(256 << 20)
}

/// A process's part of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holding {
    /// The GPU's UUID.
    pub gpu: String,
    /// The memory that gpuckpt moves.
    pub tracked_bytes: u64,
    /// The part of it that is on the GPU.
    pub resident_bytes: u64,
    /// The part of that which would come back almost without the link, since it is discarded or nearly all
    /// zeros. While the process runs, this is as its latest suspend found it.
    pub sparse_bytes: u64,
    /// An estimate of what only the driver's checkpoint frees. It is 0 after that.
    pub context_bytes: u64,
    /// The part of that which is the contexts' stacks, until they are released.
    pub stack_bytes: u64,
    /// What a resume needs.
    pub missing_bytes: u64,
    /// Whether some memory has left that was neither discarded nor nearly all zeros.
    pub lacks_data: bool,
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
    /// The marked bytes that were dropped.
    pub discarded_bytes: u64,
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
    /// As for [`Request::Status`](crate::Request::Status).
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
