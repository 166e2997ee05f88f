//! The way down and the way up. Each undoes the other.

use crate::{
    ListGpus, Local,
    admission::{Admission, Fit, timeout},
    drain::drain,
    group::{Group, Takes},
};
use gpuckpt_protocol::{Barrier, Failure, Needs, Request, Resume, Status, Step};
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
    list_gpus: ListGpus,
) -> Result<Vec<Status>, Failure> {
    let mut procedure = Procedure::new(list_gpus);
    let joined = pids.iter().try_for_each(|&pid| procedure.group.join(request, pid, pids, local));
    let result = joined.and_then(|()| procedure.run(request));
    procedure.group.leave(result)
}

/// Repeats a request for as long as `wait` while it finds no room.
pub fn with_room<T>(
    request: &Request,
    wait: Duration,
    command: impl Fn(&Request) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let (start, mut result) = (Instant::now(), command(request));
    while result.as_ref().is_err_and(Failure::is_for_lack_of_room) && start.elapsed() < wait {
        thread::sleep(RETRY);
        result = command(&request.retried());
    }
    result
}

pub(crate) struct Procedure<L> {
    pub group: Group<L>,
    pub admission: Admission,
    /// Whether the checks have passed, so that a failure has something to undo.
    has_moved: bool,
    is_retry: bool,
}

impl<L: Takes> Procedure<L> {
    pub fn new(list_gpus: ListGpus) -> Self {
        Self {
            group: Group::new(),
            admission: Admission { list_gpus },
            has_moved: false,
            is_retry: false,
        }
    }

    /// Takes the members that have joined through `request`, or back after a failure.
    pub fn run(&mut self, request: &Request) -> Result<(), Failure> {
        self.is_retry = matches!(request, Request::Resume(Resume { is_retry: true, .. }));
        match request {
            Request::Resume(Resume { device_map, .. }) | Request::Restore { device_map } => {
                self.up(device_map).inspect_err(|_| self.undo(Self::leave_the_gpu))
            }
            Request::Unlock => self.up(&[]),
            _ => self.down().inspect_err(|_| self.undo(|this| this.up(&[]))),
        }
    }

    /// Goes `back` after a failure. A member that fails again drops out, and the others go on.
    pub fn undo(&mut self, back: impl FnOnce(&mut Self) -> Result<(), Failure>) {
        self.group.forgiving = true;
        if self.has_moved {
            // The states at the end tell how far this has come.
            let _ = back(self);
        }
    }

    fn down(&mut self) -> Result<(), Failure> {
        self.bring_to_rest().and_then(|_| self.down_to(Barrier::Checkpointed, true))
    }

    /// Returns what the rest of the way down needs.
    pub fn bring_to_rest(&mut self) -> Result<Vec<Needs>, Failure> {
        let early = self.admission.check_host(&mut self.group)?;
        drain(&mut self.group, timeout(&early))?;
        // The applications ran on between the first check and the drain.
        self.admission.reserve_host(&mut self.group, &early)
    }

    pub fn leave_the_gpu(&mut self) -> Result<(), Failure> {
        self.down_to(Barrier::Checkpointed, false)
    }

    /// Takes members that are at rest down to `end`, barrier by barrier.
    pub fn down_to(&mut self, end: Barrier, waits_for_resumes: bool) -> Result<(), Failure> {
        self.has_moved = true;
        Barrier::down_to(end)
            .try_for_each(|to| self.group.all(&Step::Down { to, waits_for_resumes }))
    }

    /// Takes the locks on the GPUs, checks the room there, and brings the members back.
    pub fn up(&mut self, requested_map: &[[String; 2]]) -> Result<(), Failure> {
        let device_map = self.admission.lock_gpus(&mut self.group, requested_map, self.is_retry)?;
        let fit = self.admission.measure_gpus(&mut self.group, device_map)?;
        fit.check()?;
        self.restore(&fit, false)?;
        self.up_to_running()
    }

    /// Has the driver restore the members, while keepers use the room that it leaves. With `fill`,
    /// the members then use up that room themselves.
    pub fn restore(&mut self, fit: &Fit, fill: bool) -> Result<(), Failure> {
        self.has_moved = true;
        let to = Barrier::first_up();
        let spare = fit.spare();
        let step = |pid| {
            let spare = spare.get(&pid).cloned().unwrap_or_default();
            Step::Up { to, device_map: fit.device_map.clone(), spare, fill }
        };
        self.group.each(step).map(drop)
    }

    /// Takes the members the rest of the way, after [`Self::restore`].
    pub fn up_to_running(&mut self) -> Result<(), Failure> {
        Barrier::up_from(Barrier::first_up()).try_for_each(|to| self.group.all(&Step::up(to)))
    }
}
