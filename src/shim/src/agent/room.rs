//! The room that this process holds for a command, on its GPUs and on the host.

use crate::settings;
use gpuckpt_host::locks::{GpuLock, HostReservation, SQUATTER_LIMIT, Waited};
use gpuckpt_host::memory_limits;
use gpuckpt_protocol::{ErrorKind, Failure, Reserved};
use std::{
    io,
    time::{Duration, Instant},
};

#[derive(Default)]
pub struct HeldRoom {
    gpus: Vec<GpuLock<'static>>,
    host: Option<HostReservation>,
    /// When the command first reserved host memory.
    reserving_since: Option<Instant>,
}

impl HeldRoom {
    /// Takes the lock on each GPU. The `first` member waits for it, and the others share it.
    pub fn lock_gpus(
        &mut self,
        gpus: &[String],
        first: bool,
        limit: Duration,
        force: bool,
    ) -> Result<(), Failure> {
        self.unlock_gpus();
        for uuid in gpus {
            let Some(lock) = usable(GpuLock::open(&settings::get().runtime_dir, uuid)) else {
                continue;
            };
            let waited =
                if first { lock.take(limit, force) } else { lock.share().map(|()| Waited::Free) };
            heed(usable(waited), limit, &format!("another resume onto {uuid}"))?;
            self.gpus.push(lock);
        }
        Ok(())
    }

    /// Keeps other processes from allocating on the GPUs that are locked.
    pub fn stop_allocations(&self, limit: Duration, force: bool) -> Result<(), Failure> {
        self.gpus.iter().try_for_each(|lock| {
            let waited = usable(lock.stop_allocations(limit, force));
            heed(waited, limit, &format!("an allocation on {}", lock.uuid))
        })
    }

    pub fn unlock_gpus(&mut self) {
        self.gpus.clear();
    }

    /// Changes the reservation to `bytes`. Unless that is 0, returns what other commands have reserved.
    pub fn reserve_host(&mut self, bytes: u64) -> Vec<Reserved> {
        self.host = None;
        if bytes == 0 {
            return Vec::new();
        }
        let cgroups = Vec::from_iter(memory_limits().iter().map(|room| room.cgroup));
        self.host = usable(HostReservation::new(&settings::get().runtime_dir, &cgroups, bytes));
        let heeds_all =
            self.reserving_since.get_or_insert_with(Instant::now).elapsed() < SQUATTER_LIMIT;
        let by_others = |cgroup| {
            let mut others = usable(self.host.as_ref()?.others(cgroup))?;
            others.retain(|(holder, _)| heeds_all || !holder.is_squatter());
            let by = others.iter().max_by_key(|(_, bytes)| bytes)?.0.to_string();
            Some(Reserved { cgroup, bytes: others.iter().map(|(_, bytes)| bytes).sum(), by })
        };
        cgroups.into_iter().filter_map(by_others).collect()
    }
}

/// A folder that cannot be used gets a warning, since a process must stay resumable without it.
fn usable<T>(result: io::Result<T>) -> Option<T> {
    let warn = |error: &io::Error| {
        tracing::warn!(
            "no room can be held through {:?}: {error}; \
             set GPUCKPT_RUNTIME_DIR to a folder that all can write to",
            settings::get().runtime_dir
        );
    };
    result.inspect_err(warn).ok()
}

/// Fails if the wait for `what` has ended at its `limit`.
fn heed(waited: Option<Waited>, limit: Duration, what: &str) -> Result<(), Failure> {
    match waited {
        Some(Waited::Held(holder)) => {
            let remedy = if holder.is_stopped() {
                "continue or end that process, or use --force"
            } else {
                "try again, or raise --timeout"
            };
            let why = format!("check failed: waited {limit:?} for {what}, in {holder}; {remedy}");
            return Err(Failure::with_kind(why, ErrorKind::NotReady));
        }
        Some(Waited::PassedOver(holder)) => {
            tracing::warn!("the resume goes ahead of {what}, in {holder}")
        }
        Some(Waited::Free) | None => {}
    }
    Ok(())
}
