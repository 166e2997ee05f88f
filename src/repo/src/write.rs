//! Adds a snapshot to a repository: from a folder, or from another repository.

use crate::{
    Progress, chunker,
    claims::{Claim, EXPIRY, Purpose},
    record::{About, CHUNKS, Chunk, Hash, Key, Record, SNAPSHOTS, VERSION},
    repository::{DAMAGED, Repository, in_parallel},
};
use anyhow::{Context, Result, ensure};
use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

const POLL: Duration = Duration::from_millis(200);

/// A snapshot that is in a repository now.
pub struct Stored {
    /// Where.
    pub key: Key,
    /// The size of its folder.
    pub bytes: u64,
    /// What the repository did not have yet.
    pub new_bytes: u64,
}

impl Repository {
    /// Stores the snapshot in `folder` as the newest with this `name`, unless the name has it already.
    pub fn add(
        &self,
        name: &str,
        about: About,
        folder: &Path,
        progress: Progress,
    ) -> Result<Stored> {
        let (files, history) = (chunker::open(folder)?, self.history(Some(name))?);
        let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as u64;
        let same = history.iter().find(|key| key.id == about.id).map(|key| key.created_ms);
        // The clocks of a fleet differ.
        let created_ms =
            same.unwrap_or(now.max(history.last().map_or(0, |key| key.created_ms + 1)));
        let record = Record {
            version: VERSION,
            name: name.into(),
            created_ms,
            about,
            files: chunker::cut(&files)?,
        };
        let places =
            BTreeMap::from_iter(record.pieces().map(|(path, at, chunk)| (chunk.0, (path, at))));
        let read = |(hash, len): Chunk| {
            let ((path, offset), mut bytes) = (places[&hash], vec![0; len as usize]);
            files[path].read_exact_at(&mut bytes, offset).with_context(|| path.to_owned())?;
            ensure!(Hash::of(&bytes) == hash, "{path} has changed while it was stored");
            Ok(bytes)
        };
        let (key, bytes) = record.encode()?;
        self.commit(key, (&bytes, &record), &read, progress)
    }

    /// Copies one of `source`'s snapshots, with the chunks that this repository lacks.
    pub fn copy_from(&self, source: &Self, key: &Key, progress: Progress) -> Result<Stored> {
        let (bytes, record) = source.stored_record(key)?;
        let _reading = source.claim_for_reading(&record);
        self.commit(key.clone(), (&bytes, &record), &|chunk| source.chunk(chunk), progress)
    }

    /// Keeps the record's chunks, even if it is removed. A reader that may not write does without.
    pub(crate) fn claim_for_reading(&self, record: &Record) -> Option<Claim> {
        Claim::new(&self.store, Purpose::Use, record.chunks().into_keys().collect()).ok()
    }

    fn commit(
        &self,
        key: Key,
        (encoded, record): (&[u8], &Record),
        read: &(dyn Fn(Chunk) -> Result<Vec<u8>> + Sync),
        progress: Progress,
    ) -> Result<Stored> {
        let (store, chunks) = (&self.store, record.chunks());
        let hashes = BTreeSet::from_iter(chunks.keys().copied());
        let (claim, start) = (Claim::new(store, Purpose::Use, hashes.clone())?, Instant::now());
        while !claim.others()?.deleted.is_disjoint(&hashes) {
            ensure!(
                start.elapsed() < 2 * EXPIRY,
                "waited {:?} for `gpuckpt repo gc` to end",
                2 * EXPIRY
            );
            thread::sleep(POLL);
        }
        let damaged = store.list(DAMAGED)?;
        let damaged = BTreeSet::from_iter(damaged.iter().filter_map(|it| Hash::in_key(&it.key)));
        let (done, new_bytes) = (AtomicU64::new(0), AtomicU64::new(0));
        let all = chunks.values().map(|&len| u64::from(len)).sum();
        in_parallel(store.threads(), chunks, |chunk @ (hash, len)| {
            let len = u64::from(len);
            if damaged.contains(&hash) || store.size(&hash.key())? != Some(len) {
                store.put(&hash.key(), &read(chunk)?)?;
                new_bytes.fetch_add(len, Relaxed);
            }
            progress(done.fetch_add(len, Relaxed) + len, all);
            Ok(())
        })?;
        store.sync(CHUNKS)?;
        damaged
            .intersection(&hashes)
            .try_for_each(|hash| store.delete(&format!("{DAMAGED}/{hash}")))?;
        claim.check()?;
        store.put(&key.path(), encoded)?;
        store.sync(SNAPSHOTS)?;
        Ok(Stored { key, bytes: record.bytes(), new_bytes: new_bytes.into_inner() })
    }
}
