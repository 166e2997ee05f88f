//! What lasts from one command to the next.

pub(crate) mod driver_lock;
pub(crate) mod machine;
pub(crate) mod needs;
pub(crate) mod ownership;
pub(crate) mod quiesce;
pub(crate) mod session;
pub(crate) mod shrink;
pub(crate) mod tidy;

use crate::{
    Cause, Config, Error, Gate, LifecycleStatus, Memory, Session, lifecycle::machine::Machine,
    progress::Progress,
};
use gpuckpt_cuda::ProcessState;
use gpuckpt_protocol::{Command, Phase, Stage};
use gpuckpt_transfer::{
    Keeper,
    timeline::{self, Track},
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    time::Duration,
};

/// What a command sets beside the [`Config`].
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// How long to wait for another command, and for the application's GPU work to end.
    pub timeout: Option<Duration>,
    /// Go ahead although an RDMA device is open.
    pub ignore_rdma: bool,
    /// Drop the marked memory.
    pub discard: bool,
    /// Record a [`timeline`].
    pub trace: bool,
    /// The processes that carry the command out together.
    pub party: Vec<u32>,
    /// The folder that the image goes to, or has been moved to.
    pub folder: Option<PathBuf>,
    /// Whether the files in that folder end with the cycle.
    pub unlinks_files: bool,
    /// The millionths of the memory that may stay on each GPU while its contexts do, by UUID.
    pub keep: BTreeMap<String, u64>,
}

/// Suspends and resumes the process.
pub struct Lifecycle {
    pub(crate) memory: &'static Memory,
    pub(crate) gate: &'static dyn Gate,
    pub(crate) keeper: Option<&'static dyn Keeper>,
    pub(crate) config: Config,
    /// Asked while the driver still answers.
    pub(crate) takes_device_maps: bool,
    pub(crate) progress: Progress,
    pub(crate) machine: Mutex<Machine>,
    /// Held while the image is being unpinned behind the application's back.
    pub(crate) may_unpin: Mutex<bool>,
}

impl Lifecycle {
    /// Starts out running.
    pub fn new(
        memory: &'static Memory,
        gate: &'static dyn Gate,
        keeper: Option<&'static dyn Keeper>,
        config: Config,
    ) -> Self {
        let (machine, may_unpin) = (Mutex::default(), Mutex::new(true));
        let takes_device_maps = memory.driver.takes_device_maps();
        Self {
            memory,
            gate,
            keeper,
            config,
            takes_device_maps,
            machine,
            may_unpin,
            progress: Progress::default(),
        }
    }

    /// What is going on. It does not wait for a command.
    pub fn status(&self) -> LifecycleStatus {
        self.progress.read()
    }

    /// Keeps the latest command's failure for [`Self::status`].
    pub fn set_last_error(&self, error: Option<String>) {
        self.progress.update(|now| now.last_error = error);
    }

    /// Takes the process for a command, after any that is under way.
    ///
    /// A session changes its thread's affinity, so the thread must be gpuckpt's own.
    pub fn join(&'static self, command: Command, options: Options) -> Result<Session, Error> {
        let timeout = options.timeout.unwrap_or(self.config.timeout);
        let mut machine = self
            .machine
            .try_lock_for(timeout)
            .ok_or(Error { phase: Phase::Check, cause: Cause::Busy(timeout) })?;
        let goal = self.guarded(Phase::Check, || {
            self.follow_the_driver(&mut machine)?;
            machine.recover(self.memory)?;
            machine.stage.goal(command).ok_or(Cause::WrongState)
        });
        let goal = goal.inspect_err(|_| self.progress.update(|now| now.phase = None))?;
        // What is in the image was chosen for the party that began the cycle.
        if machine.stage <= Stage::Locked {
            self.memory.loans.set_party(options.party.clone());
        }
        timeline::restart(options.trace);
        // CRIU's plugin hands over, and CRIU could not save an image that is shared.
        let keeper = self.keeper.filter(|_| command != Command::HandOver);
        Ok(Session::new(self, machine, goal, options, keeper))
    }

    /// Runs a phase where `status` and the log show it, and turns a panic into its failure.
    pub(crate) fn guarded<T>(
        &self,
        phase: Phase,
        work: impl FnOnce() -> Result<T, Cause>,
    ) -> Result<T, Error> {
        self.progress.update(|now| now.phase = Some(phase));
        let name: &str = phase.into();
        let _span = tracing::info_span!("phase", name).entered();
        let _event = timeline::begin(Track::Phases, name, 0);
        let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Cause::Panic));
        result.map_err(|cause| Error { phase, cause })
    }

    /// Picks up from where an outside caller of the driver's checkpoint API has left the process.
    fn follow_the_driver(&self, machine: &mut Machine) -> Result<(), Cause> {
        machine.trial_lock.lift(self.memory.driver)?;
        let ours = machine.stage >= Stage::DriverLocked;
        machine.stage = match self.memory.driver.own_process().state() {
            Ok(ProcessState::LOCKED | ProcessState::CHECKPOINTED) if !ours => {
                return Err(Cause::HeldByDriver);
            }
            Ok(ProcessState::CHECKPOINTING | ProcessState::RESTORING) => {
                return Err(Cause::HeldByDriver);
            }
            Ok(ProcessState::RUNNING) if ours => Stage::Shrunk,
            Ok(ProcessState::LOCKED) => Stage::DriverLocked,
            Ok(ProcessState::CHECKPOINTED) => Stage::Checkpointed,
            _ => machine.stage,
        };
        Ok(())
    }
}
