//! Asks NVML for the room on the GPUs, and for a process's total, which has memory that no hook sees.

use gpuckpt_coordinator::Gpu;
use gpuckpt_protocol::{Failure, Inspection, State, daemon::Card};
use gpuckpt_snapshot::Machine;
use nvml_wrapper::{Device, Nvml, enums::device::UsedGpuMemory, error::NvmlError};

fn open() -> Result<Nvml, NvmlError> {
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()
}

pub fn hold_open() -> Result<Nvml, String> {
    open().map_err(explain)
}

/// A [`gpuckpt_coordinator::ListGpus`].
pub fn list_gpus(uuids: &[String]) -> Result<Vec<Gpu>, String> {
    let gpu =
        |Card { index, uuid, name, free_bytes, .. }| Gpu { index, uuid, name, free: free_bytes };
    Ok(find_cards(uuids)?.into_iter().map(gpu).collect())
}

pub fn list_cards() -> Result<Vec<Card>, String> {
    find_cards(&[])
}

/// Those with these UUIDs, or without any all.
fn find_cards(uuids: &[String]) -> Result<Vec<Card>, String> {
    let describe = |device: Result<Device, NvmlError>| {
        let device = device?;
        let (memory, index, uuid, name) =
            (device.memory_info()?, device.index()?, device.uuid()?, device.name()?);
        Ok(Card {
            index,
            uuid,
            name,
            total_bytes: memory.total - memory.reserved,
            free_bytes: memory.free,
        })
    };
    let gpus = open().and_then(|nvml| match uuids {
        [] => {
            (0..nvml.device_count()?).map(|index| describe(nvml.device_by_index(index))).collect()
        }
        _ => uuids.iter().map(|uuid| describe(nvml.device_by_uuid(&**uuid))).collect(),
    });
    gpus.map_err(explain)
}

pub fn driver_version() -> Result<String, String> {
    open().and_then(|nvml| nvml.sys_driver_version()).map_err(explain)
}

/// This machine's driver and GPUs.
pub fn machine() -> Result<Machine, Failure> {
    // While one handle is open, the next costs nothing.
    let described = open().map_err(explain).and_then(|nvml| {
        Ok(Machine { driver: nvml.sys_driver_version().map_err(explain)?, gpus: list_gpus(&[])? })
    });
    described.map_err(|why| {
        Failure::refusal(format!("a snapshot is tied to its driver and GPUs, but {why}"))
    })
}

fn explain(error: NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) => "NVML (libnvidia-ml.so.1) was not found".into(),
        error => format!("NVML failed: {error}"),
    }
}

/// A process's memory on all GPUs.
#[derive(Clone, Copy)]
pub struct Usage {
    pub total: u64,
    /// What is not in the inspection: contexts, code, arrays, and the driver's rounding.
    pub context: u64,
}

/// `None` unless the process is running and NVML knows it by this pid.
pub fn usage(inspection: &Inspection) -> Option<Usage> {
    (inspection.status.state == State::Running).then_some(())?;
    let nvml = open().ok()?;
    let devices =
        (0..nvml.device_count().ok()?).filter_map(|index| nvml.device_by_index(index).ok());
    let total = devices
        .flat_map(|device| device.running_compute_processes().unwrap_or_default())
        .filter_map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) if process.pid == inspection.status.pid => Some(bytes),
            _ => None,
        })
        .reduce(u64::saturating_add)?;
    let own = inspection
        .left_to_driver
        .iter()
        .filter(|left| !matches!(&*left.reason, "imported" | "managed"));
    let seen = inspection.status.tracked_bytes + own.map(|left| left.bytes).sum::<u64>();
    Some(Usage { total, context: total.saturating_sub(seen) })
}
