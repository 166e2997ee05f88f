//! The one thread that changes the books. This file takes events in, and `round` acts on them.

mod reports;
mod round;

use crate::{
    Config,
    books::{Lease, Record},
    connections::Event,
    history::Moves,
    in_flux::InFlux,
    job::{Job, Outcome},
    keepers::Keepers,
    ledger::{Activity, Allocation, ConnectionId, Ledger, Waiter, WorkloadId},
};
use gpuckpt_control::daemon::Channel;
use gpuckpt_protocol::{
    ErrorKind, Failure, Request,
    daemon::{Call, Card, Notice},
};
use reports::Query;
use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{
        Arc,
        mpsc::{Receiver, Sender},
    },
    time::{Duration, Instant},
};

/// How often the books are brought up to date while nobody waits.
const HOUSEKEEPING: Duration = Duration::from_secs(1);
/// How often a query that waits for moves is looked at again.
const QUERY_POLL: Duration = Duration::from_millis(50);
/// How long the statuses serve if only a lease has changed.
const FRESH: Duration = Duration::from_millis(20);
/// How long a workload is left alone after a failed move. That doubles with each further one, up to what it
/// is after a refusal that will not pass by itself.
const AFTER_FAILURE: Duration = Duration::from_secs(1);
const AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// How long a waiter pauses after the room that it was given has not been enough, and how often that doubles.
const RETRY: Duration = Duration::from_millis(50);
const RETRY_DOUBLINGS: u32 = 7;
/// After this many resumes that have found too little room, a waiter's case counts as one that does not fit.
const FAILING: u32 = 3;
/// Such a waiter pauses for at least this many times as long as its latest try took, up to [`AFTER_REFUSAL`].
const PAUSE_PER_TRY: u32 = 4;

pub enum Message {
    Event(ConnectionId, Event),
    /// A waiter's workload runs after this time, and its job still has the leaver to finish.
    Arrived(ConnectionId, Duration),
    Done(Box<(Job, Outcome)>),
}

/// A call that waits for its answer.
struct Ticket {
    /// `None` for a lease.
    pid: Option<u32>,
    call: Call,
    channel: Arc<Channel>,
    since: Instant,
    failures: u32,
    not_before: Instant,
    /// Since when a workload that cannot be moved has been in its way.
    stuck_since: Option<Instant>,
    /// What it waits for, for `gpuckpt top`.
    reason: &'static str,
}

pub struct Scheduler {
    config: &'static Config,
    outbox: Sender<Message>,
    started_at: Instant,
    refreshed_at: Option<Instant>,
    cards: Vec<Card>,
    records: BTreeMap<WorkloadId, Record>,
    last_id: WorkloadId,
    leases: BTreeMap<ConnectionId, Lease>,
    tickets: BTreeMap<ConnectionId, Ticket>,
    /// The GPUs on which a job runs, or the resume of a lease's holder.
    busy_gpus: BTreeSet<String>,
    in_flux: InFlux,
    moves: Moves,
    keepers: Keepers,
    queries: Vec<Query>,
}

impl Scheduler {
    pub fn new(config: &'static Config, outbox: Sender<Message>) -> Self {
        let (cards, records, last_id, leases, tickets, busy_gpus, in_flux, moves) =
            Default::default();
        let (started_at, refreshed_at, keepers) = (Instant::now(), None, Keepers::new(config));
        Self {
            config,
            outbox,
            started_at,
            refreshed_at,
            cards,
            records,
            last_id,
            leases,
            tickets,
            busy_gpus,
            in_flux,
            moves,
            keepers,
            queries: Vec::new(),
        }
    }

    pub fn run(mut self, inbox: &Receiver<Message>) -> Result<Infallible, String> {
        let mut pause = HOUSEKEEPING;
        loop {
            let wait = if self.queries.is_empty() { pause } else { pause.min(QUERY_POLL) };
            for message in inbox.recv_timeout(wait).into_iter().chain(inbox.try_iter().take(1000)) {
                match message {
                    Message::Event(id, event) => self.take(id, event),
                    Message::Arrived(id, time) => self.end_switch(id, time, true),
                    Message::Done(done) => self.finish(&done.0, done.1),
                }
            }
            self.answer_queries();
            let lifetime = if self.tickets.is_empty() { HOUSEKEEPING } else { FRESH };
            if self.refreshed_at.is_none_or(|at| at.elapsed() >= lifetime) {
                self.config.check_is_alone()?;
                self.refresh(|record| record.identity.sharing.is_some());
            } else if self.tickets.is_empty() {
                continue;
            }
            pause = self.round().unwrap_or(HOUSEKEEPING);
        }
    }

    fn take(&mut self, id: ConnectionId, event: Event) {
        if !matches!(event, Event::Busy(_)) {
            self.refreshed_at = None;
        }
        match event {
            Event::Registered(identity, member) => {
                let known =
                    self.records.iter().find(|(_, record)| record.identity.is_same(&identity));
                let workload = known.map(|(&id, _)| id).unwrap_or_else(|| {
                    self.last_id += 1;
                    self.last_id
                });
                // A stream of new workloads, each with a turn, would keep the waiters out for ever.
                let turn_began = self.tickets.is_empty().then(Instant::now);
                self.records
                    .entry(workload)
                    .or_insert_with(|| Record::new(identity, turn_began))
                    .members
                    .insert(id, *member);
            }
            Event::Asked(pid, call, channel) => {
                self.add_ticket(id, Some(pid), call, channel);
                if let Some(workload) = self.workload_of(id, &self.tickets[&id]) {
                    self.in_flux.withdraw_grant(workload);
                }
            }
            Event::Leased(lease) => {
                self.add_ticket(id, None, Call::Wake, lease.channel.clone());
                self.leases.insert(id, lease);
            }
            Event::Busy(is_busy) => {
                if let Some(lease) = self.leases.get_mut(&id) {
                    lease.idle_since = (!is_busy).then(Instant::now);
                }
            }
            Event::Queried(user, call, answer) => {
                self.queries.push(Query { user, call, answer, since: Instant::now() })
            }
            Event::Closed => {
                self.tickets.remove(&id);
                if let Some(lease) = self.leases.remove(&id) {
                    self.busy_gpus.retain(|gpu| !lease.gpus.contains(gpu));
                }
                self.records.retain(|_, record| {
                    let before = record.members.contains_key(&id).then(|| record.holds());
                    record.members.remove(&id);
                    before.into_iter().for_each(|it| self.in_flux.release(it, &record.holds()));
                    !record.members.is_empty()
                });
            }
        }
    }

    fn add_ticket(
        &mut self,
        id: ConnectionId,
        pid: Option<u32>,
        call: Call,
        channel: Arc<Channel>,
    ) {
        let failures = if let Call::Room { failures, .. } = call { failures } else { 0 };
        let (since, not_before, reason) = (Instant::now(), Instant::now(), "its turn");
        self.tickets.insert(
            id,
            Ticket { pid, call, channel, since, failures, not_before, stuck_since: None, reason },
        );
    }

    /// Asks the `chosen` workloads for their statuses, and NVML for the free memory.
    fn refresh(&mut self, chosen: fn(&Record) -> bool) {
        // A process in the middle of a move would show neither of its tiers.
        self.records
            .values_mut()
            .filter(|it| chosen(it) && !it.is_moving)
            .for_each(Record::refresh);
        match (self.config.list_cards)() {
            Ok(cards) => self.cards = cards,
            Err(why) => tracing::warn!("the GPUs' free memory is not known: {why}"),
        }
        let users = self.records.values().flat_map(|record| {
            record
                .members
                .values()
                .filter_map(|member| Some((record.identity.user, member.keeper_group?)))
        });
        self.keepers.want(users.collect());
        self.in_flux.forget_the_old();
        self.refreshed_at = Some(Instant::now());
    }

    /// The sharing workload that a ticket is for.
    fn workload_of(&self, id: ConnectionId, ticket: &Ticket) -> Option<WorkloadId> {
        let is_meant = |record: &Record| match ticket.pid {
            Some(pid) => {
                record.identity.sharing.is_some() && record.members.values().any(|it| it.pid == pid)
            }
            None => self.leases.get(&id).is_some_and(|lease| lease.is_on(&record.identity)),
        };
        self.records.iter().find(|(_, record)| is_meant(record)).map(|(&id, _)| id)
    }

    fn ledger(&self) -> Ledger {
        let workloads = BTreeMap::from_iter(self.records.iter().filter_map(|(&id, record)| {
            let leases = self.leases.values().filter(|it| it.is_on(&record.identity));
            let (granted, waiting): (Vec<_>, Vec<_>) = leases.partition(|it| it.is_granted);
            let mut workload = record.workload(&granted, self.config.turn);
            match waiting.iter().find(|it| it.resumes_itself()) {
                _ if record.is_managed() => {}
                Some(lease) => {
                    let holds = workload.holds.into_iter().filter(|(_, it)| it.missing > 0);
                    workload.holds = holds.map(|(gpu, it)| (lease.place_of(gpu), it)).collect();
                    workload.activity = Activity::Stuck;
                }
                None => return None,
            }
            Some((id, workload))
        }));
        let waiter = |(&connection, ticket): (_, &Ticket)| {
            let workload =
                self.workload_of(connection, ticket).filter(|id| workloads.contains_key(id))?;
            let allocation = match &ticket.call {
                Call::Room { gpu, bytes, .. } => {
                    Some(Allocation { gpu: gpu.clone(), bytes: *bytes })
                }
                Call::Wake | Call::WakeToEnd => None,
                _ => return None,
            };
            let (failures, waited) = (ticket.failures, ticket.since.elapsed());
            Some(Waiter { connection, workload, allocation, failures, waited })
        };
        let waiters = self.tickets.iter().filter_map(waiter).collect();
        let mut ledger = Ledger { cards: Vec::new(), workloads, waiters, turn: self.config.turn };
        let less_the_grants = |card: &Card| {
            let free_bytes =
                card.free_bytes.saturating_sub(self.in_flux.granted(&ledger, &card.uuid));
            Card { free_bytes, ..card.clone() }
        };
        ledger.cards = self.cards.iter().map(less_the_grants).collect();
        ledger
    }

    fn answer(&mut self, id: ConnectionId, notice: &Notice) {
        let Some(ticket) = self.tickets.get(&id) else { return };
        if let Notice::Granted(()) = notice {
            if let (Some(workload), Call::Room { gpu, bytes, .. }) =
                (self.workload_of(id, ticket), ticket.call.clone())
            {
                self.in_flux.grant(&self.ledger(), workload, Allocation { gpu, bytes });
            }
            if let Some(record) =
                self.workload_of(id, ticket).and_then(|it| self.records.get_mut(&it))
            {
                record.served_at = Instant::now();
                record.turn_began.get_or_insert_with(Instant::now);
                record.figures.waits.observe(self.tickets[&id].since.elapsed().as_secs_f64());
            }
            if self.resumes_itself(id) {
                self.keep_room_for(id);
            }
            self.leases.entry(id).and_modify(|lease| lease.is_granted = true);
        }
        let _ = self.tickets.remove(&id).map(|ticket| ticket.channel.send(notice, None));
    }

    /// Whether the ticket is for a lease whose holder resumes the workload.
    fn resumes_itself(&self, id: ConnectionId) -> bool {
        self.leases.get(&id).is_some_and(Lease::resumes_itself)
    }

    /// Has such a resume count as a job on its GPUs, until the lease ends or its `drain` is over.
    fn keep_room_for(&mut self, id: ConnectionId) {
        let ledger = self.ledger();
        let waiter = ledger.waiters.iter().find(|it| it.connection == id);
        let (Some(waiter), Some(lease)) = (waiter, self.leases.get_mut(&id)) else { return };
        let gpus = ledger.needs(waiter).into_keys().map(String::from);
        lease.gpus = gpus.filter(|gpu| self.busy_gpus.insert(gpu.clone())).collect();
        lease.asked_at = Some(Instant::now());
        self.records.entry(waiter.workload).and_modify(|it| it.turn_began = Some(Instant::now()));
    }

    /// Grants a waiter what a job has made room for in `time`.
    fn end_switch(&mut self, id: ConnectionId, time: Duration, has_arrived: bool) {
        let workload = self.tickets.get(&id).and_then(|ticket| self.workload_of(id, ticket));
        if let Some(record) = workload.and_then(|it| self.records.get_mut(&it)) {
            record.figures.switches.observe(time.as_secs_f64());
            if has_arrived || record.turn_age() >= record.turn(self.config.turn) {
                (record.turn_began, record.switch_time) = (Some(Instant::now()), time);
            }
        }
        self.answer(id, &Notice::Granted(()));
    }

    fn finish(&mut self, job: &Job, Outcome { moved, failed, time }: Outcome) {
        self.refreshed_at = None;
        self.busy_gpus.retain(|gpu| !job.gpus.contains(gpu));
        for one in job.moves() {
            let Some(record) = self.records.get_mut(&one.workload) else { continue };
            (record.is_moving, record.is_yielding) = (false, false);
            record.refresh();
            if let Some(&(_, time)) = moved.iter().find(|(id, _)| *id == one.workload) {
                let (identity, to) = (&record.identity, record.tier());
                self.moves.add(identity.user, (identity.pid, &identity.name), [one.from, to], time);
                record.figures.moves.with_label_values(&[to.to_string()]).inc();
                (record.last_error, record.lacks_host_memory, record.failed_moves) =
                    (None, false, 0);
            }
            if let Some((_, failure)) = failed.as_ref().filter(|(id, _)| *id == one.workload) {
                note_failure(record, &one.request, failure);
            }
        }
        let Some((id, ticket)) = job.waiter.and_then(|id| Some((id, self.tickets.get(&id)?)))
        else {
            return;
        };
        let workload = self.workload_of(id, ticket);
        match failed {
            None => self.end_switch(id, time, job.arrival.is_some()),
            Some((of, failure)) if Some(of) == workload && !may_pass(&failure) => {
                self.answer(id, &Notice::Refused(failure.cause().into()));
            }
            Some((of, _)) => {
                self.tickets.entry(id).and_modify(|ticket| {
                    let is_own =
                        Some(of) == workload && matches!(ticket.call, Call::Wake | Call::WakeToEnd);
                    ticket.failures += u32::from(is_own);
                    let pause = if is_own { pause_after(ticket.failures, time) } else { RETRY };
                    ticket.not_before = Instant::now() + pause;
                    ticket.stuck_since.get_or_insert_with(Instant::now);
                });
            }
        }
    }
}

/// How long a waiter pauses after so many failed resumes, of which the latest has kept the GPU from the others for `time`.
fn pause_after(failures: u32, time: Duration) -> Duration {
    let doubled = RETRY * 2u32.pow(failures.saturating_sub(1).min(RETRY_DOUBLINGS));
    if failures < FAILING { doubled } else { (time * PAUSE_PER_TRY).clamp(doubled, AFTER_REFUSAL) }
}

fn may_pass(failure: &Failure) -> bool {
    failure.is_for_lack_of_room() || failure.kind == Some(ErrorKind::NotReady)
}

/// Has the next plan go another way.
fn note_failure(record: &mut Record, request: &Request, failure: &Failure) {
    tracing::warn!("cannot move {:?} ({}): {failure}", record.identity.name, record.identity.pid);
    record.figures.failures.inc();
    record.last_error = Some(failure.cause().into());
    let Request::Suspend(suspend) = request else { return };
    let is_refused = failure.kind == Some(ErrorKind::NotSupported);
    if is_refused && !suspend.keep_context {
        record.must_keep_context = true;
    } else if failure.is_for_lack_of_room() && !suspend.spill {
        record.lacks_host_memory = true;
    } else {
        let doubled = AFTER_FAILURE * 2u32.pow(record.failed_moves.min(5));
        let pause =
            if is_refused || suspend.spill { AFTER_REFUSAL } else { doubled.min(AFTER_REFUSAL) };
        (record.stuck_until, record.failed_moves) =
            (Some(Instant::now() + pause), record.failed_moves + 1);
    }
}
