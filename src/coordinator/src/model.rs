//! A model test of the coordinator and the lifecycle's table, with members that are no processes.
//!
//! A member knows only where its bytes are. Every step of every member is made to fail, once or for
//! good, alone or with a second failure anywhere else.

use crate::{Steps, procedure::Procedure};
use gpuckpt_protocol::{
    Command, Failure, Needs, Phase, Reply, Request, Route, Stage, Status, Step,
};
use std::cell::RefCell;
use strum::VariantArray;

#[derive(Clone, Copy, Debug)]
struct Fault {
    member: usize,
    phase: Phase,
    lasts: bool,
}

#[derive(Clone, Debug)]
struct Member {
    stage: Stage,
    route: Route,
    is_on_device: bool,
    is_in_image: bool,
    has_checked_room: bool,
}

#[derive(Debug)]
struct Party {
    members: Vec<Member>,
    faults: Vec<Fault>,
    failures: usize,
    /// The steps that were begun, in order.
    log: Vec<Phase>,
}

impl Party {
    fn new(size: usize, stage: Stage, faults: &[Fault]) -> Self {
        let member = Member {
            stage,
            route: Route::new(stage, stage),
            is_on_device: stage == Stage::Running,
            is_in_image: stage != Stage::Running,
            has_checked_room: false,
        };
        Self { members: vec![member; size], faults: faults.into(), failures: 0, log: Vec::new() }
    }

    fn stages(&self) -> Vec<Stage> {
        self.members.iter().map(|member| member.stage).collect()
    }

    fn inject(&mut self, member: usize, phase: Phase) -> Result<(), Failure> {
        let is_due = |fault: &Fault| fault.member == member && fault.phase == phase;
        let Some(place) = self.faults.iter().position(is_due) else { return Ok(()) };
        if !self.faults[place].lasts {
            self.faults.remove(place);
        }
        self.failures += 1;
        Err(Failure::refusal(phase.to_string()))
    }

    /// Takes one step, and asserts that it neither loses a byte nor risks the process.
    fn step(&mut self, index: usize, phase: Phase) -> Result<(), Failure> {
        self.log.push(phase);
        let result = self.inject(index, phase);
        let member = &mut self.members[index];
        match phase {
            Phase::CopyOut => {
                assert!(member.is_on_device, "it saves what the device does not hold");
                member.is_in_image = result.is_ok();
            }
            Phase::Unmap | Phase::CopyIn => {
                assert!(member.is_in_image, "{phase} without an image");
                member.stage = Stage::Unmapping;
                member.is_on_device = phase == Phase::CopyIn && result.is_ok();
            }
            Phase::Detach | Phase::Attach => member.stage = Stage::Detaching,
            Phase::DriverRestore => assert!(member.has_checked_room, "a restore without a check"),
            Phase::Open => {
                assert!(member.is_on_device, "the gate opens without the memory");
                member.is_in_image = false;
            }
            _ => {}
        }
        result
    }

    fn walk(&mut self, index: usize, target: Stage) -> Result<(), Failure> {
        while let Some((phase, next)) = self.members[index].stage.step_towards(target) {
            phase.map_or(Ok(()), |phase| self.step(index, phase))?;
            self.members[index].stage = next;
        }
        Ok(())
    }

    fn take(&mut self, index: usize, step: Step) -> Result<Reply, Failure> {
        let Member { stage, route, .. } = self.members[index];
        let target = match step {
            Step::CheckDown { .. } | Step::CheckUp => {
                self.inject(index, Phase::Check)?;
                self.members[index].has_checked_room |= step == Step::CheckUp;
                return Ok(Reply::Needs(Needs::default()));
            }
            Step::Leave { .. } => {
                for end in route.ends_to_try(stage) {
                    if !route.ends_at(self.members[index].stage) {
                        let _ = self.walk(index, end);
                    }
                }
                let state = self.members[index].stage.state();
                return Ok(Reply::Status(Status { state, ..Status::default() }));
            }
            Step::Drain { .. } => stage.max(Stage::Locked),
            Step::Down { to, .. } => stage.max(to.stage().min(route.far)),
            Step::Up { to, .. } => stage.min(to.stage().max(route.near)),
            Step::Claim { .. } | Step::Reopen => stage,
        };
        self.walk(index, target).map(|()| Reply::WaitingFor(None))
    }
}

/// Has the real coordinator carry `command` out. Returns whether it reports success.
fn carry_out(party: &RefCell<Party>, command: Command) -> bool {
    let request = match command {
        Command::Suspend { keep_context } => Request::suspend(keep_context, None),
        Command::Shrink => Request::suspend(true, None),
        _ => Request::resume(None),
    };
    let mut procedure = Procedure::<Steps>::new(|_| Ok(Vec::new()));
    for (index, member) in party.borrow_mut().members.iter_mut().enumerate() {
        member.route = Route::new(member.stage, member.stage.goal(command).unwrap());
        member.has_checked_room = false;
        let take = move |step| party.borrow_mut().take(index, step).unwrap_or_else(Reply::Error);
        procedure.group.add_model(index as u32 + 1, Box::new(take));
    }
    let result = procedure.run(&request);
    procedure.group.leave(result).is_ok()
}

const SUSPEND: Command = Command::Suspend { keep_context: false };
const COMMANDS: [(Stage, Command); 8] = [
    (Stage::Running, SUSPEND),
    (Stage::Running, Command::Suspend { keep_context: true }),
    (Stage::Running, Command::Shrink),
    (Stage::Released, Command::Shrink),
    (Stage::Shrunk, Command::Resume),
    (Stage::Released, SUSPEND),
    (Stage::Released, Command::Resume),
    (Stage::Checkpointed, Command::Resume),
];

fn faults(size: usize) -> Vec<Fault> {
    // These members have no callbacks, and opening a gate cannot fail.
    let fallible =
        || Phase::VARIANTS.iter().filter(|phase| !matches!(phase, Phase::Callbacks | Phase::Open));
    let places = (0..size).flat_map(|member| fallible().map(move |&phase| (member, phase)));
    places
        .flat_map(|(member, phase)| [false, true].map(|lasts| Fault { member, phase, lasts }))
        .collect()
}

#[test]
fn no_member_passes_a_barrier_before_all_have_reached_it() {
    use Phase::*;
    let party = RefCell::new(Party::new(3, Stage::Running, &[]));
    assert!(carry_out(&party, SUSPEND) && carry_out(&party, Command::Resume));
    let log = &party.borrow().log;
    for (earlier, later) in [
        (Drain, CopyOut),
        (CopyOut, Detach),
        (Detach, Unmap),
        (DriverRestore, CopyIn),
        (CopyIn, Attach),
        (Attach, Open),
    ] {
        let last = log.iter().rposition(|&phase| phase == earlier).unwrap();
        let first = log.iter().position(|&phase| phase == later).unwrap();
        assert!(last < first, "{later} begins before every {earlier} has ended");
    }
}

#[test]
fn after_one_failure_all_members_are_back_where_they_began() {
    for (size, (start, command)) in (1..=4).flat_map(|size| COMMANDS.map(|it| (size, it))) {
        for fault in faults(size) {
            let party = RefCell::new(Party::new(size, start, &[fault]));
            let has_succeeded = carry_out(&party, command);
            let party = party.into_inner();
            assert_eq!(has_succeeded, party.failures == 0, "{command:?} {fault:?}");
            let end = if has_succeeded { start.goal(command).unwrap() } else { start };
            assert_eq!(party.stages(), vec![end; size], "{command:?} {fault:?}");
        }
    }
}

#[test]
fn after_any_two_failures_a_resume_brings_every_byte_back() {
    for (size, (start, command)) in (1..=3).flat_map(|size| COMMANDS.map(|it| (size, it))) {
        let all = faults(size);
        for pair in all.iter().flat_map(|&first| all.iter().map(move |&second| [first, second])) {
            let party = RefCell::new(Party::new(size, start, &pair));
            if carry_out(&party, command) {
                assert_eq!(party.borrow().stages(), vec![start.goal(command).unwrap(); size]);
            }
            party.borrow_mut().faults.clear();
            assert!(carry_out(&party, Command::Resume), "{command:?} {pair:?}");
            let is_whole = |member: &Member| member.stage == Stage::Running && member.is_on_device;
            assert!(party.borrow().members.iter().all(is_whole), "{command:?} {pair:?}");
        }
    }
}
