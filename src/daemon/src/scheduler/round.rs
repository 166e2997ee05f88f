//! One pass over the waiters: answers those that can be answered, and starts the jobs that are due.

use super::{FAILING, Message, Scheduler};
use crate::{
    books::Record,
    connections::REGISTRATION,
    job::{Job, Move},
    ledger::{ConnectionId, Ledger, Waiter, WorkloadId},
    policy::{self, Decision, Eviction, Evictions},
};
use gpuckpt_host::{locks::GpuLock, memory_limits};
use gpuckpt_protocol::daemon::{Call, Notice};
use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

/// How often a waiter's case is looked at again, since memory can come free without an event.
const POLL: Duration = Duration::from_millis(100);
/// How long an allocation or a lease waits for what the daemon cannot move, before it fails.
const STUCK_LIMIT: Duration = Duration::from_secs(60);
/// An allocator tries again at once, in other ways. Within this, it does not wait anew.
const RETRIES: Duration = Duration::from_secs(1);
/// How long a measurement waits for the allocations that are under way.
const MEASUREMENT: Duration = Duration::from_secs(1);
/// Images go to the disk while less than one part in this many of the host's memory is available.
const HOST_RESERVE: u64 = 10;

/// What one pass has found so far.
struct Pass {
    /// The GPUs that a job or an earlier waiter has a claim to.
    claimed: BTreeSet<String>,
    /// The workloads that are to leave once their leases have ended.
    yielding: BTreeSet<WorkloadId>,
    pause: Duration,
}

impl Scheduler {
    /// Returns how soon the next is due, if anybody still waits.
    pub(super) fn round(&mut self) -> Option<Duration> {
        for id in Vec::from_iter(self.tickets.keys().copied()) {
            self.answer_outside_the_queue(id);
        }
        let ledger = self.ledger();
        let mut pass =
            Pass { claimed: self.busy_gpus.clone(), yielding: BTreeSet::new(), pause: POLL };
        let order = policy::order(&ledger);
        for (place, waiter) in order.iter().enumerate() {
            let behind = order[place + 1..].iter().filter(|it| it.allocation.is_some());
            let reason =
                self.serve(&ledger, waiter, &behind.map(|it| it.workload).collect(), &mut pass);
            self.tickets.entry(waiter.connection).and_modify(|ticket| ticket.reason = reason);
        }
        for (id, record) in self.records.iter_mut().filter(|(_, record)| !record.is_moving) {
            record.is_yielding = pass.yielding.contains(id);
        }
        self.withdraw_needless_yields(&ledger);
        // Requests that outlast the limit are suspended with their server, and go on in its next turn.
        let overdue = self
            .leases
            .values()
            .filter(|it| it.asked_at.is_some_and(|at| at.elapsed() >= it.drain));
        overdue.for_each(|lease| lease.channel.hang_up());
        if self.records.values().all(|record| !record.is_moving) && self.lacks_host_memory(&ledger)
        {
            self.spill(&ledger, BTreeSet::new());
        }
        (!self.tickets.is_empty()).then_some(pass.pause)
    }

    /// Lets a leased workload take requests again, if those that it was to leave for have gone away.
    fn withdraw_needless_yields(&mut self, ledger: &Ledger) {
        let wanted =
            BTreeSet::from_iter(ledger.waiters.iter().flat_map(|it| ledger.needs(it).into_keys()));
        for (id, workload) in &ledger.workloads {
            let record = &self.records[id];
            if record.is_moving
                || !record.is_running()
                || workload.holds.keys().any(|gpu| wanted.contains(&**gpu))
            {
                continue;
            }
            for lease in self
                .leases
                .values_mut()
                .filter(|it| it.is_on(&record.identity) && !it.resumes_itself())
            {
                if lease.asked_at.take().is_some() {
                    lease.idle_since = None;
                    let _ = lease.channel.send(&Notice::Granted(()), None);
                }
            }
        }
    }

    /// Whether every process that lives has had the time to register.
    fn knows_everybody(&self) -> bool {
        self.started_at.elapsed() >= REGISTRATION
    }

    /// Answers a ticket that takes no room, or whose workload the daemon does not move.
    fn answer_outside_the_queue(&mut self, id: ConnectionId) {
        let ticket = &self.tickets[&id];
        match (self.workload_of(id, ticket), ticket.pid, ticket.call.clone()) {
            (None, None, _) => self.answer(id, &Notice::Granted(())),
            // Its link has ended, as before a dump by CRIU. It asks again once it has a new one.
            (None, Some(_), _) => {
                _ = self.tickets.remove(&id).map(|ticket| ticket.channel.hang_up())
            }
            (Some(workload), _, Call::Free { gpu }) => {
                if self.knows_everybody() && !self.busy_gpus.contains(&gpu) {
                    let free = self.free_without_others(&gpu, workload);
                    self.answer(
                        id,
                        &free.map_or(
                            Notice::Refused(format!("NVML does not list {gpu}")),
                            Notice::Free,
                        ),
                    );
                }
            }
            (Some(workload), ..)
                if self.records[&workload].is_managed() || self.resumes_itself(id) => {}
            (Some(_), Some(_), Call::Wake | Call::WakeToEnd) => {
                self.answer(id, &Notice::Refused("it was suspended by hand".into()))
            }
            _ => _ = self.tickets.entry(id).and_modify(|ticket| ticket.reason = "a resume by hand"),
        }
    }

    fn free_without_others(&mut self, gpu: &str, asker: WorkloadId) -> Option<u64> {
        self.cards.iter().find(|card| card.uuid == gpu)?;
        // An allocation between the statuses and NVML's answer would count as nobody's.
        let lock = GpuLock::open(&self.config.folder, gpu);
        let _ = lock.as_ref().map(|it| {
            it.take(MEASUREMENT, true).and_then(|_| it.stop_allocations(MEASUREMENT, true))
        });
        self.refresh(|record| record.identity.sharing.is_some());
        let card = self.cards.iter().find(|card| card.uuid == gpu)?;
        Some(self.ledger().free_without_others(card, asker))
    }

    /// Does what can be done for a waiter now, and returns what it still waits for.
    fn serve(
        &mut self,
        ledger: &Ledger,
        waiter: &Waiter,
        behind: &BTreeSet<WorkloadId>,
        pass: &mut Pass,
    ) -> &'static str {
        let (id, record) = (waiter.connection, &self.records[&waiter.workload]);
        let gpus = BTreeSet::from_iter(ledger.needs(waiter).into_keys().map(String::from));
        if record.is_moving || !record.is_settled() {
            return "a move or a command to end";
        }
        if record.is_running() && waiter.allocation.is_none() {
            if !(record.is_yielding && self.leases.contains_key(&id)) {
                self.answer(id, &Notice::Granted(()));
            }
            return "its next turn";
        }
        let decision = policy::decide(ledger, waiter, behind);
        let is_certain = self.knows_everybody() && gpus.is_disjoint(&self.busy_gpus);
        let is_hopeless = decision == Decision::Never
            && policy::decide(&self.at_best(ledger), waiter, behind) == decision;
        let Some(ticket) = self.tickets.get_mut(&id) else { return "" };
        let is_failing = waiter.allocation.is_none() && waiter.failures >= FAILING;
        // A move that is tried again, and fails again, is no progress.
        match decision {
            Decision::Wait(_) if !is_failing => ticket.stuck_since = None,
            Decision::Stuck | Decision::Never if is_certain => {
                _ = ticket.stuck_since.get_or_insert_with(Instant::now)
            }
            _ => {}
        }
        let is_retry = waiter.allocation.is_some()
            && record.refused_at.is_some_and(|at| ticket.since < at + RETRIES);
        let is_overdue =
            is_retry || ticket.stuck_since.is_some_and(|since| since.elapsed() >= STUCK_LIMIT);
        let (is_due, is_lease) = (Instant::now() >= ticket.not_before, ticket.pid.is_none());
        // A driver call that wakes a process has no way to fail.
        let can_fail = is_lease || ticket.call != Call::Wake;
        let (why, gives_up) = match decision {
            Decision::Never => {
                ("memory that no sharing workload holds", is_overdue || (is_hopeless && !is_lease))
            }
            Decision::Stuck => ("a workload that cannot be moved", is_overdue),
            // The contexts were smaller than they might have been. It holds nobody up between its tries.
            Decision::Go(_) if is_failing && (!is_due || (is_overdue && can_fail)) => {
                ("memory that no sharing workload holds", is_overdue)
            }
            decision => {
                let is_first = gpus.is_disjoint(&pass.claimed);
                pass.claimed.extend(gpus.iter().cloned());
                return match decision {
                    Decision::Go(evictions) if is_first && is_due => {
                        self.go(ledger, waiter, &evictions, gpus, pass)
                    }
                    Decision::Wait(time) if is_first => {
                        pass.pause = pass.pause.min(time);
                        "another's turn to end"
                    }
                    _ => "those before it",
                };
            }
        };
        if gives_up && is_certain && can_fail {
            if is_overdue && !is_retry {
                self.records
                    .entry(waiter.workload)
                    .and_modify(|it| it.refused_at = Some(Instant::now()));
            }
            self.answer(id, &Notice::Refused(format!("it has waited in vain for {why}")));
        }
        why
    }

    /// The ledger, if all memory came free that is changing hands, or that a command by hand is moving.
    fn at_best(&self, ledger: &Ledger) -> Ledger {
        let (mut best, records) = (ledger.clone(), self.records.values());
        let leaving = records
            .filter(|it| it.identity.sharing.is_some() && !it.is_managed() && !it.is_settled());
        let leaving = Vec::from_iter(leaving.map(Record::holds));
        for (card, real) in best.cards.iter_mut().zip(&self.cards) {
            let held = leaving
                .iter()
                .filter_map(|holds| holds.get(&card.uuid))
                .map(|it| it.memory + it.context);
            card.free_bytes = held
                .chain([real.free_bytes, self.in_flux.released(&card.uuid)])
                .fold(0, u64::saturating_add)
                .min(card.total_bytes);
        }
        best
    }

    fn go(
        &mut self,
        ledger: &Ledger,
        waiter: &Waiter,
        evictions: &Evictions,
        mut gpus: BTreeSet<String>,
        pass: &mut Pass,
    ) -> &'static str {
        let is_blocked =
            |id| ledger.waiters.iter().any(|it| it.workload == id && it.allocation.is_some());
        gpus.extend(evictions.keys().flat_map(|id| ledger.workloads[id].holds.keys().cloned()));
        if !gpus.is_disjoint(&self.busy_gpus)
            || evictions.keys().any(|id| self.records[id].is_moving)
        {
            return "a move or a command to end";
        }
        pass.yielding.extend(evictions.keys());
        let mut is_leased = false;
        for &victim in evictions.keys() {
            let identity = &self.records[&victim].identity;
            for lease in self.leases.values_mut().filter(|it| it.is_granted && it.is_on(identity)) {
                is_leased = true;
                if is_blocked(victim) {
                    lease.channel.hang_up();
                } else if lease.asked_at.is_none() {
                    lease.asked_at = Some(Instant::now());
                    let _ = lease.channel.send(&Notice::Yield(()), None);
                }
            }
        }
        if is_leased {
            return "another's requests to finish";
        }
        // Older images go to the disk before one that has found no room on the host does.
        if let Some(victim) = evictions.keys().find(|id| self.records[id].lacks_host_memory)
            && self.spill(ledger, gpus.clone())
        {
            self.records.entry(*victim).and_modify(|record| record.lacks_host_memory = false);
            return "an image to go to the disk";
        }
        let departure = |(&id, eviction)| {
            let record = &self.records[&id];
            Move::departure(
                (id, record, &ledger.workloads[&id]),
                eviction,
                record.lacks_host_memory,
                is_blocked(id),
            )
        };
        let (departures, record) =
            (Vec::from_iter(evictions.iter().map(departure)), &self.records[&waiter.workload]);
        let arrival = (!record.is_running() && !self.resumes_itself(waiter.connection))
            .then(|| Move::arrival(waiter.workload, record));
        if departures.is_empty() && arrival.is_none() {
            self.answer(waiter.connection, &Notice::Granted(()));
        } else {
            self.start(Job { waiter: Some(waiter.connection), gpus, departures, arrival });
        }
        "its switch to end"
    }

    fn lacks_host_memory(&self, ledger: &Ledger) -> bool {
        // The image that a running workload keeps cannot go to the disk.
        let away = ledger.workloads.values().filter(|it| it.running_for.is_none());
        let images = away.fold(0u64, |sum, it| sum.saturating_add(it.image_bytes));
        let is_short = || {
            memory_limits()
                .iter()
                .any(|it| it.cgroup.is_none() && it.available < it.limit / HOST_RESERVE)
        };
        images > 0 && (self.config.host_budget.is_some_and(|budget| images > budget) || is_short())
    }

    /// Starts to move one image to the disk, and holds `gpus` meanwhile. Returns false if none can go.
    fn spill(&mut self, ledger: &Ledger, gpus: BTreeSet<String>) -> bool {
        let Some(id) = policy::next_to_spill(ledger).filter(|id| !self.records[id].is_moving)
        else {
            return false;
        };
        let spill = Move::departure(
            (id, &self.records[&id], &ledger.workloads[&id]),
            &Eviction::default(),
            true,
            false,
        );
        self.start(Job { waiter: None, gpus, departures: vec![spill], arrival: None });
        true
    }

    fn start(&mut self, job: Job) {
        self.busy_gpus.extend(job.gpus.iter().cloned());
        for one in job.moves() {
            self.records.entry(one.workload).and_modify(|record| record.is_moving = true);
        }
        let (outbox, list_gpus) = (self.outbox.clone(), self.config.list_gpus);
        thread::spawn(move || {
            let on_arrival = |time| {
                if let Some(id) = job.waiter {
                    let _ = outbox.send(Message::Arrived(id, time));
                }
            };
            let outcome = job.run(list_gpus, on_arrival);
            let _ = outbox.send(Message::Done(Box::new((job, outcome))));
        });
    }
}
