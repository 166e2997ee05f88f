//! What the lifecycle is doing, readable at any time without waiting for it.

use gpuckpt_cuda::{Device, Uuid};
use gpuckpt_protocol::{Phase, State};
use gpuckpt_transfer::Traffic;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The timings of one suspend or resume.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// What gpuckpt moved.
    pub traffic: Traffic,
    /// Each step, in order.
    pub phases: Vec<(Phase, Duration)>,
}

/// What has left one device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Absence {
    /// The memory that gpuckpt has released.
    pub memory_bytes: u64,
    /// Whether some of that needs the link to come back.
    pub lacks_data: bool,
    /// The part of it that does not.
    pub sparse_bytes: u64,
    /// What the driver's restore needs, or the stacks of a context that is kept without them.
    pub context_bytes: u64,
}

/// The lifecycle at one moment.
#[derive(Clone, Debug, Default)]
pub struct LifecycleStatus {
    /// The state.
    pub state: State,
    /// The state before the command that is under way, if one is.
    pub settled: State,
    /// Whether the driver's restore failed and has not succeeded since, or borrowed memory is gone.
    pub harmed: bool,
    /// The step under way.
    pub phase: Option<Phase>,
    /// The bytes that the latest copy has moved.
    pub copied_bytes: u64,
    /// Whether the contexts' stacks are released.
    pub shrunk: bool,
    /// Whether the driver has checkpointed the contexts too.
    pub checkpointed: bool,
    /// Whether the driver has locked the process, and gone no further.
    pub driver_locked: bool,
    /// The files that hold the memory.
    pub image_files: Vec<PathBuf>,
    /// The GPUs that its contexts have left.
    pub gpus: Vec<Uuid>,
    /// What has left each device, as of the latest command's end.
    pub absences: BTreeMap<Device, Absence>,
    /// The memory of each device that the latest suspend found discarded or nearly all zeros.
    pub sparse_bytes: BTreeMap<Device, u64>,
    /// The size of the host image, in use or kept.
    pub image_bytes: u64,
    /// Whether the keeper helped in the latest command that asked it, or why not.
    pub keeper: Option<Result<(), String>>,
    /// How often the memory has left and come back.
    pub cycles: u64,
    /// The latest suspend that succeeded.
    pub last_suspend: Option<Report>,
    /// The latest resume that succeeded.
    pub last_resume: Option<Report>,
    /// The latest command's failure, if it failed.
    pub last_error: Option<String>,
}

#[derive(Default)]
pub(crate) struct Progress {
    status: Mutex<LifecycleStatus>,
    pub copied_bytes: AtomicU64,
}

impl Progress {
    pub fn read(&self) -> LifecycleStatus {
        LifecycleStatus {
            copied_bytes: self.copied_bytes.load(Relaxed),
            ..self.status.lock().clone()
        }
    }

    pub fn update(&self, change: impl FnOnce(&mut LifecycleStatus)) {
        change(&mut self.status.lock());
    }
}
