//! GPU memory that the statuses and NVML disagree about for a moment.
//!
//! Room that was granted still looks free until the allocation is made. The memory of a process that has ended
//! looks like a stranger's until the driver has taken it back.

use crate::ledger::{Allocation, Hold, Ledger, WorkloadId};
use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

/// How long granted room is kept, if the allocation never shows.
const GRANT: Duration = Duration::from_secs(1);
/// How long the driver may take over a process that has ended.
const RELEASE: Duration = Duration::from_secs(10);

struct Grant {
    gpu: String,
    /// What the workload holds there once it has allocated.
    total: u64,
    bytes: u64,
    at: Instant,
}

#[derive(Default)]
pub struct InFlux {
    grants: BTreeMap<WorkloadId, Grant>,
    releases: Vec<(String, u64, Instant)>,
}

fn held(ledger: &Ledger, workload: WorkloadId, gpu: &str) -> u64 {
    let hold = ledger.workloads.get(&workload).and_then(|it| it.holds.get(gpu));
    hold.map_or(0, |hold| hold.tracked + hold.context)
}

impl InFlux {
    pub fn grant(
        &mut self,
        ledger: &Ledger,
        workload: WorkloadId,
        Allocation { gpu, bytes }: Allocation,
    ) {
        let total = held(ledger, workload, &gpu).saturating_add(bytes);
        self.grants.insert(workload, Grant { gpu, total, bytes, at: Instant::now() });
    }

    /// A workload that asks again has made its last allocation, or has failed to.
    pub fn withdraw_grant(&mut self, workload: WorkloadId) {
        self.grants.remove(&workload);
    }

    /// Notes what a workload held `before` and holds `after` one of its processes has gone.
    pub fn release(&mut self, before: BTreeMap<String, Hold>, after: &BTreeMap<String, Hold>) {
        let bytes = |hold: &Hold| hold.memory + hold.context;
        for (gpu, hold) in before {
            let gone = bytes(&hold).saturating_sub(after.get(&gpu).map_or(0, bytes));
            self.releases.push((gpu, gone, Instant::now()));
        }
    }

    pub fn forget_the_old(&mut self) {
        self.grants.retain(|_, grant| grant.at.elapsed() < GRANT);
        self.releases.retain(|(.., at)| at.elapsed() < RELEASE);
    }

    /// What was granted on a GPU, and has not been taken yet.
    pub fn granted(&self, ledger: &Ledger, gpu: &str) -> u64 {
        let grants = self.grants.iter().filter(|(_, grant)| grant.gpu == gpu);
        let left =
            |(&id, it): (_, &Grant)| it.total.saturating_sub(held(ledger, id, gpu)).min(it.bytes);
        grants.map(left).fold(0, u64::saturating_add)
    }

    /// What may be about to come free there.
    pub fn released(&self, gpu: &str) -> u64 {
        self.releases.iter().filter(|(of, ..)| of == gpu).map(|(_, bytes, _)| bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::{Activity, Workload};

    /// Workload 1 has a context of 5 bytes on GPU A, and has allocated `tracked` there.
    fn ledger(tracked: u64) -> Ledger {
        let hold = Hold { tracked, memory: tracked, context: 5, ..Hold::default() };
        let workload = Workload {
            priority: 0,
            holds: [("A".into(), hold)].into(),
            activity: Activity::Idle,
            unused_for: Duration::ZERO,
            running_for: Some(Duration::ZERO),
            turn: Duration::ZERO,
            keeps_context: false,
            image_bytes: 0,
        };
        Ledger { workloads: [(1, workload)].into(), ..Ledger::default() }
    }

    #[test]
    fn granted_room_is_kept_until_it_is_taken_or_asked_for_again() {
        let mut in_flux = InFlux::default();
        in_flux.grant(&ledger(100), 1, Allocation { gpu: "A".into(), bytes: 40 });
        for (tracked, kept) in [(100, 40), (130, 10), (140, 0), (200, 0), (20, 40)] {
            assert_eq!(in_flux.granted(&ledger(tracked), "A"), kept, "with {tracked}");
        }
        assert_eq!(in_flux.granted(&ledger(100), "B"), 0);
        in_flux.withdraw_grant(1);
        assert_eq!(in_flux.granted(&ledger(100), "A"), 0);
    }
}
