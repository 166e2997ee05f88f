//! The way down and the way up. Each undoes the other.

use crate::{Local, Survey, drain::drain, group::Group, room};
use gpuckpt_control::{Failure, Mark, Request, Status, Step};
use std::time::Duration;

/// Carries `request` out on the processes `pids`, which are in order, and returns their states.
pub fn carry_out(
    request: &Request,
    pids: &[u32],
    local: Option<Local>,
    survey: Survey,
) -> Result<Vec<Status>, Failure> {
    let mut procedure = Procedure { group: Group::default(), survey, moved: false };
    let result = procedure.group.join(request, pids, local).and_then(|()| match request {
        Request::Resume { device_map, .. } | Request::Restore { device_map } => {
            procedure.or_back(|this| this.up(device_map), Procedure::leave_the_gpu)
        }
        Request::Unlock => procedure.up(&[]),
        _ => procedure.or_back(Procedure::down, |this| this.up(&[])),
    });
    procedure.group.leave(result)
}

struct Procedure<'a> {
    group: Group<'a>,
    survey: Survey,
    /// Whether the checks have passed, so that a failure has something to undo.
    moved: bool,
}

impl Procedure<'_> {
    fn or_back(
        &mut self,
        there: impl FnOnce(&mut Self) -> Result<(), Failure>,
        back: impl FnOnce(&mut Self) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        there(self).inspect_err(|_| {
            self.group.forgiving = true;
            // Whatever comes of this, the states at the end tell.
            let _ = self.moved.then(|| back(self));
        })
    }

    fn down(&mut self) -> Result<(), Failure> {
        let timeout = self.check_down()?;
        drain(&mut self.group, timeout)?;
        // The applications ran on between the first check and the drain.
        self.check_down()?;
        self.moved = true;
        self.leave_the_gpu()
    }

    fn check_down(&mut self) -> Result<Duration, Failure> {
        let needs = self.group.check(&Step::CheckDown)?;
        room::check_host(&needs).map(|()| room::timeout(&needs))
    }

    /// Every byte is saved before any is released, and borrowers let go before owners do.
    fn leave_the_gpu(&mut self) -> Result<(), Failure> {
        [Mark::Copied, Mark::Detached, Mark::Checkpointed]
            .into_iter()
            .try_for_each(|to| self.group.all(&Step::Down { to }))
    }

    /// No copy takes room from another's restore, and no gate opens before all memory is shared again.
    fn up(&mut self, device_map: &[[String; 2]]) -> Result<(), Failure> {
        let device_map = room::claim_gpus(&mut self.group, device_map, self.survey)?;
        self.moved = true;
        self.group.all(&Step::Up { to: Mark::Released, device_map })?;
        [Mark::Detached, Mark::Copied, Mark::Running]
            .into_iter()
            .try_for_each(|to| self.group.all(&Step::Up { to, device_map: Vec::new() }))
    }
}
