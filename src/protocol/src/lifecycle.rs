//! The lifecycle: the steps that take a process off its GPU, their inverses, and the barriers.
//!
//! The coordinator takes its barriers from [`LIFECYCLE`], and each member its steps. A suspend goes
//! down the table and a resume goes up. After a failure the coordinator turns back, and
//! [`Route`](crate::Route) says where a member goes that is left alone.

use crate::{Phase, State};
use serde::{Deserialize, Serialize};

/// The steps, in the order of a suspend.
#[rustfmt::skip]
const LIFECYCLE: [Row; 7] = {
    use {Barrier as B, Phase::*, Stage::*};
    [
        //  step down         reaches       barrier after it   its inverse          barrier after that
        row(Drain,            Locked,       None,              Some(Open),          Some(B::Running)),
        row(CopyOut,          Copied,       Some(B::Copied),   None,                None),
        row(Detach,           Detached,     Some(B::Detached), Some(Attach),        Some(B::Copied)),
        row(Unmap,            Released,     None,              Some(CopyIn),        Some(B::Detached)),
        row(Shrink,           Shrunk,       None,              Some(Grow),          Some(B::Released)),
        row(DriverLock,       DriverLocked, None,              Some(DriverUnlock),  None),
        row(DriverCheckpoint, Checkpointed, None,              Some(DriverRestore), None),
    ]
};
// Why the members wait for each other:
// - The drain has rounds of its own, which end only once all members are at rest.
// - After `CopyOut`: every byte is saved before any is released.
// - After `Detach`: borrowers let go of shared memory before its owner does.
// - After `Grow`: no member's copy takes the room of another's driver restore.
// - After `CopyIn`: an owner has its memory back before a borrower maps it.
// - After `Attach`: no gate opens before all memory is shared again.

struct Row {
    down: Phase,
    reaches: Stage,
    barrier_down: Option<Barrier>,
    up: Option<Phase>,
    barrier_up: Option<Barrier>,
}

const fn row(
    down: Phase,
    reaches: Stage,
    barrier_down: Option<Barrier>,
    up: Option<Phase>,
    barrier_up: Option<Barrier>,
) -> Row {
    Row { down, reaches, barrier_down, up, barrier_up }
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
    /// The state that users see.
    pub fn state(self) -> State {
        match self {
            Self::Running => State::Running,
            Self::Locked => State::Locked,
            _ => State::Suspended,
        }
    }

    /// Whether a command only ends here when it fails.
    pub(crate) fn is_passing(self) -> bool {
        Self::Locked < self && self < Self::Released
    }

    /// The step that leads towards `target`, and the stage that it reaches. The way back from
    /// `Copied` needs no step of its own.
    pub fn step_towards(self, target: Self) -> Option<(Option<Phase>, Self)> {
        if target == self {
            return None;
        }
        if target > self {
            let row = LIFECYCLE.iter().find(|row| row.reaches > self)?;
            return Some((Some(row.down), row.reaches));
        }
        let row = LIFECYCLE.iter().find(|row| row.reaches >= self)?;
        let above = LIFECYCLE.iter().rfind(|row| row.reaches < self);
        Some((row.up, above.map_or(Self::Running, |row| row.reaches)))
    }
}

/// A point that all processes reach before any goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Barrier {
    /// The gate is open.
    Running,
    /// The device and the image both hold the memory.
    Copied,
    /// Borrowed memory is not mapped.
    Detached,
    /// The process has its contexts, and none of its device memory but what a swap fills early.
    Released,
    /// It holds nothing.
    Checkpointed,
}

impl Barrier {
    /// The stage in which a member waits at this barrier, unless its route ends earlier.
    pub fn stage(self) -> Stage {
        match self {
            Self::Running => Stage::Running,
            Self::Copied => Stage::Copied,
            Self::Detached => Stage::Detached,
            Self::Released => Stage::Released,
            Self::Checkpointed => Stage::Checkpointed,
        }
    }

    /// The barriers on the way down to `end`, with that as the last.
    pub fn down_to(end: Self) -> impl Iterator<Item = Self> {
        let all = LIFECYCLE.iter().filter_map(|row| row.barrier_down);
        all.filter(move |barrier| barrier.stage() < end.stage()).chain([end])
    }

    /// The first barrier of a resume, at which the driver's restore is over.
    pub fn first_up() -> Self {
        Self::up_from(Self::Checkpointed).next().unwrap_or(Self::Running)
    }

    /// The barriers that follow `start` on the way up.
    pub fn up_from(start: Self) -> impl Iterator<Item = Self> {
        let all = LIFECYCLE.iter().rev().filter_map(|row| row.barrier_up);
        all.filter(move |barrier| barrier.stage() < start.stage())
    }
}

#[cfg(test)]
mod tests {
    use super::{Barrier::*, *};

    #[test]
    fn the_barriers_are_those_that_earlier_releases_wait_at() {
        assert!(Barrier::down_to(Checkpointed).eq([Copied, Detached, Checkpointed]));
        assert!(Barrier::down_to(Released).eq([Copied, Detached, Released]));
        assert!(Barrier::up_from(Checkpointed).eq([Released, Detached, Copied, Running]));
    }

    #[test]
    fn each_barrier_is_at_the_stage_that_its_step_reaches() {
        let mut above = Stage::Running;
        for row in LIFECYCLE {
            assert!(above < row.reaches);
            assert!(row.barrier_down.is_none_or(|barrier| barrier.stage() == row.reaches));
            assert!(row.barrier_up.is_none_or(|barrier| barrier.stage() == above));
            above = row.reaches;
        }
    }
}
