//! Opens a repository, and reads it.

use crate::{
    folder::Folder,
    record::{Chunk, Hash, Key, MAX_CHUNK, MAX_RECORD, Record, SNAPSHOTS, VERSION},
    store::{Place, Store},
};
use anyhow::{Context, Result, bail, ensure};
use gpuckpt_image::share_out;
use gpuckpt_objects::Objects;
use serde_json::{Value, json};
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

const MARKER: &str = "repository.json";
pub(crate) const DAMAGED: &str = "damaged";

/// The error for a place that has no repository.
#[derive(Debug, thiserror::Error)]
#[error("no repository is there; `gpuckpt snapshot --repo` makes one")]
pub struct Missing;

/// The error for a chunk that is lost or damaged.
#[derive(Debug, thiserror::Error)]
#[error("{} is {}", .0.key(), if *.1 { "damaged" } else { "missing" })]
pub(crate) struct BadChunk(Hash, bool);

/// An open repository. Any number of commands may use one at the same time.
#[derive(Clone)]
pub struct Repository {
    pub(crate) store: Arc<dyn Store>,
}

impl Repository {
    /// Opens the one at `place`, or with `create` makes one. A folder that another user can change is
    /// refused, unless the caller `trusts_others`.
    pub fn open(place: &Place, create: bool, trusts_others: bool) -> Result<Self> {
        let store: Arc<dyn Store> = match place {
            Place::Folder(path) => Arc::new(Folder::open(path, create, trusts_others)?),
            Place::Url(url) => Arc::new(Objects::open(url)?),
            Place::Daemon => bail!(
                "only `gpuckpt run` in a container can; on the host, name its folder or its URL"
            ),
        };
        let Some(marker) = store.get(MARKER, 4096)? else {
            // Its first writer puts it there before any record, so a second look tells. Some stores make
            // a bucket at its first write, and list nothing before that.
            let is_lost = store.list(SNAPSHOTS).is_ok_and(|it| !it.is_empty())
                && store.size(MARKER)?.is_none();
            ensure!(
                !is_lost,
                "it has snapshots, and its {MARKER} is missing; that should hold {{\"version\": {VERSION}}}"
            );
            ensure!(create, Missing);
            store.put(MARKER, json!({ "version": VERSION }).to_string().as_bytes())?;
            return Ok(Self { store });
        };
        match serde_json::from_slice(&marker).ok().and_then(|it: Value| it["version"].as_u64()) {
            Some(version) if version <= VERSION.into() => Ok(Self { store }),
            Some(version) => bail!(
                "it has version {version}, and this release reads up to {VERSION}; use a newer gpuckpt"
            ),
            None => bail!("its {MARKER} is damaged; it should hold {{\"version\": {VERSION}}}"),
        }
    }

    /// Its snapshots, or those with a `name`, the oldest first.
    pub fn history(&self, name: Option<&str>) -> Result<Vec<Key>> {
        let objects = self.store.list(SNAPSHOTS)?;
        let keys = objects.iter().filter_map(|object| Key::parse(&object.key));
        let mut keys =
            Vec::from_iter(keys.filter(|key| name.is_none_or(|name| key.has_name(name))));
        keys.sort();
        Ok(keys)
    }

    /// A snapshot's record. `None` if it has been removed since the listing.
    pub fn record(&self, key: &Key) -> Result<Option<Record>> {
        self.store
            .get(&key.path(), MAX_RECORD)?
            .map(|bytes| Record::decode(key, &bytes))
            .transpose()
    }

    /// A record's bytes as they are stored, with what they say.
    pub(crate) fn stored_record(&self, key: &Key) -> Result<(Vec<u8>, Record)> {
        let bytes = self.store.get(&key.path(), MAX_RECORD)?;
        let bytes =
            bytes.with_context(|| format!("snapshot {} has been removed", key.short_id()))?;
        Record::decode(key, &bytes).map(|record| (bytes, record))
    }

    /// Removes snapshots. Their chunks stay until a collection.
    pub fn remove(&self, keys: &[Key]) -> Result<()> {
        keys.iter().try_for_each(|key| self.store.delete(&key.path()))?;
        // A record that a power cut brought back could have lost its chunks.
        self.store.sync(SNAPSHOTS)
    }

    /// A chunk's bytes, which have been checked. A damaged one is marked for the next writer.
    pub(crate) fn chunk(&self, (hash, len): Chunk) -> Result<Vec<u8>> {
        match self.store.get(&hash.key(), 2 * MAX_CHUNK)? {
            Some(bytes) if bytes.len() == len as usize && Hash::of(&bytes) == hash => Ok(bytes),
            Some(_) => {
                // A reader may lack the right to write.
                let _ = self.store.put(&format!("{DAMAGED}/{hash}"), &[]);
                bail!(BadChunk(hash, true))
            }
            None => bail!(BadChunk(hash, false)),
        }
    }
}

/// Runs `work` on each item on so many threads, and stops at the first failure.
pub(crate) fn in_parallel<T>(
    threads: usize,
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let has_failed = AtomicBool::new(false);
    let items = items.into_iter();
    let threads = threads.min(items.size_hint().1.unwrap_or(threads)).max(1);
    share_out(threads, items.take_while(|_| !has_failed.load(Relaxed)), |mut items| {
        (&mut items).try_for_each(&work).inspect_err(|_| has_failed.store(true, Relaxed))
    })
}
