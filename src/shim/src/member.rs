//! This process's part in a command: it turns a coordinator's steps into the engine's.

use crate::{
    alarm::{self, Alarm, Way},
    hand_over, polling, report,
    runtime::Runtime,
    settings, wake,
};
use gpuckpt_control::{Failure, Mark, Reply, Request, Resume, Step, Suspend};
use gpuckpt_cuda::{GpuPair, Uuid};
use gpuckpt_engine::{Command, Error, Options, Session, Spare, Stage, State};
use gpuckpt_group::Turn;
use std::time::{Duration, Instant};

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
    /// `None` once it has left.
    session: Option<Session>,
    /// They come after the session, and so end after it has settled.
    turns: Vec<Turn>,
    hands_over: bool,
    checks_host: bool,
    checks_gpus: bool,
    /// That of a process that was suspended already, which a failed command leaves it with.
    earlier_alarm: Option<Alarm>,
    is_unasked: bool,
    /// Whether the latest drain has found the application at work.
    is_at_work: bool,
}

impl Member {
    pub fn join(
        runtime: &'static Runtime,
        request: &Request,
        party: Vec<u32>,
        terms: &Terms,
    ) -> Result<Self, Failure> {
        let mut options = Options { party, ..Options::default() };
        let (command, timeout_ms) = match *request {
            Request::Suspend(Suspend {
                keep_context,
                timeout_ms,
                ignore_rdma,
                discard,
                trace,
                ref to,
                ..
            }) => {
                options = Options { ignore_rdma, discard, trace, folder: to.clone(), ..options };
                (Command::Suspend { keep_context }, timeout_ms)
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
        options.timeout = timeout_ms.map(|ms| Duration::from_millis(ms.min(u32::MAX.into())));
        let session = runtime.lifecycle.join(command, options).map_err(report::failure)?;
        if terms.wanted.is_some_and(|wanted| !wanted()) {
            return Err(Failure::refusal("the command is no longer wanted"));
        }
        let earlier_alarm = (session.stage() > Stage::Locked).then(alarm::get);
        let checks = settings::get().check_room;
        if let Request::Suspend(Suspend { wake, keep_context, .. }) = *request {
            let unwished = terms.way.map_or(Alarm::None, |_| Alarm::InTheWay);
            let alarm = if wake { Alarm::Any } else { unwished };
            if alarm != Alarm::None && checks && !keep_context {
                wake::check_is_possible()?;
            }
            if alarm != Alarm::None {
                wake::start(runtime);
            }
            alarm::set(alarm, terms.way);
        }
        let checks_host =
            checks && !matches!(request, Request::Suspend(Suspend { force: true, .. }));
        let checks_gpus = checks && !matches!(request, Request::Resume(Resume { force: true, .. }));
        Ok(Self {
            runtime,
            session: Some(session),
            turns: Vec::new(),
            hands_over: command == Command::HandOver,
            checks_host,
            checks_gpus,
            earlier_alarm,
            is_unasked: terms.wanted.is_some(),
            is_at_work: false,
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
        let timeout = session.timeout();
        let moved = |result: Result<(), Error>| result.map(|()| Reply::WaitingFor(None));
        let needs = |needs| report::needs(needs, timeout, self.checks_host, self.checks_gpus);
        match step {
            Step::CheckDown => session.check_down().map(needs),
            Step::CheckUp => session.check_up().map(needs),
            Step::Claim { gpus, first } => {
                // Closing any descriptor of a file ends the process's lock on it.
                self.turns.clear();
                self.turns = take_turns(&gpus, first, timeout)?;
                moved(Ok(()))
            }
            Step::Drain { patience_ms, admit } => {
                let stalled =
                    session.drain(timeout.min(Duration::from_millis(patience_ms.into())), admit);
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
            Step::Down { to } => moved(session.down(stage(to))),
            Step::Up { to, device_map, spare, fill } => {
                let bytes =
                    spare.iter().filter_map(|(gpu, &bytes)| Some((Uuid::parse(gpu)?, bytes)));
                moved(session.up(
                    stage(to),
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
        let now = self.session.take().map_or_else(
            || lifecycle.snapshot(),
            |session| {
                session.leave(|now| alarm::settle(now.state == State::Suspended && !now.harmed))
            },
        );
        self.turns.clear();
        if self.hands_over && now.driver_locked && error.is_none() {
            hand_over::watch(self.runtime, now.cycles);
        }
        let mut status = report::status(self.runtime, now);
        status.last_error = error.map(|error| format!("{error}. {}", status.outcome()));
        lifecycle.set_last_error(status.last_error.clone());
        Reply::Status(status)
    }
}

/// A folder that cannot be used gets a warning, since a process must stay resumable without it.
fn take_turns(gpus: &[String], first: bool, timeout: Duration) -> Result<Vec<Turn>, Failure> {
    let (folder, deadline) = (&settings::get().runtime_dir, Instant::now() + timeout);
    let take = |uuid: &String| match Turn::take(folder, uuid, first, deadline) {
        Ok(turn) => Some(turn.ok_or_else(|| {
            let why = format!("waited {timeout:?} for another resume onto {uuid}");
            Failure::with_code(
                format!("check failed: {why}; try again, or raise --timeout"),
                Failure::NOT_READY,
            )
        })),
        Err(error) => {
            tracing::warn!(
                "resumes cannot take turns through {folder:?}: {error}; \
                 set GPUCKPT_RUNTIME_DIR to a folder that all can write to"
            );
            None
        }
    };
    gpus.iter().filter_map(take).collect()
}

fn stage(mark: Mark) -> Stage {
    match mark {
        Mark::Running => Stage::Running,
        Mark::Copied => Stage::Copied,
        Mark::Detached => Stage::Detached,
        Mark::Released => Stage::Released,
        Mark::Checkpointed => Stage::Checkpointed,
    }
}

fn uuids(device_map: &[[String; 2]]) -> Result<Vec<GpuPair>, Failure> {
    Uuid::pairs(device_map).ok_or(Failure::refusal("the device map has a malformed UUID"))
}
