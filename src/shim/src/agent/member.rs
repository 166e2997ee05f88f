//! This process's part in a command: it turns a coordinator's steps into the engine's.

use crate::{
    agent::{
        commander::Commander, daemon::LINK, hand_over, report, room::HeldRoom,
        spare_descriptors::Lease, wake,
    },
    callbacks::{self, Due, Suspension},
    gate::{
        alarm::{self, Alarm, Way},
        polling,
    },
    runtime::Runtime,
    settings,
};
use gpuckpt_cuda::{GpuPair, Uuid};
use gpuckpt_engine::{Error, LifecycleStatus, Options, Session, Spare};
use gpuckpt_host::locks::make_runtime_folder_above;
use gpuckpt_protocol::{
    Barrier, Command, Failure, Needs, Reply, Request, Resume, Stage, State, Status, Step, Suspend,
};
use std::time::Duration;

/// What a command that the process gives itself sets beside its request.
#[derive(Default)]
pub struct Terms<'a> {
    /// For a process that suspends itself.
    pub way: Option<Way>,
    /// For a command that nobody has asked for. It is called once no other holds the process.
    pub wanted: Option<&'a dyn Fn() -> bool>,
}

/// If this is dropped before it has left, the process finishes the command by itself.
pub struct Member {
    runtime: &'static Runtime,
    commander: &'static dyn Commander,
    /// `None` once it has left.
    session: Option<Session>,
    /// It comes after the session, and so is dropped after that has settled.
    room: HeldRoom,
    descriptors: Option<Lease>,
    hands_over: bool,
    checks_host: bool,
    checks_gpus: bool,
    /// That of a process that was suspended already, which a failed command leaves it with.
    earlier_alarm: Option<Alarm>,
    is_unasked: bool,
    /// Whether the latest drain has found the application at work.
    is_at_work: bool,
    /// What to tell the application's callbacks, until they have been called.
    suspension: Option<Suspension>,
}

impl Member {
    pub fn join(
        runtime: &'static Runtime,
        commander: &'static dyn Commander,
        request: &Request,
        party: Vec<u32>,
        terms: &Terms,
    ) -> Result<Self, Failure> {
        let (descriptors, members) = (Lease::new(), party.len());
        let mut options = Options { party, ..Options::default() };
        let (command, timeout_ms) = match *request {
            Request::Suspend(Suspend {
                keep_context,
                timeout_ms,
                ignore_rdma,
                discard,
                trace,
                spill,
                shrink,
                ref to,
                ref keep,
                ..
            }) => {
                let unlinks_files = spill && to.is_none();
                let folder = to.clone().or(spill.then(|| settings::get().spill_dir.clone()));
                let keep = keep.clone();
                options =
                    Options { ignore_rdma, discard, trace, folder, unlinks_files, keep, ..options };
                let command = match keep_context && shrink {
                    true => Command::Shrink,
                    false => Command::Suspend { keep_context },
                };
                (command, timeout_ms)
            }
            Request::Resume(Resume { timeout_ms, trace, ref from, .. }) => {
                options = Options { trace, folder: from.clone(), ..options };
                (Command::Resume, timeout_ms)
            }
            Request::Lock { timeout_ms, hand_over: false } => (Command::Lock, timeout_ms),
            Request::Lock { timeout_ms, hand_over: true } => (Command::HandOver, timeout_ms),
            Request::Checkpoint => (Command::Checkpoint, None),
            Request::Restore { .. } => (Command::Restore, None),
            Request::Unlock => (Command::Unlock, None),
            _ => {
                return Err(Failure::refusal(
                    "only a command that changes the state can be joined",
                ));
            }
        };
        if options.folder.as_ref().is_some_and(|folder| !folder.is_absolute()) {
            return Err(Failure::refusal("the image's folder must be an absolute path"));
        }
        if let Request::Suspend(_) | Request::Lock { .. } | Request::Checkpoint = request
            && let Some(folder) =
                options.folder.as_ref().or(settings::get().engine.copy.store.as_ref())
        {
            make_runtime_folder_above(folder, &settings::get().runtime_dir);
        }
        options.timeout = timeout_ms.map(|ms| Duration::from_millis(ms.min(u32::MAX.into())));
        let session = runtime.lifecycle.join(command, options).map_err(report::failure)?;
        if terms.wanted.is_some_and(|wanted| !wanted()) {
            return Err(Failure::refusal("the command is no longer wanted"));
        }
        // The callers of the driver's checkpoint API are likely to have CRIU dump the process next.
        LINK.set_paused(matches!(
            command,
            Command::Lock | Command::HandOver | Command::Checkpoint | Command::Restore
        ));
        if session.stops_the_application() {
            descriptors.hold_for_the_way_back(members)?;
        }
        let earlier_alarm = (session.stage() > Stage::Locked).then(alarm::get);
        let checks = settings::get().check_room;
        if let Request::Suspend(Suspend { wake, keep_context, .. }) = *request {
            let without_wake = terms.way.map_or(Alarm::None, |_| Alarm::InTheWay);
            let alarm = if wake { Alarm::Any } else { without_wake };
            if alarm != Alarm::None && checks && !keep_context {
                wake::check_is_possible()?;
            }
            if alarm != Alarm::None {
                wake::start(runtime, commander);
            }
            alarm::set(alarm, terms.way);
        }
        let checks_host =
            checks && !matches!(request, Request::Suspend(Suspend { force: true, .. }));
        let checks_gpus = checks && !matches!(request, Request::Resume(Resume { force: true, .. }));
        // An idle suspend's own timeout is only for work that is still on the GPU.
        let is_unasked = terms.wanted.is_some();
        let timeout = if is_unasked { settings::get().engine.timeout } else { session.timeout() };
        let suspension = match *request {
            Request::Suspend(Suspend { keep_context, discard, wake, .. }) => {
                Suspension { keep_context, discard, wake, timeout }
            }
            _ => Suspension { timeout, ..Suspension::default() },
        };
        let has_callbacks = session.stops_the_application() && callbacks::begin_suspend();
        Ok(Self {
            runtime,
            commander,
            session: Some(session),
            room: HeldRoom::default(),
            descriptors: Some(descriptors),
            hands_over: command == Command::HandOver,
            checks_host,
            checks_gpus,
            earlier_alarm,
            is_unasked,
            is_at_work: false,
            suspension: has_callbacks.then_some(suspension),
        })
    }

    pub fn has_left(&self) -> bool {
        self.session.is_none()
    }

    pub fn take(&mut self, step: Step) -> Reply {
        self.try_take(step).unwrap_or_else(Reply::Error)
    }

    fn try_take(&mut self, step: Step) -> Result<Reply, Failure> {
        let session = self.session.as_mut().ok_or(Failure::refusal("the command has ended"))?;
        if matches!(step, Step::CheckDown { .. } | Step::Drain { .. })
            && let Some(suspension) = self.suspension.take()
        {
            session.call_back(|| callbacks::before_suspend(suspension)).map_err(report::failure)?;
        }
        if matches!(step, Step::CheckUp | Step::Up { .. })
            && self.checks_gpus
            && session.awaits_the_restore()
            && let Some(descriptors) = &self.descriptors
        {
            descriptors.check_for_the_restore()?;
        }
        let timeout = session.timeout();
        let moved = |result: Result<(), Error>| result.map(|()| Reply::WaitingFor(None));
        let needs = |needs| report::needs(needs, timeout, self.checks_host, self.checks_gpus);
        match step {
            Step::CheckDown { reserve_bytes, survey } => {
                // What others have filled by the time that they let go shows in the check.
                let host_reserved = self.room.reserve_host(reserve_bytes);
                session
                    .check_down(survey)
                    .map(|it| Reply::Needs(Needs { host_reserved, ..needs(it) }))
            }
            Step::CheckUp => {
                self.room.stop_allocations(timeout, !self.checks_gpus)?;
                session.check_up().map(|it| Reply::Needs(needs(it)))
            }
            Step::Claim { gpus, first } => {
                self.room.lock_gpus(&gpus, first, timeout, !self.checks_gpus)?;
                moved(Ok(()))
            }
            Step::Drain { patience_ms, admit, nudge } => {
                let patience = timeout.min(Duration::from_millis(patience_ms.into()));
                if nudge {
                    session.nudge(patience);
                }
                let stalled = session.drain(patience, admit);
                if session.stage() == Stage::Locked && alarm::get() != Alarm::None {
                    polling::prepare(self.runtime);
                }
                self.is_at_work = matches!(stalled, Ok(Some(_)));
                stalled.map(|what| Reply::WaitingFor(what.map(String::from)))
            }
            Step::Reopen => {
                session.reopen();
                moved(Ok(()))
            }
            Step::Down { to, waits_for_resumes } => {
                moved(session.down(to.stage(), waits_for_resumes))
            }
            Step::Up { to, device_map, spare, fill } => {
                if to == Barrier::Running && session.stage() <= Stage::Copied {
                    // All memory is back, and the application's first allocation should not wait.
                    self.room.unlock_gpus();
                }
                let bytes =
                    spare.iter().filter_map(|(gpu, &bytes)| Some((Uuid::parse(gpu)?, bytes)));
                moved(session.up(
                    to.stage(),
                    &uuids(&device_map)?,
                    &Spare { bytes: bytes.collect(), fill },
                ))
            }
            Step::Leave { error } => return Ok(self.leave(error)),
        }
        .map_err(report::failure)
    }

    /// Ends the command, and keeps its failure for `status`.
    pub fn leave(&mut self, error: Option<String>) -> Reply {
        let lifecycle = &self.runtime.lifecycle;
        if let Some(alarm) = self.earlier_alarm.take().filter(|_| error.is_some()) {
            alarm::set(alarm, None);
        }
        // A process that turns out not to be idle has not failed.
        let error = error.filter(|_| !(self.is_unasked && self.is_at_work));
        // The next command may change the alarm as soon as the session has ended.
        let (mut due, mut wakes) = (None, false);
        let last = |now: &LifecycleStatus| {
            alarm::settle(now.state == State::Suspended && !now.harmed);
            wakes = alarm::get() == Alarm::Any;
            if now.state == State::Running {
                LINK.set_paused(false);
            }
            due = (now.state == State::Running).then(Due::collect);
        };
        let now = self.session.take().map_or_else(|| lifecycle.status(), |it| it.leave(last));
        self.room = HeldRoom::default();
        gpuckpt_host::locks::close_kept_files();
        self.descriptors = None;
        if let Some(due) = due {
            due.run(settings::get().engine.timeout, settings::get().sharing().is_some());
        }
        if self.hands_over && now.driver_locked && error.is_none() {
            hand_over::watch(self.runtime, self.commander, now.cycles);
        }
        let mut status = Status { wakes, ..report::status(self.runtime, now) };
        status.last_error = error.map(|error| format!("{error}. {}", status.outcome()));
        lifecycle.set_last_error(status.last_error.clone());
        Reply::Status(status)
    }
}

fn uuids(device_map: &[[String; 2]]) -> Result<Vec<GpuPair>, Failure> {
    Uuid::pairs(device_map).ok_or(Failure::refusal("the device map has a malformed UUID"))
}
