//! Checks a repository's bytes, and deletes those that no snapshot has.

use crate::{
    Progress,
    claims::{Claim, EXPIRY, Purpose},
    folder::UNFINISHED,
    record::{CHUNKS, Hash, Key, SNAPSHOTS},
    repository::{BadChunk, DAMAGED, Repository, in_parallel},
};
use anyhow::{Context, Result};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// What a check has found.
#[derive(Default)]
pub struct Verdict {
    /// How many snapshots are whole.
    pub whole: usize,
    /// The bytes of the chunks that were read.
    pub bytes: u64,
    /// A line for each snapshot that is not whole.
    pub damage: Vec<String>,
}

/// What a collection has deleted.
#[derive(Debug, Default)]
pub struct Collected {
    /// How many chunks.
    pub chunks: usize,
    /// Their size.
    pub bytes: u64,
}

impl Repository {
    /// Reads every chunk of every snapshot once.
    pub fn verify(&self, progress: Progress) -> Result<Verdict> {
        let (mut verdict, mut records, mut chunks) =
            (Verdict::default(), Vec::new(), BTreeMap::new());
        for object in self.store.list(SNAPSHOTS)? {
            let Some(key) = Key::parse(&object.key) else {
                verdict.damage.push(format!("{} does not have a record's name", object.key));
                continue;
            };
            match self.record(&key) {
                Ok(record) => records.extend(record.map(|record| (key, record))),
                Err(error) => {
                    verdict.damage.push(format!("snapshot {}: {error:#}", key.short_id()))
                }
            }
        }
        chunks.extend(records.iter().flat_map(|(_, record)| record.chunks()));
        verdict.bytes = chunks.values().map(|&len| u64::from(len)).sum();
        let (done, bad) = (AtomicU64::new(0), Mutex::new(BTreeMap::new()));
        in_parallel(self.store.threads(), chunks, |chunk| {
            if let Err(error) = self.chunk(chunk) {
                bad.lock().insert(chunk.0, error.downcast::<BadChunk>()?);
            }
            progress(done.fetch_add(chunk.1.into(), Relaxed) + u64::from(chunk.1), verdict.bytes);
            Ok(())
        })?;
        let bad = bad.into_inner();
        for (key, record) in records {
            let found = Vec::from_iter(
                record.pieces().filter_map(|(path, _, chunk)| Some((path, bad.get(&chunk.0)?))),
            );
            let Some((path, first)) = found.first() else {
                verdict.whole += 1;
                continue;
            };
            // One that was removed meanwhile may have been collected too.
            if self.store.size(&key.path())?.is_some() {
                let more = if found.len() > 1 {
                    format!(", and {} more chunks", found.len() - 1)
                } else {
                    String::new()
                };
                verdict.damage.push(format!(
                    "snapshot {} of {:?}: {first}, in {path}{more}",
                    key.short_id(),
                    record.name
                ));
            }
        }
        Ok(verdict)
    }

    /// Deletes the chunks that no snapshot has and no command uses, and what killed commands have left.
    pub fn collect_garbage(&self) -> Result<Collected> {
        let (store, mut known) = (&self.store, BTreeSet::new());
        let folders = (0..=255).map(|start| format!("{CHUNKS}/{start:02x}"));
        let garbage = Mutex::new(BTreeMap::new());
        in_parallel(store.threads(), folders, |folder| {
            let chunks = store.list(&folder)?;
            garbage
                .lock()
                .extend(chunks.iter().filter_map(|it| Some((Hash::in_key(&it.key)?, it.size))));
            Ok(())
        })?;
        let mut garbage = garbage.into_inner();
        self.spare_the_snapshots(&mut garbage, &mut known)?;
        let claim = Claim::new(store, Purpose::Delete, garbage.keys().copied().collect())?;
        // A writer withdraws its claim after it has written its record, so the claims are read first.
        let unfinished = store.list(UNFINISHED)?;
        let others = claim.others()?;
        garbage.retain(|hash, _| !others.used.contains(hash));
        self.spare_the_snapshots(&mut garbage, &mut known)?;
        in_parallel(store.threads(), garbage.keys(), |hash| {
            claim.check().and_then(|()| store.delete(&hash.key()))
        })?;

        // A claim that is being written is among the unfinished files, and not yet among the claims.
        let is_left = |it: &&gpuckpt_objects::Object| {
            others.now.is_some_and(|now| it.modified + EXPIRY < now)
        };
        let marks = store.list(DAMAGED)?;
        let marks = marks
            .iter()
            .filter(|it| Hash::in_key(&it.key).is_some_and(|hash| garbage.contains_key(&hash)));
        let left = unfinished.iter().filter(is_left).chain(marks).map(|it| &it.key);
        left.chain(&others.expired).try_for_each(|key| store.delete(key))?;
        Ok(Collected { chunks: garbage.len(), bytes: garbage.values().sum() })
    }

    /// Takes the chunks of each record that is not `known` yet out of the `garbage`.
    fn spare_the_snapshots(
        &self,
        garbage: &mut BTreeMap<Hash, u64>,
        known: &mut BTreeSet<String>,
    ) -> Result<()> {
        for object in self.store.list(SNAPSHOTS)? {
            if !known.contains(&object.key) {
                let key = Key::parse(&object.key)
                    .with_context(|| format!("{} does not have a record's name", object.key));
                let record = key.and_then(|key| self.record(&key));
                let record = record.context("nothing was deleted, since one snapshot's chunks are not known; remove it first")?;
                // One that has been removed can be copied in again under the same key.
                if let Some(record) = record {
                    record.files.values().flatten().for_each(|chunk| _ = garbage.remove(&chunk.0));
                    known.insert(object.key);
                }
            }
        }
        Ok(())
    }
}
