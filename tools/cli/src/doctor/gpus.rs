//! The checks of the driver and of each GPU.

use super::{Finding, Level};
use crate::{nvml, service};
use gpuckpt_control::NO_DRIVER;
use gpuckpt_coordinator::ask_nvidia_smi;
use gpuckpt_cuda::{CallError, Device, DeviceAttribute, Direct, Driver, Pins, Scratch, Span};
use gpuckpt_host::{
    cores, has_cores_on,
    locks::{GpuLock, Waited},
};
use gpuckpt_image::HostBuffer;
use gpuckpt_protocol::units::Bytes;
use gpuckpt_transfer::{RING_CORES, node_of};
use serde::Serialize;
use std::sync::Arc;
use std::time::{Duration, Instant};

const SAMPLE: usize = 256 << 20;
/// A context and the sample.
const ROOM: u64 = 1 << 30;
/// PCIe 4 x16 gives 25 GB/s.
const SLOW_LINK: f64 = 20e9;
/// The three are typical of an H100 host: the driver's part of a resume, the share of the link
/// that an upload gets with enough cores and without, and what bf16 weights shrink to.
const DRIVER_SECONDS: f64 = 0.25;
const LINK_SHARES: [f64; 2] = [0.9, 0.75];
const BF16: f64 = 0.7;

#[derive(Serialize)]
pub struct Gpu {
    uuid: String,
    pub bytes: u64,
    link_bytes_per_second: Option<f64>,
    /// For 32 GiB of incompressible data, or the whole GPU if that is smaller.
    resume_bytes: u64,
    resume_seconds: Option<f64>,
}

impl Gpu {
    pub fn expectation(&self) -> Option<String> {
        let raw = self.resume_seconds?;
        let coded = DRIVER_SECONDS + (raw - DRIVER_SECONDS) * BF16;
        Some(format!(
            "On {}, expect {} to resume in about {raw:.1} s, or {coded:.1} s if they are bf16 weights.",
            self.uuid,
            Bytes(self.resume_bytes)
        ))
    }
}

pub fn examine() -> (Vec<Finding>, Vec<Gpu>) {
    let started = Driver::load().or(Err(NO_DRIVER.to_owned())).and_then(|driver| {
        let devices = driver.cuInit(0).and_then(|()| driver.devices().map(Vec::from_iter));
        let devices = devices
            .map_err(|error| format!("{error}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"))?;
        Ok((&*Box::leak(Box::new(driver)), devices))
    });
    let (driver, devices) = match started {
        Ok(started) => started,
        Err(why) => return (vec![Finding::of("driver", Err(why), Level::Problem)], Vec::new()),
    };
    let (mut findings, mut gpus) = (of_the_driver(driver), Vec::new());
    for device in devices {
        match of_a_gpu(driver, device, &mut findings) {
            Ok(gpu) => gpus.push(gpu),
            Err(error) => {
                let why = format!("{error}; check `nvidia-smi`");
                findings.push(Finding::of(&format!("GPU {}", device.0), Err(why), Level::Problem));
            }
        }
    }
    (findings, gpus)
}

fn of_the_driver(driver: &Driver) -> Vec<Finding> {
    let remedy = "install the driver's utilities, or give the container the `utility` capability";
    let version = nvml::driver_version();
    let major = version.as_ref().ok().and_then(|text| text.split('.').next()?.parse::<u32>().ok());
    let abilities = match (driver.can_checkpoint(), major) {
        (false, _) => "cannot checkpoint a context",
        (true, Some(580..)) => "can checkpoint a context, and move it to another GPU",
        (true, _) => "can checkpoint a context",
    };
    let found = format!("version {}, which {abilities}", version.as_deref().unwrap_or("unknown"));
    let checked = |result: Result<&str, String>| {
        result.map(String::from).map_err(|why| format!("{why}; {remedy}"))
    };
    vec![
        Finding::ok("driver", found).unless(
            !driver.can_checkpoint(),
            Level::Warning,
            "upgrade to 570 or newer, or use `suspend --keep-context`",
        ),
        Finding::of("NVML", checked(version.map(|_| "tells the command the room")), Level::Problem),
        Finding::of(
            "nvidia-smi",
            checked(ask_nvidia_smi(&[]).map(|_| "tells a process the room")),
            Level::Warning,
        ),
    ]
}

fn of_a_gpu(
    driver: &'static Driver,
    device: Device,
    findings: &mut Vec<Finding>,
) -> Result<Gpu, CallError> {
    let (uuid, bytes) = (driver.uuid(device)?.to_string(), driver.capacity(device)? as u64);
    let (capability, node) = (driver.compute_capability(device)?, node_of(driver, device));
    let can_remap =
        driver.attribute(device, DeviceAttribute::VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)? != 0;
    let check = |what| format!("GPU {}{what}", device.0);
    let found =
        format!("{}, compute capability {}.{}, {uuid}", Bytes(bytes), capability.0, capability.1);
    let near = node.map_or("the machine has one node".into(), |node| format!("on node {node}"));
    let link = measure(driver, device, &uuid);
    findings.extend([
        Finding::ok(check(""), found)
            .unless(capability < (7, 5), Level::Warning, "use a GPU of capability 7.5 or more, or nothing is skipped or compressed")
            .unless(!can_remap, Level::Warning, "use a GPU with virtual memory management, or all moves at the driver's speed"),
        Finding::ok(check(" NUMA"), near).unless(
            node.is_some_and(|node| !has_cores_on(node)),
            Level::Warning,
            format!("run the process there, with `numactl --cpunodebind={}`", node.unwrap_or(0)),
        ),
        Finding::of(&check(" link"), link.clone().map(|rate| format!("{:.1} GB/s", rate / 1e9)), Level::Warning).unless(
            link.as_ref().is_ok_and(|&rate| rate < SLOW_LINK),
            Level::Warning,
            "unless the link is busy or PCIe 3, compare its current and its maximum width in `nvidia-smi -q`",
        ),
    ]);
    let (link, resume_bytes) = (link.ok(), bytes.min(32 << 30));
    let share = LINK_SHARES[usize::from(cores() < RING_CORES)];
    let resume_seconds = link.map(|rate| DRIVER_SECONDS + resume_bytes as f64 / (rate * share));
    Ok(Gpu { uuid, bytes, link_bytes_per_second: link, resume_bytes, resume_seconds })
}

/// The rate of a pinned copy to the GPU. Its context must not take the room of another's restore.
fn measure(driver: &'static Driver, device: Device, uuid: &str) -> Result<f64, String> {
    let folder = service::runtime_folder().ok();
    let lock = folder.as_deref().and_then(|folder| GpuLock::open(folder, uuid).ok());
    let waited = lock.as_ref().map(|lock| lock.take(Duration::from_secs(10), false));
    let is_full =
        nvml::list_gpus(&[uuid.into()]).is_ok_and(|gpus| gpus.iter().any(|gpu| gpu.free < ROOM));
    if is_full || matches!(waited, Some(Ok(Waited::Held(_)))) {
        return Err(
            "not measured, since the GPU is full or a resume is under way; try again later".into(),
        );
    }
    let mut sample = HostBuffer::new(SAMPLE, node_of(driver, device))
        .map_err(|error| format!("not measured: {error}; free host memory"))?;
    sample.fill(1);
    let sample = Arc::new(sample);
    let copy = |context| {
        let (target, mut pins) = (Scratch::new(driver, context, SAMPLE)?, Pins::default());
        let mut direct = Direct::new(driver, &*sample, usize::MAX)?;
        pins.pin(driver, context, sample.clone(), 0..SAMPLE)?;
        let time = |_| {
            let start = Instant::now();
            direct.upload(0, &[Span { address: target.at(0), len: SAMPLE }])?;
            direct.finish().map(|()| start.elapsed())
        };
        let times = (0..4).map(time).collect::<Result<Vec<_>, CallError>>();
        pins.unpin_one(driver, |_| true).and(times)
    };
    let times = driver.retain_primary(device).and_then(|context| {
        let times = driver.in_context(context, || copy(context));
        driver.cuDevicePrimaryCtxRelease_v2(device).and(times)
    });
    let times = times
        .map_err(|error| format!("not measured: {error}; see the lock limit, and `nvidia-smi`"))?;
    Ok(SAMPLE as f64 / times.into_iter().min().unwrap_or_default().as_secs_f64())
}
