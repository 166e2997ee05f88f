//! Carries out one decision: some workloads leave, and one comes back.

use crate::{
    books::Record,
    ledger::{ConnectionId, Workload, WorkloadId},
    policy::Eviction,
};
use gpuckpt_coordinator::{ListGpus, Side, carry_out, swap};
use gpuckpt_protocol::{Failure, Request, Suspend, WHOLE_SHARE, daemon::Tier};
use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

/// How long a workload that waits for an allocation gets to come to rest. It does so at once, or else the
/// allocation is in a stream capture or in the middle of a step, and it never will.
const BLOCKED_DRAIN_MS: u64 = 2000;

/// One workload's part in a job.
pub struct Move {
    pub workload: WorkloadId,
    pub from: Tier,
    pub request: Request,
    pids: Vec<u32>,
}

impl Move {
    fn new(workload: WorkloadId, record: &Record, request: Request) -> Self {
        Self { workload, from: record.tier(), request, pids: record.pids() }
    }

    pub fn arrival(id: WorkloadId, record: &Record) -> Self {
        Self::new(id, record, Request::resume(None))
    }

    /// With `spill`, its image goes to the disk. It `is_blocked` if it waits for an allocation.
    pub fn departure(
        (id, record, workload): (WorkloadId, &Record, &Workload),
        eviction: &Eviction,
        spill: bool,
        is_blocked: bool,
    ) -> Self {
        let keep = workload.holds.iter().map(|(gpu, hold)| {
            let share = match eviction.bytes.get(gpu) {
                Some(bytes) => {
                    // Rounded down, it would cost a further block.
                    (hold.memory - bytes).saturating_mul(WHOLE_SHARE).div_ceil(hold.tracked.max(1))
                }
                None => WHOLE_SHARE,
            };
            (gpu.clone(), share)
        });
        let discards = record.identity.sharing.is_some_and(|it| it.discards);
        let suspend = Suspend {
            keep_context: !eviction.drops_context,
            keep: keep.filter(|_| !eviction.drops_context && !eviction.drops_stacks).collect(),
            shrink: eviction.drops_stacks,
            spill,
            discard: discards && record.is_running() && !is_blocked,
            timeout_ms: is_blocked.then_some(BLOCKED_DRAIN_MS),
            wake: true,
            ..Suspend::default()
        };
        Self::new(id, record, Request::Suspend(suspend))
    }

    fn side(&self) -> Side<'_> {
        Side { request: self.request.clone(), pids: &self.pids }
    }
}

pub struct Job {
    /// The waiter that it serves.
    pub waiter: Option<ConnectionId>,
    /// No other job is planned on these while it runs.
    pub gpus: BTreeSet<String>,
    pub departures: Vec<Move>,
    pub arrival: Option<Move>,
}

/// What has come of a job.
#[derive(Default)]
pub struct Outcome {
    /// The moves that were made, with their times.
    pub moved: Vec<(WorkloadId, Duration)>,
    /// The move that has ended the job.
    pub failed: Option<(WorkloadId, Failure)>,
    /// How long it has taken.
    pub time: Duration,
}

impl Job {
    pub fn moves(&self) -> impl Iterator<Item = &Move> {
        self.departures.iter().chain(&self.arrival)
    }

    /// In a swap the arrival runs before the job ends. `on_arrival` then gets the time so far.
    pub fn run(&self, list_gpus: ListGpus, on_arrival: impl FnOnce(Duration)) -> Outcome {
        let (start, mut outcome) = (Instant::now(), Outcome::default());
        let on_arrival = || on_arrival(start.elapsed());
        outcome.failed = self.try_run(list_gpus, on_arrival, &mut outcome.moved).err();
        Outcome { time: start.elapsed(), ..outcome }
    }

    fn try_run(
        &self,
        list_gpus: ListGpus,
        on_arrival: impl FnOnce(),
        moved: &mut Vec<(WorkloadId, Duration)>,
    ) -> Result<(), (WorkloadId, Failure)> {
        // The arrival overlaps the copy of one workload that runs, and uses both directions of the link.
        let running = self.departures.iter().find(|it| it.from == Tier::Running);
        let pair = running.zip(self.arrival.as_ref());
        let is_paired = |one: &&Move| {
            pair.is_some_and(|(out, back)| [out.workload, back.workload].contains(&one.workload))
        };
        for single in self.moves().filter(|it| !is_paired(it)) {
            let start = Instant::now();
            carry_out(&single.request, &single.pids, None, list_gpus)
                .map_err(|it| (single.workload, it))?;
            moved.push((single.workload, start.elapsed()));
        }
        if let Some((out, back)) = pair {
            let start = Instant::now();
            let swapped =
                swap(&out.side(), &back.side(), list_gpus, on_arrival).map_err(|failure| {
                    let is_leavers = failure.pid.is_some_and(|pid| out.pids.contains(&pid));
                    (if is_leavers { out.workload } else { back.workload }, failure)
                })?;
            moved.extend([
                (out.workload, start.elapsed()),
                (back.workload, swapped.arrived_at - start),
            ]);
        }
        Ok(())
    }
}
