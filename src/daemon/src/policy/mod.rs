//! Decides who is served next, and who makes room. Each function depends on its arguments alone.
//!
//! - Waiters are served in the order of their arrival. Each step of priority counts as one turn of waiting.
//! - A busy workload keeps its GPU for a turn, and for one more with each step of priority over the waiter's.
//!   Its own allocations go first meanwhile, so that it can use the turn.
//! - The least recently used leave first, and only as much as is needed. What is quickest to bring back
//!   leaves first: caches and zeros, then other memory, then the contexts' stacks. A context goes last, since it is
//!   slow to come back and cannot be preempted afterwards.

#[cfg(test)]
mod tests;

use crate::ledger::{Activity, Hold, Ledger, Waiter, Workload, WorkloadId};
use gpuckpt_protocol::{daemon::Card, headroom};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// From this many failures on, an allocation is taken to need more than it says.
const DOUBTFUL_FAILURES: u32 = 2;
/// A context with much code or many graphs can take several times its estimate.
const CONTEXT_DOUBT: u64 = 4;
/// How long a waiter waits for a workload with a cache that is about to count as idle.
const MOMENT: Duration = Duration::from_millis(20);

/// How far one workload is to leave.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Eviction {
    /// The memory that it gives up on each GPU.
    pub bytes: BTreeMap<String, u64>,
    /// Whether it gives up all of its memory, and its contexts' stacks.
    pub drops_stacks: bool,
    /// Whether it leaves all of its GPUs altogether.
    pub drops_context: bool,
}

pub type Evictions = BTreeMap<WorkloadId, Eviction>;

/// What becomes of a waiter. The later variants outweigh the earlier ones.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// It is served, after these have left.
    Go(Evictions),
    /// Another's turn is in the way, for about so long. Those behind it wait too.
    Wait(Duration),
    /// A workload that cannot be moved now is in the way.
    Stuck,
    /// It would not fit even if all others left.
    Never,
}

/// The waiters, in the order in which they are served.
pub fn order(ledger: &Ledger) -> Vec<&Waiter> {
    let mut waiters = Vec::from_iter(&ledger.waiters);
    waiters.sort_by_key(|waiter| {
        let workload = &ledger.workloads[&waiter.workload];
        let in_turn_for = workload
            .running_for
            .filter(|time| *time < workload.turn && waiter.allocation.is_some());
        Reverse((in_turn_for, waiter.waited + ledger.turn * workload.priority))
    });
    waiters
}

/// Another workload on a GPU that the waiter needs.
struct Holder<'a> {
    id: WorkloadId,
    workload: &'a Workload,
    hold: Hold,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Idle,
    /// It is busy, and its turn is over.
    Due,
    /// It may stay for so long.
    Protected(Duration),
    Stuck,
}

impl Holder<'_> {
    fn context(&self) -> u64 {
        if self.workload.keeps_context { 0 } else { self.hold.context }
    }

    fn bytes(&self) -> u64 {
        self.hold.memory + self.context()
    }
}

/// Decides for `waiter`. The workloads in `behind` wait for allocations that are served later, so their
/// turns are of no use to them.
pub fn decide(ledger: &Ledger, waiter: &Waiter, behind: &BTreeSet<WorkloadId>) -> Decision {
    let priority = ledger.workloads[&waiter.workload].priority;
    let standing = |id, workload: &Workload| {
        let turn = workload.turn * (1 + workload.priority.saturating_sub(priority));
        match (workload.activity, workload.running_for) {
            (Activity::Stuck, _) => Standing::Stuck,
            (Activity::Idle, _) => Standing::Idle,
            _ if behind.contains(&id) => Standing::Idle,
            (Activity::Busy(rest), Some(time)) if time < turn => {
                Standing::Protected(rest.min(turn - time))
            }
            (Activity::Busy(_), _) => Standing::Due,
        }
    };
    let mut decision = Decision::Go(Evictions::new());
    for (gpu, bytes) in ledger.needs(waiter) {
        let Some(card) = ledger.cards.iter().find(|card| card.uuid == gpu) else {
            return Decision::Never;
        };
        let others = ledger.workloads.iter().filter(|(id, _)| **id != waiter.workload);
        let mut holders = Vec::from_iter(others.filter_map(|(&id, workload)| {
            Some(Holder {
                id,
                workload,
                hold: *workload.holds.get(gpu)?,
                standing: standing(id, workload),
            })
        }));
        holders.retain(|holder| holder.bytes() > 0);
        holders.sort_by_key(|holder| Reverse(holder.workload.unused_for));
        decision = combine(decision, decide_on(card, waiter, bytes, &holders));
    }
    decision
}

fn decide_on(card: &Card, waiter: &Waiter, bytes: u64, holders: &[Holder]) -> Decision {
    let (free, margin) = (card.free_bytes, headroom(card.total_bytes));
    let is_doubtful = waiter.failures >= DOUBTFUL_FAILURES && bytes <= free;
    // The waiter cannot do with less than `least`, and is given `wanted` if others have that.
    let (least, wanted) = match waiter.allocation {
        Some(_) if is_doubtful => (free + 1, 2 * free + margin),
        Some(_) => (bytes, bytes.saturating_add(margin)),
        None => (bytes, bytes.saturating_add(margin * (1 + u64::from(waiter.failures)))),
    };
    // A client that asks one model after another would otherwise have the rest lose their weights.
    let idle_after = |holder: &Holder| match holder.workload.activity {
        Activity::Busy(rest) if holder.hold.sparse > 0 && waiter.waited + rest < MOMENT => {
            Some(rest)
        }
        _ => None,
    };
    if let Some(rest) = holders.iter().filter_map(idle_after).max().filter(|_| wanted > free) {
        return Decision::Wait(rest);
    }
    let of = |standing| holders.iter().filter(move |holder| holder.standing == standing);
    let (idle, due) = (Vec::from_iter(of(Standing::Idle)), Vec::from_iter(of(Standing::Due)));
    let movable = [&idle[..], &due].concat();
    let with =
        |holders: &[&Holder]| free + holders.iter().map(|holder| holder.bytes()).sum::<u64>();
    // Idle contexts go before a busy workload's memory, if both can run then.
    if let Some(enough) = [&idle, &movable].into_iter().find(|holders| with(holders) >= wanted) {
        return Decision::Go(evict(&card.uuid, enough, wanted.saturating_sub(free)));
    }
    // The contexts' sizes are estimates, and nobody may be refused for an estimate that is too low.
    let at_most =
        free + holders.iter().map(|it| it.hold.memory + it.context() * CONTEXT_DOUBT).sum::<u64>();
    let protection = |holder: &Holder| match holder.standing {
        Standing::Protected(time) => Some(time),
        _ => None,
    };
    match holders.iter().filter_map(protection).min() {
        _ if least > at_most.min(card.total_bytes) => Decision::Never,
        Some(time) => Decision::Wait(time),
        None if with(&movable) < least && of(Standing::Stuck).next().is_some() => Decision::Stuck,
        None => Decision::Go(evict(&card.uuid, &movable, wanted - free)),
    }
}

/// Takes `bytes` from the `holders` in their order: their sparse memory, the rest, their stacks and their contexts.
fn evict(gpu: &str, holders: &[&Holder], mut bytes: u64) -> Evictions {
    let mut taken = vec![0; holders.len()];
    for (holder, taken) in holders.iter().zip(&mut taken) {
        // A workload that runs is not stopped for a small part of what is needed.
        if holder.workload.running_for.is_none() || 2 * holder.hold.sparse >= bytes {
            *taken = bytes.min(holder.hold.sparse);
            bytes -= *taken;
        }
    }
    let mut evictions = Evictions::new();
    for (holder, sparse) in holders.iter().zip(taken) {
        let dense = bytes.min(holder.hold.memory - sparse);
        bytes -= dense;
        if sparse + dense > 0 {
            evictions.entry(holder.id).or_default().bytes.insert(gpu.into(), sparse + dense);
        }
    }
    // As few contexts go as leave no more than the others' stacks can give.
    let mut staying = Vec::from_iter(holders.iter().filter(|holder| holder.context() > 0));
    while bytes > staying.iter().map(|holder| holder.hold.stacks).sum() && !staying.is_empty() {
        let holder = staying.remove(0);
        evictions.entry(holder.id).or_default().drops_context = true;
        bytes = bytes.saturating_sub(holder.context());
    }
    for holder in staying.iter().filter(|holder| holder.hold.stacks > 0) {
        if bytes > 0 {
            evictions.entry(holder.id).or_default().drops_stacks = true;
            bytes = bytes.saturating_sub(holder.hold.stacks);
        }
    }
    evictions
}

/// The decision for two GPUs together.
fn combine(one: Decision, other: Decision) -> Decision {
    use Decision::*;
    match (one, other) {
        (Never, _) | (_, Never) => Never,
        (Stuck, _) | (_, Stuck) => Stuck,
        (Wait(one), Wait(other)) => Wait(one.max(other)),
        (Wait(time), Go(_)) | (Go(_), Wait(time)) => Wait(time),
        (Go(mut all), Go(more)) => {
            for (id, Eviction { bytes, drops_stacks, drops_context }) in more {
                let eviction = all.entry(id).or_default();
                eviction.bytes.extend(bytes);
                eviction.drops_stacks |= drops_stacks;
                eviction.drops_context |= drops_context;
            }
            Go(all)
        }
    }
}

/// The workload whose image goes to the disk first: the least recently used that nobody waits for.
pub fn next_to_spill(ledger: &Ledger) -> Option<WorkloadId> {
    let is_awaited = |id| ledger.waiters.iter().any(|waiter| waiter.workload == id);
    let away = ledger.workloads.iter().filter(|(id, it)| {
        it.running_for.is_none()
            && it.activity == Activity::Idle
            && it.image_bytes > 0
            && !is_awaited(**id)
    });
    away.max_by_key(|(_, workload)| workload.unused_for).map(|(&id, _)| id)
}
