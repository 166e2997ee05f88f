//! Puts what the engine knows into the control protocol's terms.

use crate::{
    callbacks,
    gate::{
        self,
        alarm::{self, Alarm},
    },
    runtime::Runtime,
    settings,
    signals::triggers,
};
use gpuckpt_cuda::{ProcessState, Span};
use gpuckpt_engine::{self as engine, Inventory, LifecycleStatus, Memory};
use gpuckpt_protocol::{
    Allocation, Failure, Inspection, KeeperUse, LeftToDriver, Needs, PhaseTiming, State, Status,
    Timing, Upload,
};
use parking_lot::Mutex;
use std::{collections::BTreeMap, time::Duration};

/// The bytes that are tracked and left to the driver, and whether the stock tool would fail.
///
/// `status` must answer while a driver call hangs, and then gives the latest figures it had.
fn totals(memory: &Memory) -> (u64, u64, bool) {
    static LATEST: Mutex<(u64, u64, bool)> = Mutex::new((0, 0, false));
    if let Some(inventory) = memory.try_inventory(Duration::from_millis(25)) {
        *LATEST.lock() = (
            inventory.tracked.iter().map(|tracked| tracked.mapped as u64).sum(),
            inventory.left.iter().map(|left| left.size as u64).sum(),
            memory.is_beyond_the_driver(&inventory),
        );
    }
    *LATEST.lock()
}

/// The process's status at this moment.
pub fn current(runtime: &Runtime) -> Status {
    status(runtime, runtime.lifecycle.status())
}

pub fn status(runtime: &Runtime, now: LifecycleStatus) -> Status {
    let ((tracked_bytes, driver_bytes, is_beyond_the_driver), settings) =
        (totals(runtime.memory), settings::get());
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
        party: Some(runtime.memory.party()),
        discardable_bytes: runtime
            .memory
            .marked()
            .iter()
            .map(|range| range.end - range.start)
            .sum(),
        stock_safe: now.phase.is_none() && !is_beyond_the_driver,
        tracked_bytes,
        driver_bytes,
        image_bytes: now.image_bytes,
        image_files: now.image_files.iter().map(|file| file.display().to_string()).collect(),
        gpus: now.gpus.iter().map(ToString::to_string).collect(),
        cycles: now.cycles,
        suspend_signal: triggers::status(settings.suspend_signal),
        resume_signal: triggers::status(settings.resume_signal),
        keeper: KeeperUse {
            enabled: settings.keeper,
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
