//! Puts one snapshot's folder together, from what the cache has and from the repository.

use crate::{
    Key, Progress, Record, Repository,
    cache::{Cache, RECORD, SNAPSHOT, read_record},
    claims::Claim,
    record::{Chunk, Hash},
    repository::{BadChunk, in_parallel},
};
use anyhow::{Context, Result};
use gpuckpt_host::{OpenFolder, locks::lock_folder};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

/// How long another command may take to fill the same checkout.
const OTHER_FILL: Duration = Duration::from_secs(3600);

/// Where chunks lie in other checkouts: the folder, the file and the offset.
type Seeds = BTreeMap<Hash, (PathBuf, String, u64)>;

/// A snapshot in the cache, which stays there for as long as this lives.
pub struct Checkout<'a> {
    cache: &'a Cache,
    repository: Option<&'a Repository>,
    path: PathBuf,
    _in_use: File,
    encoded: Vec<u8>,
    record: Record,
    is_whole: AtomicBool,
    is_cancelled: AtomicBool,
    has_met_damage: AtomicBool,
    fetched: AtomicU64,
    /// The lock that keeps other commands from fetching the same, and the claim on the chunks.
    filling: Mutex<Option<(Option<File>, Option<Claim>)>>,
    seeds: OnceLock<Seeds>,
}

impl<'a> Checkout<'a> {
    /// Begins to use a snapshot. Without a `repository`, the cache must have it whole.
    pub fn open(cache: &'a Cache, repository: Option<&'a Repository>, key: &Key) -> Result<Self> {
        let (path, in_use) = cache.hold(key)?;
        let kept = read_record(&path, key);
        let is_whole = kept.is_some();
        let (encoded, record) = match kept {
            Some(kept) => kept,
            None => repository.context("the cache does not have it whole")?.stored_record(key)?,
        };
        OpenFolder::create(&path.join(SNAPSHOT), 0o711)?;
        let (is_cancelled, has_met_damage, fetched, filling, seeds) = Default::default();
        let (_in_use, is_whole) = (in_use, is_whole.into());
        Ok(Self {
            cache,
            repository,
            path,
            _in_use,
            encoded,
            record,
            is_whole,
            is_cancelled,
            has_met_damage,
            fetched,
            filling,
            seeds,
        })
    }

    /// The snapshot's folder.
    pub fn folder(&self) -> PathBuf {
        self.path.join(SNAPSHOT)
    }

    /// Whether an earlier command has filled it. Its files can have been damaged since.
    pub fn is_whole(&self) -> bool {
        self.is_whole.load(Relaxed)
    }

    /// Whether one of its chunks has turned out to be lost or damaged in the repository.
    pub fn has_met_damage(&self) -> bool {
        self.has_met_damage.load(Relaxed)
    }

    /// What has come from the repository.
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched.load(Relaxed)
    }

    /// Makes room for all of its files, and waits for another command that is fetching them.
    pub fn begin(&self) -> Result<()> {
        if self.is_whole() {
            return Ok(());
        }
        self.cache.make_room(&self.path, self.record.bytes())?;
        let lock = lock_folder(&self.folder(), OTHER_FILL)?;
        self.is_whole.store(self.has_its_record(), Relaxed);
        let claim = self
            .repository
            .filter(|_| !self.is_whole())
            .map(|it| it.claim_for_reading(&self.record));
        *self.filling.lock() = claim.map(|claim| (lock, claim));
        Ok(())
    }

    fn has_its_record(&self) -> bool {
        std::fs::read(self.path.join(RECORD)).is_ok_and(|bytes| bytes == self.encoded)
    }

    /// Makes the `wanted` files right, and returns how many chunks that took. What they hold already is
    /// checked and kept, so this also repairs a checkout, and goes on where a killed command has stopped.
    pub fn fill(&self, wanted: impl Fn(&str) -> bool, progress: Progress) -> Result<u64> {
        let (folder, mut files) = (self.folder(), BTreeMap::new());
        let mut written = 0;
        for (path, chunks) in self.record.files.iter().filter(|(path, _)| wanted(path)) {
            let len = chunks.iter().map(|chunk| u64::from(chunk.1)).sum();
            let (file, old_len) = open_to_fill(&folder, path, len)
                .with_context(|| format!("cannot write {:?}", folder.join(path)))?;
            written += u64::from(old_len > len);
            files.insert(&**path, (file, old_len));
        }
        let pieces =
            Vec::from_iter(self.record.pieces().filter(|piece| files.contains_key(piece.0)));
        let all = pieces.iter().map(|piece| u64::from(piece.2.1)).sum();
        // A chunk that occurs many times, as zeros do, is fetched once.
        let mut places = BTreeMap::<Chunk, Vec<_>>::new();
        pieces.iter().for_each(|&(path, offset, chunk)| {
            places.entry(chunk).or_default().push((path, offset))
        });
        let mut places = Vec::from_iter(places);
        places.sort_by_key(|(_, places)| places[0]);
        let (done, written) = (AtomicU64::new(0), AtomicU64::new(written));
        let threads = self.repository.map_or(gpuckpt_host::cores(), |it| it.store.threads());
        in_parallel(threads, places, |(chunk, places)| {
            anyhow::ensure!(!self.is_cancelled.load(Relaxed), "it was cancelled");
            let mut bytes = None;
            for (path, offset) in places {
                let (file, old_len) = &files[path];
                if offset >= *old_len || read_chunk(file, offset, chunk).is_none() {
                    let found = bytes
                        .take()
                        .map_or_else(|| self.find(chunk), Ok)
                        .with_context(|| path.to_owned())?;
                    file.write_all_at(&found, offset)
                        .with_context(|| format!("cannot write {:?}", folder.join(path)))?;
                    written.fetch_add(1, Relaxed);
                    bytes = Some(found);
                }
                progress(done.fetch_add(chunk.1.into(), Relaxed) + u64::from(chunk.1), all);
            }
            Ok(())
        })?;
        Ok(written.into_inner())
    }

    /// Ends a fill that is under way on another thread.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Notes that every file has been filled. Nothing is synced, since a restore checks what it reads.
    pub fn finish(&self) -> Result<()> {
        if self.filling.lock().is_some() {
            let top = OpenFolder::open(&self.path)?;
            top.create_file("record.partial")?.write_all(&self.encoded)?;
            top.rename("record.partial", RECORD)?;
        }
        *self.filling.lock() = None;
        Ok(())
    }

    fn find(&self, chunk: Chunk) -> Result<Vec<u8>> {
        let seeds =
            self.seeds.get_or_init(|| {
                let (wanted, mut seeds) = (self.record.chunks(), Seeds::new());
                for (folder, record) in self.cache.seeds(&self.path) {
                    let shared = record.pieces().filter(|piece| wanted.contains_key(&piece.2.0));
                    seeds.extend(shared.map(|(path, offset, chunk)| {
                        (chunk.0, (folder.clone(), path.into(), offset))
                    }));
                }
                seeds
            });
        let nearby = seeds.get(&chunk.0).and_then(|(folder, path, offset)| {
            let path = folder.join(path);
            let file = OpenFolder::open(path.parent()?).ok()?.file(path.file_name()?).ok()?;
            read_chunk(&file, *offset, chunk)
        });
        if let Some(bytes) = nearby {
            return Ok(bytes);
        }
        let repository = self
            .repository
            .context("the cache's copy is damaged, and the repository does not answer")?;
        let found = repository
            .chunk(chunk)
            .inspect_err(|it| _ = self.has_met_damage.fetch_or(it.is::<BadChunk>(), Relaxed));
        found.inspect(|_| _ = self.fetched.fetch_add(chunk.1.into(), Relaxed))
    }
}

/// Gives the file its length, and also returns the one that it had. The server's user may own its folder.
fn open_to_fill(folder: &Path, path: &str, len: u64) -> io::Result<(File, u64)> {
    let path = folder.join(path);
    let (part, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let file = OpenFolder::create(part, 0o700)?.update_file(name)?;
    let old_len = file.metadata()?.len();
    if old_len != len {
        file.set_len(len)?;
    }
    Ok((file, old_len))
}

fn read_chunk(file: &File, offset: u64, (hash, len): Chunk) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, offset).ok()?;
    (Hash::of(&bytes) == hash).then_some(bytes)
}
