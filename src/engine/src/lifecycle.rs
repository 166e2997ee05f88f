//! The state machine. A command walks a ladder of stages, and a failed one walks back.
//!
//! ```text
//!                      Running
//!               drain   |   ^   open
//!                       Locked <-------+
//!            copy_out   |              |
//!                       Saved ---------+ copy_in
//!               unmap   |              |
//!                      Released -------+
//!              shrink   |   ^   grow
//!                       Shrunk
//!         driver_lock   |   ^   driver_unlock
//!                    DriverLocked
//!   driver_checkpoint   |   ^   driver_restore
//!                    Checkpointed
//! ```

use crate::{
    Cause, Config, DRIVER_IMAGE, Error, Gate, KeepImage, Memory, Outcome, Phase, Report, Snapshot,
    State, obstacles, placement,
    progress::Progress,
    quiesce::{Closed, quiesce},
    shrink::Shrunk,
    stash::Stash,
};
use gpuckpt_image::Room;
use parking_lot::Mutex;
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

/// `auto` keeps an image only if this share of the memory limit is still available beside it.
const SPARE_SHARE: u64 = 4;

/// What a controller can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Leave the GPU, from any state.
    Suspend {
        /// Release the memory, but skip the driver's checkpoint.
        keep_context: bool,
    },
    /// Run again, from any state.
    Resume,
    /// The driver's API: from running to locked.
    Lock,
    /// The driver's API: from locked to suspended.
    Checkpoint,
    /// The driver's API: from suspended to locked.
    Restore,
    /// The driver's API: from locked to running.
    Unlock,
}

/// Overrides of the [`Config`] for one command.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// How long to wait for the application's GPU work to end.
    pub timeout: Option<Duration>,
    /// Go ahead although an RDMA device is open.
    pub ignore_rdma: bool,
}

/// Where a walk goes, and how.
#[derive(Clone, Copy)]
struct Trip {
    target: Stage,
    timeout: Duration,
    ignore_rdma: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    #[default]
    Running,
    /// The application is at rest. The device holds the memory.
    Locked,
    /// The image holds the memory. Any part of it may be mapped, with any contents.
    Saved,
    /// None of it is mapped.
    Released,
    Shrunk,
    DriverLocked,
    Checkpointed,
}

impl Stage {
    fn state(self) -> State {
        match self {
            Self::Running => State::Running,
            Self::Locked => State::Locked,
            _ => State::Suspended,
        }
    }

    /// The step that leads towards `target`, and the stage that it reaches.
    fn step_towards(self, target: Self) -> Option<(Phase, Self)> {
        Some(match (self, target > self) {
            _ if self == target => return None,
            (Self::Running, _) => (Phase::Drain, Self::Locked),
            (Self::Locked, true) => (Phase::CopyOut, Self::Saved),
            (Self::Saved, true) => (Phase::Unmap, Self::Released),
            (Self::Released, true) => (Phase::Shrink, Self::Shrunk),
            (Self::Shrunk, true) => (Phase::DriverLock, Self::DriverLocked),
            (Self::DriverLocked, true) => (Phase::DriverCheckpoint, Self::Checkpointed),
            (Self::Checkpointed, _) => (Phase::DriverRestore, Self::DriverLocked),
            (Self::DriverLocked, false) => (Phase::DriverUnlock, Self::Shrunk),
            (Self::Shrunk, false) => (Phase::Grow, Self::Released),
            (Self::Saved | Self::Released, false) => (Phase::CopyIn, Self::Locked),
            (Self::Locked, false) => (Phase::Open, Self::Running),
        })
    }

    /// Where `command` leads from here, if it applies.
    fn target(self, command: Command) -> Option<Self> {
        match (command, self.state()) {
            (Command::Suspend { keep_context: true }, _) => Some(self.max(Self::Released)),
            (Command::Suspend { .. }, _) | (Command::Checkpoint, State::Locked) => {
                Some(Self::Checkpointed)
            }
            (Command::Resume, _) | (Command::Unlock, State::Locked) => Some(Self::Running),
            (Command::Lock, State::Running) | (Command::Restore, State::Suspended) => {
                Some(Self::Locked)
            }
            _ => None,
        }
    }
}

/// What changes as the ladder is walked.
#[derive(Default)]
struct Machine {
    stage: Stage,
    closed: Option<Closed>,
    stash: Stash,
    shrunk: Shrunk,
}

/// Suspends and resumes the process.
pub struct Lifecycle {
    memory: &'static Memory,
    gate: &'static dyn Gate,
    config: Config,
    machine: Mutex<Machine>,
    progress: Progress,
}

impl Lifecycle {
    /// Starts out running.
    pub fn new(memory: &'static Memory, gate: &'static dyn Gate, config: Config) -> Self {
        Self { memory, gate, config, machine: Mutex::default(), progress: Progress::default() }
    }

    /// What is going on. It does not wait for a command.
    pub fn snapshot(&self) -> Snapshot {
        self.progress.read()
    }

    /// Carries out a command, after any that is under way.
    ///
    /// This changes the calling thread's affinity, so the thread must be gpuckpt's own.
    pub fn run(&self, command: Command, options: Options) -> Result<Snapshot, Error> {
        let machine = &mut *self.machine.lock();
        let _span = tracing::info_span!("command", ?command).entered();
        let origin = machine.stage;
        let refuse = |cause| Error {
            phase: Phase::Check,
            cause,
            outcome: Outcome::Unharmed(origin.state()),
        };
        let target = origin.target(command).ok_or_else(|| refuse(Cause::WrongState))?;
        let trip = Trip {
            target,
            timeout: options.timeout.unwrap_or(self.config.timeout),
            ignore_rdma: options.ignore_rdma || self.config.ignore_rdma,
        };
        let checked = if target > origin.max(Stage::Locked) { self.check(trip) } else { Ok(()) };
        let result = checked.map_err(refuse).and_then(|()| self.travel(machine, trip));
        if machine.stage <= Stage::Locked && origin.max(target) > Stage::Locked {
            self.keep_or_free_images(machine);
        }
        self.publish(machine, origin, &result);
        result.map(|_| self.snapshot())
    }

    fn check(&self, trip: Trip) -> Result<(), Cause> {
        let checkpoint = trip.target == Stage::Checkpointed;
        if checkpoint && !self.memory.driver.can_checkpoint() {
            return Err(Cause::OldDriver);
        }
        Ok(obstacles::check(self.memory, checkpoint, trip.ignore_rdma)?)
    }

    /// Goes to the target, or back to where it started.
    fn travel(&self, machine: &mut Machine, trip: Trip) -> Result<Report, Error> {
        let origin = machine.stage;
        if trip.target != origin {
            placement::use_all_cores_of_the_process();
            let state = if trip.target > origin { State::Suspending } else { State::Resuming };
            self.progress.update(|now| now.state = state);
            self.progress.copied_bytes.store(0, Relaxed);
        }
        self.walk(machine, trip).map_err(|(phase, cause)| {
            // `Saved` is no stage to return to: the way there from further on is `copy_in`.
            let target = if origin == Stage::Saved { machine.stage } else { origin };
            let undo = self.walk(machine, Trip { target, ..trip }).err();
            if let Some((phase, cause)) = &undo {
                tracing::error!("while undoing, {phase} failed too: {cause}");
            }
            let failed = [Some(phase), undo.map(|(phase, _)| phase)];
            let outcome = if failed.contains(&Some(Phase::DriverRestore)) {
                Outcome::Harmed
            } else {
                Outcome::Unharmed(machine.stage.state())
            };
            Error { phase, cause, outcome }
        })
    }

    fn walk(&self, machine: &mut Machine, trip: Trip) -> Result<Report, (Phase, Cause)> {
        let mut phases = Vec::new();
        while let Some((phase, next)) = machine.stage.step_towards(trip.target) {
            let _span = tracing::info_span!("phase", name = phase.name()).entered();
            self.progress.update(|now| now.phase = Some(phase));
            let start = Instant::now();
            catch_unwind(AssertUnwindSafe(|| self.step(machine, phase, trip)))
                .unwrap_or(Err(Cause::Panic))
                .map_err(|cause| (phase, cause))?;
            machine.stage = next;
            phases.push((phase, start.elapsed()));
        }
        Ok(Report { bytes: machine.stash.image_bytes(), streams: machine.stash.streams(), phases })
    }

    fn step(&self, machine: &mut Machine, phase: Phase, trip: Trip) -> Result<(), Cause> {
        let (memory, driver, copied) =
            (self.memory, self.memory.driver, &self.progress.copied_bytes);
        match phase {
            Phase::Check => self.check(trip)?,
            Phase::Drain => machine.closed = Some(quiesce(memory, self.gate, trip.timeout)?),
            Phase::CopyOut => {
                // The application ran on between the first check and the drain.
                self.check(trip)?;
                machine.stash.save(memory, &self.config, copied)?;
            }
            Phase::Unmap => machine.stash.unmap(driver)?,
            Phase::Shrink => machine.shrunk.shrink(memory),
            Phase::DriverLock => driver.lock_process(trip.timeout)?,
            Phase::DriverCheckpoint => {
                let thread = driver.checkpoint_thread().unwrap_or_default();
                DRIVER_IMAGE.during(thread, || driver.checkpoint_process())?;
            }
            Phase::DriverRestore => driver.restore_process()?,
            Phase::DriverUnlock => driver.unlock_process()?,
            Phase::Grow => machine.shrunk.grow(driver)?,
            Phase::CopyIn => {
                copied.store(0, Relaxed);
                machine.stage = Stage::Saved;
                machine.stash.restore(driver, copied)?;
            }
            Phase::Open => machine.closed = None,
        }
        Ok(())
    }

    fn keep_or_free_images(&self, machine: &mut Machine) {
        let has_room =
            || Room::measure().is_some_and(|room| room.available >= room.limit / SPARE_SHARE);
        let auto = self.config.keep_image == KeepImage::Auto;
        let keep = self.config.keep_image == KeepImage::Always || (auto && has_room());
        DRIVER_IMAGE.tidy(keep, auto);
        if !keep {
            machine.stash.give_back();
        } else if auto {
            machine.stash.make_reclaimable();
        }
    }

    fn publish(&self, machine: &Machine, origin: Stage, result: &Result<Report, Error>) {
        self.progress.update(|now| {
            now.state = machine.stage.state();
            now.settled = now.state;
            now.phase = None;
            now.checkpointed = machine.stage == Stage::Checkpointed;
            now.harmed |= result.as_ref().is_err_and(|error| error.outcome == Outcome::Harmed);
            now.harmed &= now.checkpointed;
            now.image_bytes = machine.stash.image_bytes();
            now.last_error = result.as_ref().err().map(Error::to_string);
            match (result, origin > Stage::Locked, machine.stage > Stage::Locked) {
                (Ok(report), false, true) => now.last_suspend = Some(report.clone()),
                (Ok(report), true, false) => {
                    now.last_resume = Some(report.clone());
                    now.cycles += 1;
                }
                _ => {}
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::{Phase::*, *};

    fn path(mut stage: Stage, command: Command) -> Option<Vec<Phase>> {
        let target = stage.target(command)?;
        let step = || {
            let (phase, next) = stage.step_towards(target)?;
            stage = next;
            Some(phase)
        };
        Some(std::iter::from_fn(step).collect())
    }

    const SUSPEND: Command = Command::Suspend { keep_context: false };
    const KEEP_CONTEXT: Command = Command::Suspend { keep_context: true };

    #[test]
    fn a_cycle_takes_each_step_in_order() {
        let (out, back) =
            (path(Stage::Running, SUSPEND), path(Stage::Checkpointed, Command::Resume));
        assert_eq!(out.unwrap(), [Drain, CopyOut, Unmap, Shrink, DriverLock, DriverCheckpoint]);
        assert_eq!(back.unwrap(), [DriverRestore, DriverUnlock, Grow, CopyIn, Open]);
    }

    #[test]
    fn a_second_suspend_only_ever_goes_further() {
        assert_eq!(path(Stage::Released, SUSPEND).unwrap(), [Shrink, DriverLock, DriverCheckpoint]);
        assert_eq!(path(Stage::Checkpointed, KEEP_CONTEXT).unwrap(), []);
    }

    #[test]
    fn a_half_restored_device_is_never_saved_over_the_image() {
        assert_eq!(path(Stage::Saved, KEEP_CONTEXT).unwrap(), [Unmap]);
        assert_eq!(path(Stage::Saved, Command::Unlock), None);
    }
}
