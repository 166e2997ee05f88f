//! The part of the lifecycle that one command covers in one process.

use crate::{Stage, State};

/// What a controller can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Leave the GPU, from any state.
    Suspend {
        /// Release the memory, but skip the driver's checkpoint.
        keep_context: bool,
    },
    /// The same with the contexts kept, but without their stacks.
    Shrink,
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

impl Stage {
    /// Where `command` leads from here, if it applies.
    pub fn goal(self, command: Command) -> Option<Self> {
        let state = if self == Self::DriverLocked { State::Locked } else { self.state() };
        match (command, state) {
            (Command::HandOver, State::Running) => Some(Self::DriverLocked),
            (Command::Suspend { keep_context: true }, _) => Some(self.max(Self::Released)),
            (Command::Shrink, _) => Some(self.max(Self::Shrunk)),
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

/// A command's start and its goal. However the command ends, the process is to be left at one of them.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The end that is nearer to running.
    pub near: Stage,
    /// The other end.
    pub far: Stage,
}

impl Route {
    /// A process that an earlier failure has left between two ends counts as released.
    pub fn new(origin: Stage, goal: Stage) -> Self {
        let start = if origin.is_passing() { Stage::Released } else { origin };
        Self { near: start.min(goal), far: start.max(goal) }
    }

    /// Whether `stage` is one of the two ends.
    pub fn ends_at(self, stage: Stage) -> bool {
        stage == self.near || stage == self.far
    }

    /// The ends to try in turn, for a process that is left alone at `stage`. It prefers the end at
    /// which its memory already is.
    pub fn ends_to_try(self, stage: Stage) -> Vec<Stage> {
        let Self { near, far } = self;
        // Those that share its memory do this at the same time, and can bar one way and then the other.
        if stage <= Stage::Detached { vec![near, far, near, far] } else { vec![far, near] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Phase::{self, *};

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
        assert_eq!(path(Stage::Released, Command::Shrink).unwrap(), [Shrink]);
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
