//! The ladder of stages. A command walks along it, and a failed one walks back.
//!
//! ```text
//!                      Running
//!               drain   |   ^   open
//!                       Locked
//!            copy_out   |   ^
//!                       Copied
//!              detach   |   ^   attach       (Detaching, in between)
//!                      Detached
//!               unmap   |   ^   copy_in      (Unmapping, in between)
//!                      Released
//!              shrink   |   ^   grow
//!                       Shrunk
//!         driver_lock   |   ^   driver_unlock
//!                    DriverLocked
//!   driver_checkpoint   |   ^   driver_restore
//!                    Checkpointed
//! ```

use crate::{Phase, State};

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
    /// The same, but the memory leaves too, so that the driver can do the rest without our threads.
    HandOver,
    /// The driver's API: from locked to suspended.
    Checkpoint,
    /// The driver's API: from suspended to locked.
    Restore,
    /// The driver's API: from locked to running.
    Unlock,
}

/// How far a process has left the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The application may be at work.
    #[default]
    Running,
    /// It is at rest.
    Locked,
    /// The device and the image both hold the memory.
    Copied,
    /// Any part of the borrowed memory may be mapped.
    Detaching,
    /// None of it is.
    Detached,
    /// Only the image holds the memory. Any part of it may be mapped, with any contents.
    Unmapping,
    /// None of it is.
    Released,
    /// The contexts are smaller.
    Shrunk,
    /// The driver has locked the process.
    DriverLocked,
    /// The driver has checkpointed it.
    Checkpointed,
}

impl Stage {
    pub(crate) fn state(self) -> State {
        match self {
            Self::Running => State::Running,
            Self::Locked => State::Locked,
            _ => State::Suspended,
        }
    }

    /// Whether a walk only stops here when it fails.
    pub(crate) fn is_passing(self) -> bool {
        Self::Locked < self && self < Self::Released
    }

    /// The step that leads towards `target`, and the stage that it reaches. The way back from
    /// `Copied` needs no step of its own.
    pub(crate) fn step_towards(self, target: Self) -> Option<(Option<Phase>, Self)> {
        use Stage::*;
        let (phase, next) = match (self, target > self) {
            _ if self == target => return None,
            (Running, _) => (Phase::Drain, Locked),
            (Locked, true) => (Phase::CopyOut, Copied),
            (Copied | Detaching, true) => (Phase::Detach, Detached),
            (Detached | Unmapping, true) => (Phase::Unmap, Released),
            (Released, true) => (Phase::Shrink, Shrunk),
            (Shrunk, true) => (Phase::DriverLock, DriverLocked),
            (DriverLocked, true) => (Phase::DriverCheckpoint, Checkpointed),
            (Checkpointed, _) => (Phase::DriverRestore, DriverLocked),
            (DriverLocked, false) => (Phase::DriverUnlock, Shrunk),
            (Shrunk, false) => (Phase::Grow, Released),
            (Unmapping | Released, false) => (Phase::CopyIn, Detached),
            (Detaching | Detached, false) => (Phase::Attach, Copied),
            (Copied, false) => return Some((None, Locked)),
            (Locked, false) => (Phase::Open, Running),
        };
        Some((Some(phase), next))
    }

    /// Where `command` leads from here, if it applies.
    pub(crate) fn goal(self, command: Command) -> Option<Self> {
        let state = if self == Self::DriverLocked { State::Locked } else { self.state() };
        match (command, state) {
            (Command::HandOver, State::Running) => Some(Self::DriverLocked),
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

#[cfg(test)]
mod tests {
    use super::{Phase::*, *};

    fn path(mut stage: Stage, command: Command) -> Option<Vec<Phase>> {
        let goal = stage.goal(command)?;
        let step = || {
            let (phase, next) = stage.step_towards(goal)?;
            stage = next;
            Some(phase)
        };
        Some(std::iter::from_fn(step).flatten().collect())
    }

    const SUSPEND: Command = Command::Suspend { keep_context: false };
    const KEEP_CONTEXT: Command = Command::Suspend { keep_context: true };

    #[test]
    fn a_cycle_takes_each_step_in_order() {
        let (out, back) =
            (path(Stage::Running, SUSPEND), path(Stage::Checkpointed, Command::Resume));
        assert_eq!(
            out.unwrap(),
            [Drain, CopyOut, Detach, Unmap, Shrink, DriverLock, DriverCheckpoint]
        );
        assert_eq!(back.unwrap(), [DriverRestore, DriverUnlock, Grow, CopyIn, Attach, Open]);
    }

    #[test]
    fn a_second_suspend_only_ever_goes_further() {
        assert_eq!(path(Stage::Released, SUSPEND).unwrap(), [Shrink, DriverLock, DriverCheckpoint]);
        assert_eq!(path(Stage::Checkpointed, KEEP_CONTEXT).unwrap(), []);
    }

    #[test]
    fn a_half_restored_device_is_never_saved_over_the_image() {
        assert_eq!(path(Stage::Unmapping, KEEP_CONTEXT).unwrap(), [Unmap]);
        assert_eq!(path(Stage::Unmapping, Command::Unlock), None);
    }

    #[test]
    fn a_device_that_still_holds_the_memory_is_not_filled_again() {
        assert_eq!(path(Stage::Detached, Command::Resume).unwrap(), [Attach, Open]);
    }
}
