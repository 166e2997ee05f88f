//! One command's hold on the process. A coordinator says how far to walk, and however the session
//! ends, the process is left where the command began or where it was to lead.

use crate::{
    Cause, Config, DRIVER_IMAGE, Error, Lifecycle, LifecycleStatus, Options, Report,
    lifecycle::{driver_lock, machine::Machine, needs, quiesce::quiesce},
    obstacles,
    saved::footprint::Footprint,
};
use gpuckpt_cuda::{Code, GpuPair, ProcessState, Uuid};
use gpuckpt_host::memory_limits;
use gpuckpt_protocol::{Needs, Phase, Route, Stage, State};
use gpuckpt_transfer::Keeper;
use parking_lot::MutexGuard;
use std::{
    collections::BTreeMap,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

/// The room that a process may take before it is known that all of its memory fits.
#[derive(Clone, Debug, Default)]
pub struct Spare {
    /// On each GPU.
    pub bytes: Vec<(Uuid, u64)>,
    /// Whether the process fills that room itself, and does not only let the keeper begin.
    pub fill: bool,
}

impl Spare {
    pub(crate) fn on(&self, gpu: Uuid) -> u64 {
        self.bytes.iter().find(|(uuid, _)| *uuid == gpu).map_or(0, |&(_, bytes)| bytes)
    }
}

/// A command that is under way.
pub struct Session {
    lifecycle: &'static Lifecycle,
    machine: MutexGuard<'static, Machine>,
    origin: Stage,
    route: Route,
    options: Options,
    keeper: Option<&'static dyn Keeper>,
    /// Whether the keeper is still to be shown the image. A repeated suspend reaches a new keeper.
    is_suspend: bool,
    /// The size that the image will have, once a check has surveyed the memory.
    surveyed_bytes: Option<u64>,
    has_tried_the_lock: bool,
    /// Whether the process has filled some spare room. Further room then goes to the keeper at once.
    has_filled: bool,
    /// Whether the scratch memory of the copy waits for other processes' resumes.
    waits_for_resumes: bool,
    /// When the latest of `phases` ended.
    clock: Instant,
    phases: Vec<(Phase, Duration)>,
}

impl Session {
    pub(crate) fn new(
        lifecycle: &'static Lifecycle,
        machine: MutexGuard<'static, Machine>,
        goal: Stage,
        options: Options,
        keeper: Option<&'static dyn Keeper>,
    ) -> Self {
        let origin = machine.stage;
        // Its borrowers may have run since the last command.
        lifecycle.memory.loans.set_disturbed(true);
        Self {
            lifecycle,
            machine,
            origin,
            route: Route::new(origin, goal),
            options,
            keeper,
            is_suspend: goal >= Stage::Released,
            surveyed_bytes: None,
            has_tried_the_lock: false,
            has_filled: false,
            waits_for_resumes: false,
            clock: Instant::now(),
            phases: Vec::new(),
        }
    }

    /// How long the command's waits may take.
    pub fn timeout(&self) -> Duration {
        self.options.timeout.unwrap_or(self.lifecycle.config.timeout)
    }

    /// How far the process has left the GPU.
    pub fn stage(&self) -> Stage {
        self.machine.stage
    }

    /// Whether the driver's restore is the command's next step on the way up.
    pub fn awaits_the_restore(&self) -> bool {
        self.machine.stage == Stage::Checkpointed && self.route.near < Stage::Checkpointed
    }

    /// Whether the command found the application running, and is to close the gate.
    pub fn stops_the_application(&self) -> bool {
        self.origin == Stage::Running && self.route.far > Stage::Running
    }

    /// Runs the application's `callbacks` as a phase, unless the command is to be refused anyway.
    pub fn call_back(
        &mut self,
        callbacks: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), Error> {
        self.check_down(false)?;
        self.timed(Phase::Callbacks, |_| callbacks().map_err(Cause::Callback))
    }

    /// The settings, with what the command sets.
    fn config(&self) -> Config {
        let mut config = self.lifecycle.config.clone();
        config.copy.store = self.options.folder.clone().or(config.copy.store);
        config.discard = self.options.discard;
        config
    }

    /// Refuses what would break on the way to the further end, and says what room that takes. With
    /// `survey`, an application that is at rest has its image counted at the size that it will have.
    pub fn check_down(&mut self, survey: bool) -> Result<Needs, Error> {
        let (memory, config) = (self.lifecycle.memory, &self.config());
        let (stage, end) = (self.machine.stage, self.route.far);
        if stage == Stage::Running && end > stage && config.copy.uses_kernels() {
            self.machine.saved.kernels.fill(memory);
        }
        let is_moving = self.route.near >= Stage::Released;
        let new_folder = self.options.folder.as_deref().filter(|_| is_moving);
        let moved_bytes =
            new_folder.map_or(0, |folder| self.machine.saved.host_bytes_to_move(folder));
        if end <= stage.max(Stage::Locked) {
            let host_rooms = if moved_bytes > 0 { memory_limits() } else { Vec::new() };
            return Ok(Needs { host_bytes: moved_bytes, host_rooms, ..Needs::default() });
        }
        let (checkpoint, timeout) = (end >= Stage::DriverLocked, self.timeout());
        self.lifecycle.guarded(Phase::Check, || {
            if checkpoint && !memory.driver.can_checkpoint() {
                return Err(Cause::OldDriver);
            }
            let ignore_rdma = self.options.ignore_rdma || config.ignore_rdma;
            obstacles::check(memory, checkpoint, ignore_rdma, &self.options.party)?;
            if checkpoint && stage < Stage::DriverLocked {
                obstacles::check_with_driver(memory)?;
            }
            if checkpoint
                && stage == Stage::Locked
                && !self.has_tried_the_lock
                && driver_lock::is_worth_a_trial(memory)
            {
                self.has_tried_the_lock = true;
                self.machine.trial_lock.run(memory.driver, timeout)?;
            }
            if survey && stage == Stage::Locked && self.surveyed_bytes.is_none() {
                self.surveyed_bytes = Some(self.machine.saved.measure(memory, config)?);
            }
            let needs = needs::on_host(memory, config, &self.machine, end, self.surveyed_bytes)?;
            Ok(Needs {
                host_bytes: needs.host_bytes + moved_bytes,
                host_rooms: memory_limits(),
                scratch_bytes: needs::scratch(config),
                ..needs
            })
        })
    }

    /// The same for the way to the nearer end.
    pub fn check_up(&mut self) -> Result<Needs, Error> {
        let (memory, machine, end) = (self.lifecycle.memory, &mut *self.machine, self.route.near);
        if end >= machine.stage {
            return Ok(Needs::default());
        }
        self.lifecycle.guarded(Phase::Check, || {
            if end < Stage::Released {
                machine.saved.borrowed.check_owners(memory, &self.options.party)?;
            }
            if end < Stage::Released && machine.stage >= Stage::Unmapping {
                let is_resume = self.origin > Stage::Locked;
                machine.saved.find_files(self.options.folder.as_deref().filter(|_| is_resume))?;
            }
            Ok(Needs { gpus: needs::on_gpus(memory, machine, end)?, ..Needs::default() })
        })
    }

    /// Closes the gate, and waits for the application to rest. Returns what still goes on after
    /// `patience`. With `admit`, an application that is at rest first gets to launch once more.
    pub fn drain(
        &mut self,
        patience: Duration,
        admit: bool,
    ) -> Result<Option<&'static str>, Error> {
        let Lifecycle { memory, gate, .. } = *self.lifecycle;
        let is_ours_to_close = self.stops_the_application();
        if is_ours_to_close && admit && self.machine.stage == Stage::Locked {
            self.machine.stage = Stage::Running;
            gate.admit_one_launch(Instant::now() + patience);
        }
        if !is_ours_to_close || self.machine.stage > Stage::Running {
            return Ok(None);
        }
        self.show(State::Suspending);
        let until = Instant::now() + patience;
        let stalled = self.timed(Phase::Drain, |session| {
            quiesce(&mut session.machine.closed, memory, gate, until)
        })?;
        self.machine.stage = if stalled.is_none() { Stage::Locked } else { Stage::Running };
        Ok(stalled)
    }

    /// Lets an application whose drain has stalled launch once more. The drain goes on for a `step`.
    pub fn nudge(&mut self, step: Duration) {
        let is_stalled = self.stops_the_application() && self.machine.stage == Stage::Running;
        if let Some(closed) = self.machine.closed.as_mut().filter(|_| is_stalled) {
            closed.nudge(step);
        }
    }

    /// Opens the gate in the middle of a drain.
    pub fn reopen(&mut self) {
        if self.origin == Stage::Running && self.machine.stage <= Stage::Locked {
            (self.machine.stage, self.machine.closed) = (Stage::Running, None);
        }
    }

    /// Walks away from running, as far as `to` or the further end. The drain must have ended.
    pub fn down(&mut self, to: Stage, waits_for_resumes: bool) -> Result<(), Error> {
        self.waits_for_resumes = waits_for_resumes;
        let target = to.min(self.route.far);
        if self.origin > Stage::Locked && std::mem::take(&mut self.options.discard) {
            self.machine.saved.discards.add_late_ones(self.lifecycle.memory);
        }
        if self.machine.stage >= Stage::Released
            && self.route.near >= Stage::Released
            && let Some(folder) = self.options.folder.take()
        {
            let copied = &self.lifecycle.progress.copied_bytes;
            self.timed(Phase::CopyOut, |session| session.machine.saved.write_to(&folder, copied))?;
        }
        if self.machine.stage == Stage::Released
            && self.route.near == Stage::Released
            && self.machine.saved.has_resident_blocks()
        {
            self.timed(Phase::Unmap, |session| session.step(Phase::Unmap, &[]))?;
        }
        if target > self.machine.stage { self.walk(target, &[]) } else { Ok(()) }
    }

    /// Walks towards running, as far as `to` or the nearer end.
    pub fn up(&mut self, to: Stage, device_map: &[GpuPair], spare: &Spare) -> Result<(), Error> {
        if !device_map.is_empty() && !self.lifecycle.takes_device_maps {
            return Err(Error { phase: Phase::Check, cause: Cause::NoDeviceMaps });
        }
        let (target, brings_memory) = (to.max(self.route.near), self.route.near < Stage::Released);
        if brings_memory && self.machine.stage == Stage::Checkpointed {
            let saved = &mut self.machine.saved;
            saved.keeper.request(&mut saved.devices, device_map, spare);
        }
        if target < self.machine.stage {
            self.walk(target, device_map)?;
        }
        let Lifecycle { memory, progress, .. } = self.lifecycle;
        if brings_memory && self.has_filled && self.machine.stage == Stage::Unmapping {
            self.timed(Phase::CopyIn, |session| {
                session.machine.saved.take_room(spare, &progress.copied_bytes)
            })?;
        }
        if brings_memory && spare.fill && self.machine.stage == Stage::Released {
            self.has_filled = true;
            self.show(State::Resuming);
            self.machine.stage = Stage::Unmapping;
            self.timed(Phase::CopyIn, |session| {
                session.machine.saved.fill(memory, Some(spare), &progress.copied_bytes)
            })?;
        }
        Ok(())
    }

    /// Ends the session, and returns the state that it left. `last` runs before any other command.
    pub fn leave(mut self, last: impl FnOnce(&LifecycleStatus)) -> LifecycleStatus {
        self.settle();
        let now = self.lifecycle.status();
        last(&now);
        now
    }

    /// Gets to an end, if it can. That never takes the driver's restore, which needs checked room.
    fn settle(&mut self) {
        for end in self.route.ends_to_try(self.machine.stage) {
            if !self.route.ends_at(self.machine.stage)
                && let Err(error) = self.walk(end, &[])
            {
                tracing::error!("while settling, {error}");
            }
        }
        if self.machine.stage == Stage::Running {
            self.machine.closed = None;
        }
        if self.machine.stage <= Stage::Locked {
            self.lifecycle.memory.loans.set_party(Vec::new());
            if self.route.far > Stage::Locked {
                self.lifecycle.tidy(&mut self.machine);
            }
        }
        let Machine { stage, saved, footprint, .. } = &mut *self.machine;
        if std::mem::take(&mut self.is_suspend) && *stage >= Stage::Released {
            if self.options.unlinks_files {
                saved.unlink_files();
            }
            saved.keeper.offer(&mut saved.devices, footprint);
        }
        saved.keeper.end_command(&mut saved.devices);
        self.publish();
        // Nothing is left to do for a second call.
        self.origin = self.machine.stage;
        self.route = Route { near: self.origin, far: self.origin };
    }

    fn walk(&mut self, target: Stage, device_map: &[GpuPair]) -> Result<(), Error> {
        self.show(if target > self.machine.stage { State::Suspending } else { State::Resuming });
        while let Some((phase, next)) = self.machine.stage.step_towards(target) {
            match phase {
                Some(phase) => self.timed(phase, |session| session.step(phase, device_map))?,
                None => self.machine.saved.end_cycle(self.lifecycle.memory),
            }
            self.machine.stage = next;
        }
        Ok(())
    }

    fn step(&mut self, phase: Phase, device_map: &[GpuPair]) -> Result<(), Cause> {
        let Lifecycle { memory, progress, .. } = self.lifecycle;
        let (timeout, config) = (self.timeout(), &self.config());
        let (machine, driver, copied) = (&mut *self.machine, memory.driver, &progress.copied_bytes);
        machine.trial_lock.lift(driver)?;
        if matches!(
            phase,
            Phase::CopyOut | Phase::Detach | Phase::Unmap | Phase::DriverLock | Phase::CopyIn
        ) {
            memory.settle_leftovers()?;
        }
        match phase {
            Phase::Check | Phase::Callbacks | Phase::Drain => return Err(Cause::WrongState),
            Phase::CopyOut => {
                machine.saved.save(memory, config, self.keeper, self.waits_for_resumes, copied)?
            }
            Phase::Detach => {
                // The mappings are then the last hold on the memory.
                machine.saved.borrowed.check_owners_live(memory)?;
                machine.stage = Stage::Detaching;
                self.lifecycle.gate.hold_faults_in(memory.host_ranges());
                machine.saved.borrowed.detach(memory)?;
            }
            Phase::Unmap => {
                if memory.loans.seal()? && machine.stage == Stage::Detached {
                    machine
                        .saved
                        .download(memory, false, copied)
                        .inspect_err(|_| memory.loans.unseal())?;
                }
                if machine.stage == Stage::Detached {
                    machine.saved.note_as_saved();
                }
                machine.stage = machine.stage.max(Stage::Unmapping);
                machine.saved.unmap(memory, &self.options.keep)?;
            }
            Phase::Shrink => {
                // The driver cannot checkpoint the keeper's memory, and is slow with any other.
                if machine.saved.has_resident_blocks() {
                    machine.saved.unmap(memory, &BTreeMap::new())?;
                }
                machine.saved.on_host.release_all(memory)?;
                machine.footprint =
                    Footprint::measure(memory, machine.saved.devices.keys().copied())?;
                machine.shrunk.shrink(memory);
            }
            Phase::DriverLock => driver_lock::lock(driver, timeout)?,
            Phase::DriverCheckpoint => {
                let thread = driver.own_process().restore_thread().unwrap_or_default();
                DRIVER_IMAGE.during(thread, || driver.own_process().checkpoint())?;
            }
            Phase::DriverRestore => {
                let restored = driver.own_process().restore(device_map);
                // The driver turns a device map down before it starts.
                let refused = |code| {
                    !device_map.is_empty()
                        && code != Code::OUT_OF_MEMORY
                        && driver.own_process().state() == Ok(ProcessState::CHECKPOINTED)
                };
                machine.harmed = restored.is_err_and(|error| !refused(error.code));
                restored?;
                machine.footprint.follow(device_map);
                machine.saved.follow(device_map);
                memory.follow(device_map);
            }
            Phase::DriverUnlock => driver.own_process().unlock()?,
            Phase::Grow => machine.shrunk.grow(driver)?,
            Phase::CopyIn => {
                machine.stage = Stage::Unmapping;
                machine.saved.restore(memory, copied)?;
                memory.loans.unseal();
            }
            Phase::Attach => {
                machine.stage = Stage::Detaching;
                machine.saved.borrowed.attach(memory)?;
            }
            Phase::Open => {
                // The application has all of its memory, and must not wait for a driver that is failing.
                let _ = memory.settle_leftovers();
                machine.closed = None;
            }
        }
        Ok(())
    }

    /// Runs a phase. Its time includes the wait for the other processes that came before it.
    fn timed<T>(
        &mut self,
        phase: Phase,
        work: impl FnOnce(&mut Self) -> Result<T, Cause>,
    ) -> Result<T, Error> {
        if self.phases.is_empty() {
            gpuckpt_host::use_all_cores_of_the_process();
            self.lifecycle.progress.copied_bytes.store(0, Relaxed);
            self.note_time(Phase::Check);
        }
        let result = self.lifecycle.guarded(phase, || work(self));
        self.note_time(phase);
        result
    }

    fn note_time(&mut self, phase: Phase) {
        let start = std::mem::replace(&mut self.clock, Instant::now());
        match self.phases.last_mut() {
            Some((last, time)) if *last == phase => *time += self.clock - start,
            _ => self.phases.push((phase, self.clock - start)),
        }
    }

    fn show(&self, state: State) {
        self.lifecycle.progress.update(|now| now.state = state);
    }

    fn publish(&mut self) {
        let Machine { stage, ref saved, ref footprint, harmed, .. } = *self.machine;
        let is_orphaned = stage > Stage::Copied
            && saved.borrowed.check_owners_live(self.lifecycle.memory).is_err();
        let absences = needs::absences(&self.machine);
        let sparse_bytes =
            saved.devices.iter().map(|(&device, it)| (device, it.sparse_bytes(|_| true)));
        let sparse_bytes = Vec::from_iter(sparse_bytes);
        let phases = std::mem::take(&mut self.phases);
        let report = Report { traffic: saved.traffic(), phases };
        self.lifecycle.progress.update(|now| {
            now.state = stage.state();
            now.settled = now.state;
            now.phase = None;
            now.shrunk = stage >= Stage::Shrunk;
            now.checkpointed = stage == Stage::Checkpointed;
            now.driver_locked = stage == Stage::DriverLocked;
            now.image_files = saved.files();
            now.gpus = if stage > Stage::Shrunk { footprint.uuids() } else { Vec::new() };
            now.harmed = (harmed && now.checkpointed) || is_orphaned;
            now.absences = absences;
            now.sparse_bytes.extend(sparse_bytes);
            now.image_bytes = saved.image_bytes();
            now.keeper = saved.keeper.answer.clone();
            match (self.origin > Stage::Locked, stage > Stage::Locked) {
                (false, true) if stage == self.route.far => now.last_suspend = Some(report),
                (true, false) => {
                    now.last_resume = Some(report);
                    now.cycles += 1;
                }
                _ => {}
            }
        });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.settle();
    }
}
