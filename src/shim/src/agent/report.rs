//! Puts what the engine knows into the control protocol's terms.

use crate::{
    agent::waiting::{self, WAITS_FOR_ROOM},
    callbacks,
    gate::{
        self,
        alarm::{self, Alarm},
    },
    runtime::Runtime,
    settings,
    signals::triggers,
};
use gpuckpt_cuda::{Device, ProcessState, Span, Uuid};
use gpuckpt_engine::{self as engine, Inventory, LifecycleStatus, Memory};
use gpuckpt_protocol::{
    Allocation, Failure, Holding, Inspection, KeeperUse, LeftToDriver, Needs, PhaseTiming, State,
    Status, Timing, Upload,
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, time::Duration};

/// The sums of an inventory.
#[derive(Clone, Default)]
struct Totals {
    tracked: BTreeMap<Device, u64>,
    /// The allocations that are left to the driver.
    left: u64,
    /// Those of them that take the process's own room on each device.
    left_on: BTreeMap<Device, u64>,
    /// Whether the stock tool would fail.
    is_beyond_the_driver: bool,
}

/// `status` must answer while a driver call hangs, and then gives the latest figures it had.
fn totals(memory: &Memory) -> Totals {
    static LATEST: Mutex<Option<Totals>> = Mutex::new(None);
    if let Some(inventory) = memory.try_inventory(Duration::from_millis(25)) {
        let is_beyond_the_driver = memory.is_beyond_the_driver(&inventory);
        let mut totals = Totals { is_beyond_the_driver, ..Totals::default() };
        for tracked in &inventory.tracked {
            *totals.tracked.entry(tracked.device).or_default() += tracked.mapped as u64;
        }
        for left in &inventory.left {
            totals.left += left.size as u64;
            if left.takes_own_room() {
                *totals.left_on.entry(left.device).or_default() += left.size as u64;
            }
        }
        *LATEST.lock() = Some(totals);
    }
    LATEST.lock().clone().unwrap_or_default()
}

fn holdings(memory: &Memory, totals: &Totals, now: &LifecycleStatus) -> Vec<Holding> {
    let holding = |(device, gpu, contexts): (Device, Uuid, u64)| {
        let here = |bytes: &BTreeMap<Device, u64>| bytes.get(&device).copied().unwrap_or(0);
        let absence = now.absences.get(&device).copied().unwrap_or_default();
        let resident_bytes = here(&totals.tracked).saturating_sub(absence.memory_bytes);
        // Half of the estimate of a context is its stacks.
        let stack_bytes = if now.shrunk { 0 } else { contexts / 2 };
        let rest = if now.checkpointed { 0 } else { contexts / 2 + here(&totals.left_on) };
        Holding {
            gpu: gpu.to_string(),
            tracked_bytes: here(&totals.tracked),
            resident_bytes,
            sparse_bytes: here(&now.sparse_bytes)
                .saturating_sub(absence.sparse_bytes)
                .min(resident_bytes),
            context_bytes: rest + stack_bytes,
            stack_bytes,
            missing_bytes: absence.memory_bytes + absence.context_bytes,
            lacks_data: absence.lacks_data,
        }
    };
    memory.used_gpus().into_iter().map(holding).collect()
}

/// The process's status at this moment.
pub fn current(runtime: &Runtime) -> Status {
    status(runtime, runtime.lifecycle.status())
}

pub fn status(runtime: &Runtime, now: LifecycleStatus) -> Status {
    let (totals, settings) = (totals(runtime.memory), settings::get());
    // The driver has no states in between, and reports the one that an action started from.
    let cuda_state = match now.settled {
        _ if now.harmed => ProcessState::FAILED,
        _ if now.driver_locked => ProcessState::LOCKED,
        State::Running => ProcessState::RUNNING,
        State::Locked => ProcessState::LOCKED,
        _ => ProcessState::CHECKPOINTED,
    };
    Status {
        pid: std::process::id(),
        state: now.state,
        cuda_state: cuda_state.0,
        phase: now.phase.map(|phase| phase.to_string()),
        copied_bytes: now.copied_bytes,
        context_kept: now.state == State::Suspended && !now.checkpointed,
        wakes: now.state == State::Suspended && alarm::get() == Alarm::Any,
        waiting_calls: gate::parked_calls() as u32,
        waits_for_room: WAITS_FOR_ROOM.any(),
        idle_ms: waiting::idle_time().map(|time| time.as_millis() as u64),
        name: settings.name.clone(),
        sharing: settings.sharing(),
        holdings: holdings(runtime.memory, &totals, &now),
        party: Some(runtime.memory.party()),
        discardable_bytes: runtime
            .memory
            .marked()
            .iter()
            .map(|range| range.end - range.start)
            .sum(),
        stock_safe: now.phase.is_none() && !totals.is_beyond_the_driver,
        tracked_bytes: totals.tracked.values().sum(),
        driver_bytes: totals.left,
        image_bytes: now.image_bytes,
        image_files: now.image_files.iter().map(|file| file.display().to_string()).collect(),
        gpus: now.gpus.iter().map(ToString::to_string).collect(),
        cycles: now.cycles,
        suspend_signal: triggers::status(settings.suspend_signal),
        resume_signal: triggers::status(settings.resume_signal),
        keeper: KeeperUse {
            enabled: settings.uses_keeper(),
            in_use: now.keeper == Some(Ok(())),
            error: now.keeper.and_then(Result::err),
        },
        last_suspend: now.last_suspend.map(timing),
        last_resume: now.last_resume.map(timing),
        last_error: now.last_error,
        notes: callbacks::notes(),
    }
}

fn timing(report: engine::Report) -> Timing {
    let phases: Vec<_> = (report.phases.iter())
        .map(|(phase, time)| PhaseTiming { name: phase.to_string(), seconds: time.as_secs_f64() })
        .collect();
    let seconds = phases.iter().map(|phase| phase.seconds).sum();
    let traffic = report.traffic;
    Timing {
        seconds,
        bytes: traffic.raw,
        skipped_bytes: traffic.skipped(),
        filled_bytes: traffic.filled,
        sent_bytes: traffic.sent,
        direct_bytes: traffic.direct,
        discarded_bytes: traffic.discarded,
        verified_bytes: traffic.verified,
        keeper_bytes: traffic.by_keeper,
        keeper_seconds: traffic.keeper_time.as_secs_f64(),
        streams: traffic.streams,
        phases,
    }
}

pub fn inspection(runtime: &Runtime) -> Inspection {
    let status = current(runtime);
    let Inventory { mut tracked, mut left, .. } = runtime.memory.inventory();
    tracked.sort_by_key(|tracked| tracked.span);
    left.extend(gate::inside_if_open(|| runtime.memory.graph_memory()).unwrap_or_default());
    let mut groups = BTreeMap::new();
    for left in left {
        let (device, reason) = (left.device.0, <&str>::from(left.reason));
        let empty = || LeftToDriver { device, reason: reason.into(), count: 0, bytes: 0 };
        let group = groups.entry((device, reason)).or_insert_with(empty);
        group.count += 1;
        group.bytes += left.size as u64;
    }
    Inspection {
        status,
        allocations: tracked.iter().map(|tracked| allocation(runtime, tracked)).collect(),
        uploads_partial: runtime.memory.uploads_are_partial(),
        left_to_driver: groups.into_values().collect(),
    }
}

fn allocation(runtime: &Runtime, tracked: &engine::Tracked) -> Allocation {
    let address = tracked.span.address;
    let upload = |part: Span| Upload { offset: part.address - address, size: part.len as u64 };
    Allocation {
        kind: <&str>::from(tracked.kind).into(),
        address,
        size: tracked.size as u64,
        mapped_bytes: tracked.mapped as u64,
        device: tracked.device.0,
        uploads: runtime.memory.uploads(tracked.span).into_iter().map(upload).collect(),
    }
}

/// What is not to be checked is left out.
pub fn needs(mut needs: Needs, timeout: Duration, on_host: bool, on_gpus: bool) -> Needs {
    if !on_host {
        needs.host_rooms.clear();
    }
    if !on_gpus {
        for need in &mut needs.gpus {
            need.bytes = 0;
            need.restore_bytes = 0;
        }
    }
    Needs { timeout_ms: timeout.as_millis() as u64, ..needs }
}

pub fn failure(error: engine::Error) -> Failure {
    Failure::with_kind(error.to_string(), error.cause.code().0.get().into())
}
