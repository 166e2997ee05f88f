//! The keeper's GPUs. Unless a resume has given it room, it takes memory only in its own turn, so
//! that it never takes what a restore counts on.

use crate::GpuStatus;
use gpuckpt_control::{NO_DRIVER, units::Bytes};
use gpuckpt_cuda::{Device, Driver, Uuid};
use gpuckpt_engine::Station;
use gpuckpt_group::{Turn, ask_nvidia_smi};
use parking_lot::Mutex;
use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

const START: Duration = Duration::from_secs(120);

pub(super) struct Gpus {
    /// Where the turns are taken. A process has one lock on a file, so its threads take turns too.
    folder: Mutex<PathBuf>,
    /// Each with the memory that it has taken.
    stations: Vec<(Station, u64)>,
}

impl Gpus {
    /// Opens every visible GPU that has room.
    pub fn open(folder: &Path) -> Result<Self, String> {
        let driver = &*Box::leak(Box::new(Driver::load().or(Err(NO_DRIVER))?));
        let devices = driver.cuInit(0).and_then(|()| driver.devices());
        let mut gpus = Self { folder: Mutex::new(folder.into()), stations: Vec::new() };
        let mut failure = "the driver shows none".to_owned();
        for device in devices.map_err(|error| format!("cannot start CUDA: {error}"))? {
            match gpus.open_one(driver, device) {
                Ok((station, bytes)) => {
                    tracing::info!("taking {} of {}", Bytes(bytes), station.gpu);
                    gpus.stations.push((station, bytes));
                }
                Err(why) => {
                    tracing::warn!("GPU {} is left out: {why}", device.0);
                    failure = why;
                }
            }
        }
        if gpus.stations.is_empty() {
            Err(format!("no GPU can be used: {failure}"))
        } else {
            Ok(gpus)
        }
    }

    fn open_one(&self, driver: &'static Driver, device: Device) -> Result<(Station, u64), String> {
        let gpu = driver.uuid(device).map_err(|error| error.to_string())?;
        let free = || {
            let listed = ask_nvidia_smi(&[gpu.to_string()]).unwrap_or_default();
            listed.iter().find(|it| it.uuid == gpu.to_string()).map_or(0, |it| it.free)
        };
        self.in_turn(gpu, START, || {
            let before = free();
            let station = Station::open(driver, device).map_err(|error| error.to_string())?;
            Ok((station, before.saturating_sub(free())))
        })
    }

    pub fn in_turn<T>(
        &self,
        gpu: Uuid,
        patience: Duration,
        work: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, String> {
        let folder = self.folder.lock();
        let turn = Turn::take(&folder, &gpu.to_string(), true, Instant::now() + patience);
        let turn =
            turn.map_err(|errno| format!("cannot take a turn through {folder:?}: {errno}"))?;
        let _turn = turn.ok_or("a resume has the turn on the GPU")?;
        work()
    }

    pub fn find(&'static self, uuid: &str) -> Result<&'static Station, String> {
        let found = self.stations.iter().find(|(station, _)| station.gpu.to_string() == uuid);
        found.map(|(station, _)| station).ok_or_else(|| {
            format!(
                "the keeper has no context on {uuid}; restart it with that GPU visible and not full"
            )
        })
    }

    /// That GPU's, or else any.
    pub fn near(&'static self, uuid: &str) -> &'static Station {
        self.find(uuid).unwrap_or(&self.stations[0].0)
    }

    pub fn status(&self) -> Vec<GpuStatus> {
        let status = |(station, bytes): &(Station, u64)| GpuStatus {
            uuid: station.gpu.to_string(),
            bytes: *bytes,
        };
        self.stations.iter().map(status).collect()
    }
}
