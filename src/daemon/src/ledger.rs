//! Who holds what and who waits, at one moment: all that the policy knows.

use gpuckpt_protocol::daemon::Card;
use std::{collections::BTreeMap, time::Duration};

/// The daemon's number for a workload. It is never used again.
pub type WorkloadId = u64;
/// Likewise for a connection.
pub type ConnectionId = u64;

/// A workload's part of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hold {
    /// All of the memory that gpuckpt moves.
    pub tracked: u64,
    /// The part of it that is on the GPU.
    pub memory: u64,
    /// The part of that which would come back almost without the link.
    pub sparse: u64,
    /// An estimate of what its contexts take.
    pub context: u64,
    /// The part of that which leaves without the driver's checkpoint.
    pub stacks: u64,
    /// What it needs to run again.
    pub missing: u64,
}

/// What a workload is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It has no use for its GPUs now.
    Idle,
    /// It counts as busy for at least so long, unless its turn ends.
    Busy(Duration),
    /// It cannot be moved for now: it is stopped, in a command, or its latest move has failed.
    Stuck,
}

/// A workload that the daemon may move.
#[derive(Clone, Debug)]
pub struct Workload {
    pub priority: u32,
    /// By the GPU's UUID.
    pub holds: BTreeMap<String, Hold>,
    pub activity: Activity,
    /// How long ago it last worked.
    pub unused_for: Duration,
    /// How long ago its turn began. `None` unless it runs.
    pub running_for: Option<Duration>,
    /// The length of that turn.
    pub turn: Duration,
    pub keeps_context: bool,
    /// Its images in host memory.
    pub image_bytes: u64,
}

/// An allocation that waits.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub gpu: String,
    pub bytes: u64,
}

/// A request for a workload to run, perhaps with room for one more allocation.
#[derive(Clone, Debug)]
pub struct Waiter {
    pub connection: ConnectionId,
    pub workload: WorkloadId,
    pub allocation: Option<Allocation>,
    /// How often the room that it was given has not been enough.
    pub failures: u32,
    pub waited: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub cards: Vec<Card>,
    pub workloads: BTreeMap<WorkloadId, Workload>,
    pub waiters: Vec<Waiter>,
    /// The least length of a turn.
    pub turn: Duration,
}

impl Ledger {
    /// What a waiter lacks on each GPU.
    pub fn needs<'a>(&'a self, waiter: &'a Waiter) -> BTreeMap<&'a str, u64> {
        let holds =
            self.workloads[&waiter.workload].holds.iter().filter(|(_, hold)| hold.missing > 0);
        let mut needs = BTreeMap::from_iter(holds.map(|(gpu, hold)| (&**gpu, hold.missing)));
        if let Some(Allocation { gpu, bytes }) = &waiter.allocation {
            let need = needs.entry(gpu).or_default();
            *need = need.saturating_add(*bytes);
        }
        needs
    }

    /// What would be free on a card if all workloads but one left it.
    pub fn free_without_others(&self, card: &Card, asker: WorkloadId) -> u64 {
        let held = |workload: &Workload| {
            let hold = workload.holds.get(&card.uuid).copied().unwrap_or_default();
            hold.memory + if workload.keeps_context { 0 } else { hold.context }
        };
        let others = self.workloads.iter().filter(|(id, _)| **id != asker);
        (card.free_bytes + others.map(|(_, workload)| held(workload)).sum::<u64>())
            .min(card.total_bytes)
    }
}
