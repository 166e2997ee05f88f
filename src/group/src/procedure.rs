//! The way down and the way up. Each undoes the other.

use crate::{
    Local, Survey,
    drain::drain,
    group::{Group, Takes},
    room::{self, Fit},
};
use gpuckpt_control::{Failure, Mark, Needs, Request, Resume, Status, Step};
use std::{
    thread,
    time::{Duration, Instant},
};

/// How often a full GPU is tried again.
const RETRY: Duration = Duration::from_millis(200);

/// Carries `request` out on the processes `pids`, which are in order, and returns their states.
pub fn carry_out(
    request: &Request,
    pids: &[u32],
    local: Option<Local>,
    survey: Survey,
) -> Result<Vec<Status>, Failure> {
    let mut procedure = Procedure::new(survey);
    let joined = pids.iter().try_for_each(|&pid| procedure.group.join(request, pid, pids, local));
    let result = joined.and_then(|()| match request {
        Request::Resume(Resume { device_map, .. }) | Request::Restore { device_map } => {
            procedure.up(device_map).inspect_err(|_| procedure.undo(Procedure::leave_the_gpu))
        }
        Request::Unlock => procedure.up(&[]),
        _ => procedure.down().inspect_err(|_| procedure.undo(|this| this.up(&[]))),
    });
    procedure.group.leave(result)
}

/// Repeats a command for as long as `wait` while it finds no room.
pub fn with_room<T>(
    wait: Duration,
    command: impl Fn() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let start = Instant::now();
    loop {
        match command() {
            Err(failure) if failure.is_for_lack_of_room() && start.elapsed() < wait => {
                thread::sleep(RETRY)
            }
            result => return result,
        }
    }
}

pub(crate) struct Procedure<L> {
    pub group: Group<L>,
    pub survey: Survey,
    /// Whether the checks have passed, so that a failure has something to undo.
    moved: bool,
}

impl<L: Takes> Procedure<L> {
    pub fn new(survey: Survey) -> Self {
        Self { group: Group::new(), survey, moved: false }
    }

    pub fn undo(&mut self, back: impl FnOnce(&mut Self) -> Result<(), Failure>) {
        self.group.forgiving = true;
        // Whatever comes of this, the states at the end tell.
        let _ = self.moved.then(|| back(self));
    }

    fn down(&mut self) -> Result<(), Failure> {
        self.bring_to_rest().and_then(|_| self.leave_the_gpu())
    }

    /// Returns what the rest of the way down needs.
    pub fn bring_to_rest(&mut self) -> Result<Vec<Needs>, Failure> {
        let timeout = room::timeout(&self.check_down()?);
        drain(&mut self.group, timeout)?;
        // The applications ran on between the first check and the drain.
        self.check_down()
    }

    fn check_down(&mut self) -> Result<Vec<Needs>, Failure> {
        let needs = Vec::from_iter(self.group.check(&Step::CheckDown)?.into_values());
        room::check_host(&needs).map(|()| needs)
    }

    pub fn leave_the_gpu(&mut self) -> Result<(), Failure> {
        self.down_to(Mark::Checkpointed)
    }

    /// Every byte is saved before any is released, and borrowers let go before owners do.
    pub fn down_to(&mut self, end: Mark) -> Result<(), Failure> {
        self.moved = true;
        [Mark::Copied, Mark::Detached, end]
            .into_iter()
            .try_for_each(|to| self.group.all(&Step::Down { to }))
    }

    /// No copy takes room from another's restore, and no gate opens before all memory is shared again.
    pub fn up(&mut self, wishes: &[[String; 2]]) -> Result<(), Failure> {
        let device_map = room::claim_gpus(&mut self.group, wishes, self.survey)?;
        let fit = Fit::measure(&mut self.group, device_map, self.survey)?;
        fit.check()?;
        self.restore(&fit, false)?;
        self.up_through(&[Mark::Detached, Mark::Copied, Mark::Running])
    }

    /// Has the driver restore the members, while keepers use the room that it leaves. With `fill`,
    /// the members then use up that room themselves.
    pub fn restore(&mut self, fit: &Fit, fill: bool) -> Result<(), Failure> {
        self.moved = true;
        let (to, spare) = (Mark::Released, fit.spare());
        let step = |pid| {
            let spare = spare.get(&pid).cloned().unwrap_or_default();
            Step::Up { to, device_map: fit.device_map.clone(), spare, fill }
        };
        self.group.each(step).map(drop)
    }

    pub fn up_through(&mut self, marks: &[Mark]) -> Result<(), Failure> {
        marks.iter().try_for_each(|&to| self.group.all(&Step::up(to)))
    }
}
