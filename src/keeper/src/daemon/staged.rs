//! The image files that the keeper has read into pinned memory, under a budget.

use super::{
    HeldImage,
    gpu::{KeeperGpu, PinnedImage},
};
use crate::ImageStatus;
use gpuckpt_host::locks::HostReservation;
use gpuckpt_host::memory_limits;
use gpuckpt_image::{ImageId, Reader};
use gpuckpt_protocol::{HostRoom, units::Bytes};
use parking_lot::Mutex;
use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub(super) struct Staged {
    pub budget: u64,
    runtime_folder: PathBuf,
    /// The least recently used comes first.
    entries: Mutex<Vec<(PathBuf, HeldImage)>>,
    /// Held while room is made and filled.
    staging: Mutex<()>,
}

fn size(reader: &Reader) -> u64 {
    reader.contents.index.image_bytes() as u64
}

impl Staged {
    pub fn new(budget: u64, runtime_folder: PathBuf) -> Self {
        Self { budget, runtime_folder, entries: Mutex::default(), staging: Mutex::default() }
    }

    /// Reads the files that are not there yet, in place of others if need be.
    pub fn insert(
        &self,
        files: impl Iterator<Item = (PathBuf, &'static KeeperGpu)>,
    ) -> Result<(), String> {
        let open = |(file, keeper_gpu): (PathBuf, _)| match Reader::open(&file) {
            Ok(reader) => Ok((file, keeper_gpu, reader)),
            Err(defect) => Err(format!("{file:?}: {defect}")),
        };
        let mut files = files.map(open).collect::<Result<Vec<_>, _>>()?;
        let total =
            |files: &[(_, _, Reader)]| files.iter().map(|(.., reader)| size(reader)).sum::<u64>();
        if total(&files) > self.budget {
            let (needed, budget) = (Bytes(total(&files)), Bytes(self.budget));
            return Err(format!("it takes {needed}, and the keeper's --budget is {budget}"));
        }
        let _staging = self.staging.lock();
        files.retain(|(.., reader)| self.find(reader.contents.origin.id).is_none());
        // A later suspend has replaced these.
        drop(self.take(|file| files.iter().any(|(new, ..)| new == file)));
        let _reservation = self.make_room(total(&files))?;
        for (file, keeper_gpu, reader) in files {
            let bytes =
                reader.load(keeper_gpu.node).map_err(|defect| format!("{file:?}: {defect}"))?;
            let (len, image) = (bytes.len(), Arc::new(PinnedImage::new(keeper_gpu, bytes)));
            image.pin(len, || true).map_err(|error| format!("cannot pin {file:?}: {error}"))?;
            let (id, index) = (reader.contents.origin.id, Arc::new(reader.contents.index));
            self.entries.lock().push((file, HeldImage { id, image, index }));
        }
        Ok(())
    }

    pub fn remove(&self, path: &Path) -> Result<(), String> {
        match self.take(|file| file.starts_with(path)).len() {
            0 => Err(format!("nothing in {path:?} is staged; see `gpuckpt keeper status`")),
            _ => Ok(()),
        }
    }

    /// This counts as a use.
    pub fn find(&self, id: ImageId) -> Option<HeldImage> {
        let mut entries = self.entries.lock();
        let place = entries.iter().position(|(_, source)| source.id == id)?;
        entries[place..].rotate_left(1);
        entries.last().map(|(_, source)| source.clone())
    }

    pub fn status(&self) -> Vec<ImageStatus> {
        let status =
            |(file, source): (_, HeldImage)| ImageStatus { file: Some(file), ..source.status() };
        let entries = self.entries.lock().clone();
        entries.into_iter().map(status).collect()
    }

    /// Unpinning takes long, so the entries outlive the lock.
    fn take(&self, is_meant: impl Fn(&Path) -> bool) -> Vec<(PathBuf, HeldImage)> {
        self.entries.lock().extract_if(.., |(file, _)| is_meant(file)).collect()
    }

    fn make_room(&self, bytes: u64) -> Result<HostReservation, String> {
        let mut staged = self.status();
        while bytes + staged.iter().map(|image| image.bytes).sum::<u64>() > self.budget {
            let oldest = staged.remove(0).file.unwrap_or_default();
            tracing::info!("dropping {oldest:?}, which was used least recently");
            drop(self.take(|file| file == oldest));
        }
        let unusable = |error| format!("cannot reserve host memory: {error}");
        let cgroups = Vec::from_iter(memory_limits().iter().map(|room| room.cgroup));
        let reservation =
            HostReservation::new(&self.runtime_folder, &cgroups, bytes).map_err(unusable)?;
        let available = |room: &HostRoom| {
            let others = reservation.others(room.cgroup).unwrap_or_default();
            room.available.saturating_sub(others.iter().map(|(_, bytes)| bytes).sum())
        };
        match memory_limits().iter().map(available).min() {
            Some(available) if available < bytes => Err(format!(
                "it takes {}, and the keeper has only {} of host memory available",
                Bytes(bytes),
                Bytes(available)
            )),
            _ => Ok(reservation),
        }
    }
}
