//! Keeps the room on one GPU from a resume's check until its memory is back.
//!
//! ```text
//! a resume        lock RESUME alone > lock RESTORING > wait for ALLOCATING to be free > check, restore
//! an allocation   lock ALLOCATING > RESTORING is free? allocate : unlock, wait, and start again
//! ```
//!
//! Each side locks its own range before it looks at the other's, so at least one of them sees the other.
//! The members of a resume hold the lock, and not their coordinator, which may be killed or stopped while
//! they are still at work. Earlier releases lock the whole file, which covers all three ranges.

use super::{
    Holder, Waited,
    ranges::{self, Kind},
    runtime_folder::{make_runtime_folder, open_lock},
    wait,
};
use crate::Target;
use parking_lot::Mutex;
use rustix::fs::fstat;
use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    io,
    ops::Range,
    os::fd::{IntoRawFd, OwnedFd},
    path::Path,
    time::{Duration, Instant},
};

const RESUME: Range<i64> = 0..1;
const ALLOCATING: Range<i64> = 1..2;
/// Each resume locks a byte of its choice in here, which tells it from the same process's next.
const RESTORING: Range<i64> = 2..1 << 40;
/// How long a resume waits for a process that is stopped in an allocation. It may stay so for hours.
const STOPPED_ALLOCATION: Duration = Duration::from_secs(1);

/// The lock files that this process has open, by the GPU's UUID. Its threads must share one descriptor
/// of each, since closing any ends all of the process's locks on the file.
static FILES: Mutex<BTreeMap<String, LockFile>> = Mutex::new(BTreeMap::new());

struct LockFile {
    file: OwnedFd,
    /// Its device and inode.
    id: (u64, u64),
    /// Whether it stays open for the next allocation. To open it takes as long as to lock it.
    is_kept: bool,
    /// How many of this process's threads are allocating.
    allocations: usize,
    has_resume: bool,
    /// The byte of `RESTORING` that this process has locked.
    restoring: Option<i64>,
}

/// Lends a GPU's lock file, which is open only for as long as this process has a use for it.
fn with_file<T>(
    folder: &Path,
    uuid: &str,
    work: impl FnOnce(&mut LockFile) -> io::Result<T>,
) -> io::Result<T> {
    let mut files = FILES.lock();
    if files.get(uuid).is_none_or(|lock| lock.is_unused() && lock.links().unwrap_or(0) == 0) {
        files.remove(uuid).into_iter().for_each(LockFile::close);
        files.insert(uuid.into(), LockFile::open(folder, uuid)?);
    }
    let lock = files.get_mut(uuid).ok_or(io::ErrorKind::NotFound)?;
    let result = work(lock);
    if lock.is_unused() && !lock.is_kept {
        files.remove(uuid);
    }
    result
}

/// Closes the lock files that were kept open for the next allocation, so that no snapshot has them.
pub fn close_kept_files() {
    let mut files = FILES.lock();
    files.values_mut().for_each(|lock| lock.is_kept = false);
    files.extract_if(.., |_, lock| lock.is_unused()).for_each(|(_, lock)| lock.close());
}

/// A process's part in the one resume onto a GPU, until it is dropped. It can have one for each GPU.
pub struct GpuLock<'a> {
    folder: &'a Path,
    /// The GPU.
    pub uuid: String,
}

impl<'a> GpuLock<'a> {
    /// Opens the lock, and takes nothing yet.
    pub fn open(folder: &'a Path, uuid: &str) -> io::Result<Self> {
        make_runtime_folder(folder)?;
        with_file(folder, uuid, |lock| {
            lock.has_resume = true;
            Ok(Self { folder, uuid: uuid.into() })
        })
    }

    /// Waits until no other resume has the lock, and takes it so that the other members can share it.
    pub fn take(&self, limit: Duration, force: bool) -> io::Result<Waited> {
        let waited = wait(limit, force, || self.set(RESUME, Kind::Exclusive))?;
        if !matches!(waited, Waited::Held(_)) {
            self.share()?;
        }
        Ok(waited)
    }

    /// Shares the lock that another member has taken.
    pub fn share(&self) -> io::Result<()> {
        self.set(RESUME, Kind::Shared).map(drop)
    }

    /// Has new allocations wait from now on, and waits for those that are under way.
    pub fn stop_allocations(&self, limit: Duration, force: bool) -> io::Result<Waited> {
        with_file(self.folder, &self.uuid, |lock| {
            let random = RandomState::new().hash_one(0) % RESTORING.start.abs_diff(RESTORING.end);
            let byte = *lock.restoring.get_or_insert(RESTORING.start + random.cast_signed());
            ranges::set(&lock.file, &(byte..byte + 1), Kind::Shared)
        })?;
        let mut last_seen_running = Instant::now();
        wait(limit, force, || {
            let allocator = with_file(self.folder, &self.uuid, LockFile::allocator)?;
            if !allocator.is_some_and(Holder::is_stopped) {
                last_seen_running = Instant::now();
            }
            Ok(allocator.filter(|_| last_seen_running.elapsed() < STOPPED_ALLOCATION))
        })
    }

    fn set(&self, range: Range<i64>, kind: Kind) -> io::Result<Option<Holder>> {
        with_file(self.folder, &self.uuid, |lock| ranges::set(&lock.file, &range, kind))
    }
}

impl Drop for GpuLock<'_> {
    fn drop(&mut self) {
        let _ = with_file(self.folder, &self.uuid, |lock| {
            (lock.has_resume, lock.restoring) = (false, None);
            ranges::set(&lock.file, &RESTORING, Kind::Unlocked)?;
            ranges::set(&lock.file, &RESUME, Kind::Unlocked)
        });
    }
}

/// One resume that has allocations wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Restore {
    /// One of its members.
    pub holder: Holder,
    byte: i64,
}

/// An allocation that is under way. No resume checks the GPU's room until it is dropped.
pub struct Allocation<'a> {
    folder: &'a Path,
    uuid: String,
}

impl<'a> Allocation<'a> {
    /// Begins one, or returns the resume that counts on the room.
    pub fn begin(folder: &'a Path, uuid: &str) -> io::Result<Result<Self, Restore>> {
        with_file(folder, uuid, |lock| {
            if let Some(byte) = lock.restoring {
                return Ok(Err(Restore {
                    holder: Holder::Process(Target(std::process::id())),
                    byte,
                }));
            }
            let in_the_way = match ranges::set(&lock.file, &ALLOCATING, Kind::Shared)? {
                None => ranges::find(&lock.file, &RESTORING)?,
                holder => holder.map(|holder| (holder, ALLOCATING)),
            };
            match in_the_way.map(|(holder, range)| Restore { holder, byte: range.start }) {
                Some(restore) => lock.unlock_unless_allocating().map(|()| Err(restore)),
                None => {
                    lock.allocations += 1;
                    Ok(Ok(Self { folder, uuid: uuid.into() }))
                }
            }
        })
    }
}

impl Drop for Allocation<'_> {
    fn drop(&mut self) {
        let _ = with_file(self.folder, &self.uuid, |lock| {
            (lock.allocations, lock.is_kept) = (lock.allocations - 1, true);
            lock.unlock_unless_allocating()
        });
    }
}

impl LockFile {
    fn open(folder: &Path, uuid: &str) -> io::Result<Self> {
        let name = uuid.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "");
        let file = open_lock(folder, &(name + ".lock"))?;
        let id = fstat(&file).map(|stat| (stat.st_dev, stat.st_ino))?;
        Ok(Self { file, id, is_kept: false, allocations: 0, has_resume: false, restoring: None })
    }

    fn is_unused(&self) -> bool {
        self.allocations == 0 && !self.has_resume
    }

    /// How many names the file has. `None` if the application has closed the descriptor.
    fn links(&self) -> Option<u64> {
        let stat = fstat(&self.file).ok()?;
        ((stat.st_dev, stat.st_ino) == self.id).then_some(stat.st_nlink)
    }

    /// Leaves alone a file of the application's that has got the descriptor's number.
    fn close(self) {
        if self.links().is_none() {
            let _ = self.file.into_raw_fd();
        }
    }

    /// Another process that is allocating. A lock on the whole file is no allocation's, but that of a
    /// member from an earlier release, or one that was passed over.
    fn allocator(&mut self) -> io::Result<Option<Holder>> {
        let is_locked_whole = ranges::holder(&self.file, &(RESTORING.end..i64::MAX))?.is_some();
        if is_locked_whole { Ok(None) } else { ranges::holder(&self.file, &ALLOCATING) }
    }

    fn unlock_unless_allocating(&self) -> io::Result<()> {
        if self.allocations == 0 {
            ranges::set(&self.file, &ALLOCATING, Kind::Unlocked)?;
        }
        Ok(())
    }
}
