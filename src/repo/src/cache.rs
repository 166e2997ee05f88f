//! The machine's copies of snapshots, as the folders that a restore needs.
//!
//! ```text
//! checkouts/PLACE-KEY/             has a shared lock while it is in use
//!                     snapshot/    has an exclusive lock while it is filled
//!                     record.json  is there once that is whole. Its time is that of the latest use
//! ```

use crate::{
    record::{Key, Record, short_hash},
    store::Place,
};
use anyhow::{Result, bail, ensure};
use gpuckpt_host::OpenFolder;
use gpuckpt_protocol::units::Bytes;
use parking_lot::Mutex;
use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub(crate) const RECORD: &str = "record.json";
pub(crate) const SNAPSHOT: &str = "snapshot";

/// The cache, as it serves one repository.
pub struct Cache {
    checkouts: PathBuf,
    /// How the names of that repository's checkouts start.
    prefix: String,
    limit: u64,
    /// The checkouts that go when this is dropped.
    removed: Mutex<Vec<PathBuf>>,
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.removed.get_mut().iter().for_each(|path| _ = evict(path));
    }
}

impl Cache {
    /// Without a `limit`, it may take half of its file system.
    pub fn open(folder: &Path, limit: Option<u64>, place: &Place) -> Result<Self> {
        let checkouts = folder.join("checkouts");
        let opened = OpenFolder::create(folder, 0o711)
            .and_then(|_| OpenFolder::create(&checkouts, 0o711))?;
        if let Some((writer, path)) = &opened.changeable {
            bail!(writer.describe(path));
        }
        let disk = rustix::fs::statvfs(&checkouts)?;
        let limit = limit.unwrap_or(disk.f_blocks * disk.f_frsize / 2);
        let prefix = format!("{}-", short_hash(place.to_string()));
        Ok(Self { checkouts, prefix, limit, removed: Mutex::default() })
    }

    /// Each checkout's folder and key. The `own` are those of this repository.
    fn entries(&self, own: bool) -> impl Iterator<Item = (PathBuf, Key)> {
        fs::read_dir(&self.checkouts).into_iter().flatten().flatten().filter_map(move |entry| {
            let name = entry
                .file_name()
                .into_string()
                .ok()
                .filter(|it| !own || it.starts_with(&self.prefix))?;
            Some((entry.path(), Key::parse(&format!("{}.json", name.split_once('-')?.1))?))
        })
    }

    /// The snapshots with this name that it has whole, the oldest first.
    pub fn history(&self, name: &str) -> Vec<Key> {
        let whole = self
            .entries(true)
            .filter(|(path, key)| key.has_name(name) && path.join(RECORD).exists());
        let mut keys = Vec::from_iter(whole.map(|(_, key)| key));
        keys.sort();
        keys
    }

    /// Drops the snapshots with this name that are not in the repository's `history` any more. They go last,
    /// since a newer one may have most of their chunks.
    pub fn drop_removed(&self, name: &str, history: &[Key]) {
        let removed =
            self.entries(true).filter(|(_, key)| key.has_name(name) && !history.contains(key));
        self.removed.lock().extend(removed.map(|(path, _)| path));
    }

    /// Makes a checkout's folder, and returns it with the lock that keeps it.
    pub(crate) fn hold(&self, key: &Key) -> Result<(PathBuf, File)> {
        let path =
            self.checkouts.join(format!("{}{}", self.prefix, key.file_name())).with_extension("");
        loop {
            let folder = OpenFolder::create(&path, 0o711).and_then(|it| it.as_file())?;
            folder.lock_shared()?;
            // It may have been evicted while this waited.
            if folder.metadata()?.nlink() > 0 {
                let _ = File::open(path.join(RECORD)).map(|it| it.set_modified(SystemTime::now()));
                return Ok((path, folder));
            }
        }
    }

    /// Evicts the removed and then the least recently used, until the checkout at `own` can grow to `bytes`,
    /// within the limit and on its disk.
    pub(crate) fn make_room(&self, own: &Path, bytes: u64) -> Result<()> {
        let (size, limit) = (Bytes(bytes), Bytes(self.limit));
        ensure!(
            bytes <= self.limit,
            "it has {size}, and the cache may take {limit}; raise --cache-limit"
        );
        let used_at = |path: &PathBuf| {
            let time = fs::metadata(path.join(RECORD)).and_then(|it| it.modified()).ok();
            time.filter(|_| !self.removed.lock().contains(path))
        };
        let missing = bytes.saturating_sub(size_of(own));
        let is_full =
            || rustix::fs::statvfs(own).is_ok_and(|it| it.f_bavail * it.f_frsize < missing);
        let others = self.entries(false).map(|(path, _)| path).filter(|path| path != own);
        let mut others = Vec::from_iter(others.map(|path| (used_at(&path), size_of(&path), path)));
        others.sort();
        let mut total = bytes + others.iter().map(|other| other.1).sum::<u64>();
        // Those in use stay, so the limit can be passed while several restores run.
        for (_, size, path) in others {
            if (total > self.limit || is_full()) && evict(&path) {
                total -= size;
            }
        }
        Ok(())
    }

    /// The other whole checkouts, whose chunks need not be fetched.
    pub(crate) fn seeds(&self, own: &Path) -> Vec<(PathBuf, Record)> {
        let others = self.entries(false).filter(|(path, _)| path != own);
        others
            .filter_map(|(path, key)| Some((path.join(SNAPSHOT), read_record(&path, &key)?.1)))
            .collect()
    }
}

/// The record of a checkout that is whole.
pub(crate) fn read_record(checkout: &Path, key: &Key) -> Option<(Vec<u8>, Record)> {
    let bytes = fs::read(checkout.join(RECORD)).ok()?;
    Record::decode(key, &bytes).ok().map(|record| (bytes, record))
}

/// What a folder takes of the disk.
fn size_of(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    files.map(|(path, file)| if file.is_dir() { size_of(&path) } else { file.blocks() * 512 }).sum()
}

/// Returns false if it is in use.
fn evict(checkout: &Path) -> bool {
    let Some(_unused) = File::open(checkout).ok().filter(|it| it.try_lock().is_ok()) else {
        return false;
    };
    let _ = fs::remove_file(checkout.join(RECORD));
    fs::remove_dir_all(checkout).is_ok()
}
