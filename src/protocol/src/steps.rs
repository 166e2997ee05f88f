//! The messages that follow a `join`, by which a coordinator takes processes through one command.

use crate::Barrier;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What a coordinator asks of a process that has joined.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Step {
    /// Refuse what cannot leave the GPU, or say what leaving needs.
    CheckDown {
        /// Hold so much host memory for the whole party, until the next check or the command's end.
        #[serde(default)]
        reserve_bytes: u64,
        /// Count the image at the size that a survey of the memory gives, which needs the drain.
        #[serde(default)]
        survey: bool,
    },
    /// The same for coming back.
    CheckUp,
    /// Hold the locks of these GPUs until the command ends.
    Claim {
        /// Their UUIDs, in order.
        gpus: Vec<String>,
        /// Whether to wait for other commands, or to share what a member already holds.
        first: bool,
    },
    /// Close the gate, and wait for the application to rest.
    Drain {
        /// How long to wait before the answer.
        patience_ms: u32,
        /// If it is at rest, first let it launch once more.
        admit: bool,
        /// The same if it is not at rest, since its own work may wait for that launch.
        #[serde(default)]
        nudge: bool,
    },
    /// Open the gate in the middle of a drain.
    Reopen,
    /// Go away from running, but no further than the command began or is to end.
    Down {
        /// How far.
        to: Barrier,
        /// Whether its scratch memory waits for other resumes. A swap has counted that memory instead.
        #[serde(default)]
        waits_for_resumes: bool,
    },
    /// Go towards running, likewise.
    Up {
        /// How far.
        to: Barrier,
        /// For the driver's restore: nothing, or the old and the new UUID of every GPU.
        #[serde(default)]
        device_map: Vec<[String; 2]>,
        /// How much of each GPU its memory may take before the driver has restored the party. After a
        /// `fill`, how much more it may take.
        #[serde(default)]
        spare: BTreeMap<String, u64>,
        /// Whether it fills that room itself, once it has come to [`Barrier::Released`].
        #[serde(default)]
        fill: bool,
    },
    /// End the command.
    Leave {
        /// Why it failed, if it did.
        error: Option<String>,
    },
}

impl Step {
    /// A step up that sets only how far it goes.
    pub const fn up(to: Barrier) -> Self {
        Self::Up { to, device_map: Vec::new(), spare: BTreeMap::new(), fill: false }
    }
}

/// The answer to a check.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    /// How long the command's waits may take.
    pub timeout_ms: u64,
    /// New host memory.
    pub host_bytes: u64,
    /// How much of that a survey may find not to be needed.
    pub unsurveyed_bytes: u64,
    /// What other commands have reserved, if this process has been asked to reserve too.
    pub host_reserved: Vec<Reserved>,
    /// The limits that it counts against.
    pub host_rooms: Vec<HostRoom>,
    /// Device memory.
    pub gpus: Vec<GpuNeed>,
    /// The device memory that a suspend takes for a while, on each GPU.
    pub scratch_bytes: u64,
}

/// The host memory that other commands are about to fill, under one limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reserved {
    /// As in [`HostRoom`].
    pub cgroup: Option<u64>,
    /// How much.
    pub bytes: u64,
    /// The process that has the most, in words.
    pub by: String,
}

/// A limit on host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostRoom {
    /// The cgroup's id, which is the same in every namespace. `None` for the machine.
    pub cgroup: Option<u64>,
    /// The limit.
    pub limit: u64,
    /// What is free under it or can be reclaimed.
    pub available: u64,
}

/// What a process needs of one GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuNeed {
    /// The GPU, as `nvidia-smi` names it.
    pub uuid: String,
    /// How much, in the end. 0 if it is not to be checked.
    pub bytes: u64,
    /// How much should be free for the driver's restore, which comes before the memory.
    pub restore_bytes: u64,
    /// What is free there, unless the process has no context to ask.
    pub free: Option<u64>,
    /// What is free there, if it has asked the keeper instead.
    pub keeper_free: Option<u64>,
}
