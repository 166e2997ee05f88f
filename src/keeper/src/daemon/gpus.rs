//! The keeper's GPUs. Unless a resume has given it room, it takes memory only under the GPU's lock, so
//! that it never takes what a restore counts on.

use super::gpu::KeeperGpu;
use crate::GpuStatus;
use gpuckpt_control::NO_DRIVER;
use gpuckpt_coordinator::ask_nvidia_smi;
use gpuckpt_cuda::{Device, Driver, Uuid};
use gpuckpt_host::locks::{GpuLock, Waited};
use gpuckpt_protocol::units::Bytes;
use parking_lot::Mutex;
use std::{
    path::{Path, PathBuf},
    time::Duration,
};

const START: Duration = Duration::from_secs(120);

pub(super) struct Gpus {
    /// The folder of the GPUs' locks. A process has one lock on a file, so its threads exclude each other here.
    folder: Mutex<PathBuf>,
    /// Each with the memory that it has taken.
    gpus: Vec<(KeeperGpu, u64)>,
}

impl Gpus {
    /// Opens every visible GPU that has room.
    pub fn open(folder: &Path) -> Result<Self, String> {
        let driver = &*Box::leak(Box::new(Driver::load().or(Err(NO_DRIVER))?));
        let devices = driver.cuInit(0).and_then(|()| driver.devices());
        let mut gpus = Self { folder: Mutex::new(folder.into()), gpus: Vec::new() };
        let mut failure = "the driver shows none".to_owned();
        for device in devices.map_err(|error| format!("cannot start CUDA: {error}"))? {
            match gpus.open_one(driver, device) {
                Ok((keeper_gpu, bytes)) => {
                    tracing::info!("taking {} of {}", Bytes(bytes), keeper_gpu.gpu);
                    gpus.gpus.push((keeper_gpu, bytes));
                }
                Err(why) => {
                    tracing::warn!("GPU {} is left out: {why}", device.0);
                    failure = why;
                }
            }
        }
        if gpus.gpus.is_empty() { Err(format!("no GPU can be used: {failure}")) } else { Ok(gpus) }
    }

    fn open_one(
        &self,
        driver: &'static Driver,
        device: Device,
    ) -> Result<(KeeperGpu, u64), String> {
        let gpu = driver.uuid(device).map_err(|error| error.to_string())?;
        let free = || {
            let listed = ask_nvidia_smi(&[gpu.to_string()]).unwrap_or_default();
            listed.iter().find(|it| it.uuid == gpu.to_string()).map_or(0, |it| it.free)
        };
        self.under_lock(gpu, START, || {
            let before = free();
            let keeper_gpu = KeeperGpu::open(driver, device).map_err(|error| error.to_string())?;
            Ok((keeper_gpu, before.saturating_sub(free())))
        })
    }

    pub fn under_lock<T>(
        &self,
        gpu: Uuid,
        patience: Duration,
        work: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, String> {
        let folder = self.folder.lock();
        let unusable = |error| format!("cannot take the GPU's lock in {folder:?}: {error}");
        let lock = GpuLock::open(&folder, &gpu.to_string()).map_err(unusable)?;
        match lock.take(patience, false).map_err(unusable)? {
            Waited::Held(holder) => Err(format!("a resume holds the GPU's lock, in {holder}")),
            Waited::Free | Waited::PassedOver(_) => work(),
        }
    }

    pub fn find(&'static self, uuid: &str) -> Result<&'static KeeperGpu, String> {
        let found = self.gpus.iter().find(|(keeper_gpu, _)| keeper_gpu.gpu.to_string() == uuid);
        found.map(|(keeper_gpu, _)| keeper_gpu).ok_or_else(|| {
            format!(
                "the keeper has no context on {uuid}; restart it with that GPU visible and not full"
            )
        })
    }

    /// That GPU's, or else any.
    pub fn near(&'static self, uuid: &str) -> &'static KeeperGpu {
        self.find(uuid).unwrap_or(&self.gpus[0].0)
    }

    pub fn status(&self) -> Vec<GpuStatus> {
        let status = |(keeper_gpu, bytes): &(KeeperGpu, u64)| GpuStatus {
            uuid: keeper_gpu.gpu.to_string(),
            bytes: *bytes,
        };
        self.gpus.iter().map(status).collect()
    }
}
