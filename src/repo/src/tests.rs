//! Every command is cut short at each of its requests, and run beside a collection at each.

use crate::{store::Store, *};
use anyhow::{Result, ensure};
use gpuckpt_objects::Object;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, SystemTime},
};

const QUIET: Progress = &|_, _| {};

type Objects = Arc<Mutex<BTreeMap<String, Vec<u8>>>>;

/// Objects in memory. `before` is told each request's number, and may refuse it.
struct Memory {
    objects: Objects,
    requests: AtomicUsize,
    before: Box<dyn Fn(usize) -> bool + Send + Sync>,
}

impl Memory {
    fn ask<T>(&self, work: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> T) -> Result<T> {
        ensure!((self.before)(self.requests.fetch_add(1, SeqCst)), "cut short");
        Ok(work(&mut self.objects.lock()))
    }
}

impl Store for Memory {
    fn get(&self, key: &str, _: u64) -> Result<Option<Vec<u8>>> {
        self.ask(|all| all.get(key).cloned())
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.ask(|all| _ = all.insert(key.into(), bytes.into()))
    }

    fn size(&self, key: &str) -> Result<Option<u64>> {
        self.ask(|all| all.get(key).map(|bytes| bytes.len() as u64))
    }

    fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let below = |all: &mut BTreeMap<String, Vec<u8>>| {
            let found = all.iter().filter(|(key, _)| key.starts_with(folder));
            let modified = SystemTime::UNIX_EPOCH;
            Vec::from_iter(found.map(|(key, it)| Object {
                key: key.clone(),
                size: it.len() as u64,
                modified,
            }))
        };
        // The many empty folders of chunks would only lengthen the sweeps.
        let is_empty = folder.starts_with("chunks/") && below(&mut self.objects.lock()).is_empty();
        if is_empty { Ok(Vec::new()) } else { self.ask(below) }
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.ask(|all| _ = all.remove(key))
    }

    fn sync(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn threads(&self) -> usize {
        1
    }
}

fn over(objects: &Objects, before: impl Fn(usize) -> bool + Send + Sync + 'static) -> Repository {
    let store = Memory { objects: objects.clone(), requests: 0.into(), before: Box::new(before) };
    Repository { store: Arc::new(store) }
}

/// Stores a snapshot with a file for each of the `letters`.
fn add(repository: &Repository, id: &str, letters: &str) -> Result<Stored> {
    let folder = tempfile::tempdir()?;
    letters
        .chars()
        .try_for_each(|it| fs::write(folder.path().join(it.to_string()), [it as u8; 99]))?;
    repository.add("name", About { id: id.into(), ..About::default() }, folder.path(), QUIET)
}

/// One snapshot, and the garbage of another.
fn prepared() -> Objects {
    let objects = Objects::default();
    let repository = over(&objects, |_| true);
    add(&repository, "1", "ab").unwrap();
    repository.remove(&[add(&repository, "2", "bcd").unwrap().key]).unwrap();
    objects
}

fn whole_snapshots(objects: &Objects) -> usize {
    let verdict = over(objects, |_| true).verify(QUIET).unwrap();
    assert_eq!(verdict.damage, [""; 0]);
    verdict.whole
}

type Command = fn(&Repository) -> Result<()>;
const WRITE: Command = |repository| add(repository, "3", "bce").map(drop);
const COLLECT: Command = |repository| repository.collect_garbage().map(drop);
const COPY: Command = |repository| {
    let source = over(&Objects::default(), |_| true);
    repository.copy_from(&source, &add(&source, "3", "bce")?.key, QUIET).map(drop)
};

#[test]
fn a_command_that_is_cut_short_at_any_request_leaves_every_snapshot_whole() {
    for (command, added) in [(WRITE, 1), (COPY, 1), (COLLECT, 0)] {
        let finished_at = (0..).find(|&last| {
            let objects = prepared();
            let has_finished = command(&over(&objects, move |number| number < last)).is_ok();
            assert_eq!(whole_snapshots(&objects), 1 + added * usize::from(has_finished));
            has_finished
        });
        assert!(finished_at > Some(5));
    }
}

#[test]
fn a_writer_and_a_collection_may_meet_at_any_request_of_either() {
    for (first, second) in [(WRITE, COLLECT), (COPY, COLLECT), (COLLECT, WRITE)] {
        for meeting in 0.. {
            let (objects, other) = (prepared(), Arc::new(Mutex::new(None)));
            let (theirs, started) = (over(&objects, |_| true), other.clone());
            let meet = move |number| {
                if number == meeting {
                    let theirs = theirs.clone();
                    let thread = thread::spawn(move || second(&theirs));
                    // A writer may have to wait for this collection.
                    (0..100)
                        .take_while(|_| !thread.is_finished())
                        .for_each(|_| thread::sleep(Duration::from_millis(1)));
                    *started.lock() = Some(thread);
                }
                true
            };
            first(&over(&objects, meet)).unwrap();
            let Some(thread) = other.lock().take() else { break };
            thread.join().unwrap().unwrap();
            assert_eq!(whole_snapshots(&objects), 2, "at request {meeting}");
        }
    }
}

#[test]
fn a_collection_deletes_the_garbage_alone_and_spares_what_is_being_read() {
    let objects = prepared();
    let repository = over(&objects, |_| true);
    assert_eq!(repository.collect_garbage().unwrap().bytes, 2 * 99);
    let keys = repository.history(Some("name")).unwrap();
    let reading = repository.claim_for_reading(&repository.record(&keys[0]).unwrap().unwrap());
    repository.remove(&keys).unwrap();
    assert_eq!(repository.collect_garbage().unwrap().chunks, 0);
    drop(reading);
    assert_eq!(repository.collect_garbage().unwrap().chunks, 2);
    assert!(objects.lock().is_empty());
}

#[test]
fn pages_that_come_or_go_change_few_chunks() {
    let (repository, folder) = (over(&Objects::default(), |_| true), tempfile::tempdir().unwrap());
    let mut bytes = vec![0; 24 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    let store = |id: &str, bytes: &[u8]| {
        fs::write(folder.path().join("pages"), bytes).unwrap();
        let about = About { id: id.into(), ..About::default() };
        repository.add("name", about, folder.path(), QUIET).unwrap().new_bytes
    };
    assert_eq!(store("1", &bytes), 24 << 20);
    bytes.drain(8 << 20..(8 << 20) + 3 * 4096);
    assert!((1..=4 << 20).contains(&store("2", &bytes)));
}

#[test]
fn a_version_1_repository_opens_whole() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures");
    let (place, cache) =
        (Place::Folder(fixtures.join("repository-1")), tempfile::tempdir().unwrap());
    let repository = Repository::open(&place, false, true).unwrap();
    let cache = Cache::open(cache.path(), None, &place).unwrap();
    let checkout =
        Checkout::open(&cache, Some(&repository), &repository.history(Some("fixture")).unwrap()[0])
            .unwrap();
    checkout.fill(|_| true, QUIET).unwrap();
    for (ours, theirs) in
        [("snapshot.json", "version-1.json"), ("gpu/image.gpuckpt", "version-1.gpuckpt")]
    {
        assert!(
            fs::read(checkout.folder().join(ours)).unwrap()
                == fs::read(fixtures.join(theirs)).unwrap()
        );
    }
}

#[test]
fn a_wait_for_a_name_outlasts_the_gap_between_two_of_its_snapshots() {
    let (repository, (waits, is_waiting)) =
        (over(&prepared(), |_| true), std::sync::mpsc::channel());
    let periodic = repository.announce("name").unwrap();
    repository.await_announced("other", || panic!("it has waited for another name")).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            repository.await_announced("name", || waits.send(()).unwrap()).unwrap();
            repository.history(Some("name")).unwrap().len()
        });
        is_waiting.recv().unwrap();
        drop(periodic);
        thread::sleep(Duration::from_millis(600));
        let last = repository.announce("name").unwrap();
        add(&repository, "3", "e").unwrap();
        drop(last);
        assert_eq!(waiter.join().unwrap(), 2);
    });
}
