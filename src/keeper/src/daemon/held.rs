//! The images that processes share with the keeper. Each goes when its process drops it or dies.

use super::{
    HeldImage,
    gpu::{KeeperGpu, PinnedImage},
};
use crate::{ImageStatus, messages::Hold};
use gpuckpt_image::{ForeignBuffer, ImageId};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    thread,
};

struct Entry {
    pid: u32,
    generation: u64,
    source: HeldImage,
}

/// By the inode of the memory.
#[derive(Default)]
pub(super) struct Held(Mutex<BTreeMap<u64, Entry>>);

impl Held {
    /// Takes the place of the buffer's earlier contents, and keeps their pins unless they are stale.
    pub fn insert(
        &'static self,
        keeper_gpu: &'static KeeperGpu,
        hold: Hold,
        file: OwnedFd,
        pid: u32,
    ) -> Result<HeldImage, String> {
        let Hold { image: id, generation, index, .. } = hold;
        let insert = || {
            let (inode, mut entries) = (rustix::fs::fstat(&file)?.st_ino, self.0.lock());
            let image = match entries.get(&inode) {
                Some(same) if same.generation == generation => same.source.image.clone(),
                _ => {
                    Arc::new(PinnedImage::new(keeper_gpu, ForeignBuffer::open(file.try_clone()?)?))
                }
            };
            if !entries.contains_key(&inode) {
                thread::Builder::new().spawn(move || self.remove_at_its_end(inode, file))?;
            }
            let source = HeldImage { id, image, index: Arc::new(index.into_owned()) };
            // Unpinning takes long, so the old entry outlives the lock.
            Ok::<_, io::Error>((
                entries.insert(inode, Entry { pid, generation, source: source.clone() }),
                source,
            ))
        };
        let (old, source) =
            insert().map_err(|error| format!("the keeper cannot map the image: {error}"))?;
        let _ = thread::Builder::new().spawn(|| drop(old));
        Ok(source)
    }

    /// Pins an image, unless it goes first. What is left out, an upload pins on the way.
    pub fn pin(&self, source: &HeldImage) {
        let is_held = || self.find(source.id).is_some();
        if let Err(error) = source.image.pin(source.index.image_bytes(), is_held) {
            tracing::warn!("cannot pin an image: {error}");
        }
    }

    pub fn find(&self, id: ImageId) -> Option<HeldImage> {
        self.0.lock().values().map(|entry| &entry.source).find(|source| source.id == id).cloned()
    }

    pub fn status(&self) -> Vec<ImageStatus> {
        let all =
            Vec::from_iter(self.0.lock().values().map(|entry| (entry.pid, entry.source.clone())));
        all.iter().map(|(pid, source)| ImageStatus { pid: Some(*pid), ..source.status() }).collect()
    }

    fn remove_at_its_end(&self, inode: u64, file: OwnedFd) {
        if let Err(error) = ForeignBuffer::await_end(file.as_fd()) {
            tracing::warn!("an image is dropped, since its end cannot be seen: {error}");
        }
        let entry = self.0.lock().remove(&inode);
        drop(entry);
    }
}
