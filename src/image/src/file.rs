//! Where a device's image is on the disk.

use crate::{Defect, EXTENSION, Index, Origin, Reader, StoreError, Writer};
use gpuckpt_cuda::Device;
use rustix::rand::{GetRandomFlags, getrandom};
use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{SystemTime, UNIX_EPOCH},
};

/// Part of each file's name.
static SERIES: AtomicU64 = AtomicU64::new(0);

/// Has later suspends leave the present image files alone, since a dump by CRIU may need them.
pub fn keep_image_files() {
    SERIES.fetch_add(1, Relaxed);
}

/// Names the contents of an image. Each suspend draws a new one.
pub type ImageId = [u8; 16];

pub(crate) fn new_id() -> Result<ImageId, StoreError> {
    let mut id = ImageId::default();
    getrandom(&mut id, GetRandomFlags::empty()).map_err(StoreError::refused("random bytes"))?;
    Ok(id)
}

/// An image file of this process.
#[derive(Clone)]
pub(crate) struct ImageFile {
    pub path: PathBuf,
    pub origin: Origin,
    /// What keeps the file once `path` no longer names it.
    unlinked: Option<Arc<File>>,
}

impl ImageFile {
    /// Names a new file. It replaces this process's earlier one in that folder, and no other's.
    pub fn new(folder: &Path, device: Device) -> Result<Self, StoreError> {
        let (pid, id) = (std::process::id(), new_id()?);
        let created = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let life = life().unwrap_or(u64::from_le_bytes(id.as_chunks().0[0]));
        let path = folder.join(format!("{pid}-{life:016x}-gpu{}.{EXTENSION}", device.0));
        Ok(Self { path, origin: Origin { id, created, pid, device: device.0 }, unlinked: None })
    }

    /// The same file, after its folder has been moved.
    pub fn moved_to(&self, folder: &Path) -> Self {
        Self { path: folder.join(self.path.file_name().unwrap_or_default()), ..self.clone() }
    }

    pub fn is_unlinked(&self) -> bool {
        self.unlinked.is_some()
    }

    pub fn unlink(&mut self) -> Result<(), StoreError> {
        if !self.is_unlinked() {
            let file =
                File::open(&self.path).and_then(|it| fs::remove_file(&self.path).map(|()| it));
            self.unlinked = Some(Arc::new(file.map_err(cannot_write(&self.path))?));
        }
        Ok(())
    }

    pub fn create(&self, index: &Index) -> Result<Open<'_, Writer>, StoreError> {
        let file = Writer::create(&self.path, self.origin, index);
        Ok(Open { file: file.map_err(cannot_write(&self.path))?, path: &self.path })
    }

    /// Fails unless it is the very file that was written.
    pub fn open(&self) -> Result<Open<'_, Reader>, StoreError> {
        let held = |file: &Arc<File>| format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into();
        let path = self.unlinked.as_ref().map_or_else(|| self.path.clone(), held);
        let file = Reader::open(&path).and_then(|reader| match reader.contents.origin {
            origin if origin == self.origin => Ok(reader),
            origin => Err(Defect::Foreign(origin.pid)),
        });
        Ok(Open { file: file.map_err(cannot_read(&self.path))?, path: &self.path })
    }
}

/// A reader or a writer whose failures name its file.
pub(crate) struct Open<'a, T> {
    file: T,
    path: &'a Path,
}

impl Open<'_, Reader> {
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), StoreError> {
        self.file.read(offset, bytes).map_err(cannot_read(self.path))
    }
}

impl Open<'_, Writer> {
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), StoreError> {
        self.file.write(offset, bytes).map_err(cannot_write(self.path))
    }

    pub fn finish(self) -> Result<(), StoreError> {
        self.file.finish().map_err(cannot_write(self.path))
    }
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> StoreError {
    |source| StoreError::Write { path: path.into(), source }
}

fn cannot_read(path: &Path) -> impl Fn(Defect) -> StoreError {
    |source| StoreError::Read { path: path.into(), source }
}

/// Tells this process from one with the same pid: in another container, at another time, or
/// restored from the same snapshot.
fn life() -> Option<u64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let started = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?;
    let boot = fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    let mut hasher = DefaultHasher::new();
    (SERIES.load(Relaxed), started, boot, fs::read_link("/proc/self/ns/pid").ok()?)
        .hash(&mut hasher);
    Some(hasher.finish())
}
