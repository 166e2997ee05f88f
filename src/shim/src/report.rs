//! Puts what the engine knows into the control protocol's terms.

use crate::{
    alarm::{self, Alarm},
    gate,
    runtime::Runtime,
    settings, signals,
};
use gpuckpt_control::{
    Allocation, Failure, GpuNeed, HostRoom, Inspection, KeeperUse, LeftToDriver, Needs,
    PhaseTiming, Reply, State, Status, Stretch, Timing, Upload,
};
use gpuckpt_cuda::{ProcessState, Span};
use gpuckpt_engine::{self as engine, Inventory, Memory, Snapshot};
use parking_lot::Mutex;
use std::{collections::BTreeMap, time::Duration};

/// The bytes that are tracked and left to the driver, and whether any are shared.
///
/// `status` must answer while a driver call hangs, and then gives the latest figures it had.
fn totals(memory: &Memory) -> (u64, u64, bool) {
    static LATEST: Mutex<(u64, u64, bool)> = Mutex::new((0, 0, false));
    if let Some(inventory) = memory.try_inventory(Duration::from_millis(25)) {
        *LATEST.lock() = (
            inventory.tracked.iter().map(|tracked| tracked.mapped as u64).sum(),
            inventory.left.iter().map(|left| left.size as u64).sum(),
            memory.is_shared(&inventory),
        );
    }
    *LATEST.lock()
}

pub fn status(runtime: &Runtime, now: Snapshot) -> Status {
    let ((tracked_bytes, driver_bytes, is_shared), settings) =
        (totals(runtime.memory), settings::get());
    // The driver has no states in between, and reports the one that an action started from.
    let cuda_state = match now.settled {
        _ if now.harmed => ProcessState::FAILED,
        _ if now.driver_locked => ProcessState::LOCKED,
        engine::State::Running => ProcessState::RUNNING,
        engine::State::Locked => ProcessState::LOCKED,
        _ => ProcessState::CHECKPOINTED,
    };
    Status {
        pid: std::process::id(),
        state: match now.state {
            engine::State::Running => State::Running,
            engine::State::Suspending => State::Suspending,
            engine::State::Locked => State::Locked,
            engine::State::Suspended => State::Suspended,
            engine::State::Resuming => State::Resuming,
        },
        cuda_state: cuda_state.0,
        phase: now.phase.map(|phase| phase.to_string()),
        copied_bytes: now.copied_bytes,
        context_kept: now.state == engine::State::Suspended && !now.checkpointed,
        wakes: now.state == engine::State::Suspended && alarm::get() == Alarm::Any,
        discardable_bytes: runtime
            .memory
            .marked()
            .iter()
            .map(|range| range.end - range.start)
            .sum(),
        stock_safe: now.phase.is_none() && !is_shared,
        tracked_bytes,
        driver_bytes,
        image_bytes: now.image_bytes,
        image_files: now.image_files.iter().map(|file| file.display().to_string()).collect(),
        gpus: now.gpus.iter().map(ToString::to_string).collect(),
        cycles: now.cycles,
        suspend_signal: signals::trigger(settings.suspend_signal),
        resume_signal: signals::trigger(settings.resume_signal),
        keeper: KeeperUse {
            enabled: settings.keeper,
            in_use: now.keeper == Some(Ok(())),
            error: now.keeper.and_then(Result::err),
        },
        last_suspend: now.last_suspend.map(timing),
        last_resume: now.last_resume.map(timing),
        last_error: now.last_error,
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

pub fn timeline() -> Vec<Stretch> {
    let stretch = |stretch: engine::timeline::Stretch| Stretch {
        track: stretch.track.to_string(),
        name: stretch.name.into(),
        start_us: stretch.start.as_micros() as u64,
        end_us: stretch.end.as_micros() as u64,
        bytes: stretch.bytes,
    };
    engine::timeline::take().into_iter().map(stretch).collect()
}

pub fn inspection(runtime: &Runtime) -> Inspection {
    let status = runtime.status();
    let Inventory { mut tracked, mut left, .. } = runtime.memory.inventory();
    tracked.sort_by_key(|tracked| tracked.span);
    left.extend(gate::inside_if_open(|| runtime.memory.graph_memory()).unwrap_or_default());
    let mut groups = BTreeMap::new();
    for left in left {
        let (device, reason) = (left.device.0, left.reason.name());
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
        kind: tracked.kind.name().into(),
        address,
        size: tracked.size as u64,
        mapped_bytes: tracked.mapped as u64,
        device: tracked.device.0,
        uploads: runtime.memory.uploads(tracked.span).into_iter().map(upload).collect(),
    }
}

/// What is not to be checked is left out.
pub fn needs(needs: engine::Needs, timeout: Duration, on_host: bool, on_gpus: bool) -> Reply {
    let rooms = needs.host_rooms.iter().filter(|_| on_host);
    let gpu = |need: &engine::GpuNeed| GpuNeed {
        uuid: need.uuid.to_string(),
        bytes: need.bytes * u64::from(on_gpus),
        restore_bytes: need.restore_bytes * u64::from(on_gpus),
        free: need.free,
        keeper_free: need.keeper_free,
    };
    Reply::Needs(Needs {
        timeout_ms: timeout.as_millis() as u64,
        host_bytes: needs.host_bytes,
        host_rooms: rooms
            .map(|room| HostRoom {
                cgroup: room.cgroup,
                limit: room.limit,
                available: room.available,
            })
            .collect(),
        gpus: needs.gpus.iter().map(gpu).collect(),
        scratch_bytes: needs.scratch_bytes,
    })
}

pub fn failure(error: engine::Error) -> Failure {
    Failure::with_code(error.to_string(), error.cause.code().0.get())
}
