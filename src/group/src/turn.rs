//! Lets the resumes onto one GPU take turns, so that two cannot count on the same room.
//!
//! The members hold the turn, and not their coordinator, which may be killed or stopped while they
//! are still at work. The first takes a file's lock alone and then shares it with the rest. It is a
//! POSIX lock, which a forked child does not inherit.

use rustix::{
    fs::{FlockOperation, Mode, OFlags, chmod, fchmod, fcntl_lock, mkdir, open},
    io::Errno,
};
use std::{
    os::fd::OwnedFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

/// The default of `GPUCKPT_RUNTIME_DIR`.
pub const RUNTIME_FOLDER: &str = "/tmp/gpuckpt";

/// A process's part in the turn on one GPU, until it is dropped.
pub struct Turn {
    _file: OwnedFd,
}

impl Turn {
    /// `None` if another resume still has the turn at the `deadline`.
    pub fn take(
        folder: &Path,
        uuid: &str,
        first: bool,
        deadline: Instant,
    ) -> Result<Option<Self>, Errno> {
        let file = open_lock(folder, uuid)?;
        let alone = first.then_some(FlockOperation::NonBlockingLockExclusive);
        for operation in alone.into_iter().chain([FlockOperation::NonBlockingLockShared]) {
            while let Err(error) = fcntl_lock(&file, operation) {
                match error {
                    Errno::AGAIN | Errno::ACCESS if Instant::now() >= deadline => return Ok(None),
                    Errno::AGAIN | Errno::ACCESS => thread::sleep(Duration::from_millis(2)),
                    error => return Err(error),
                }
            }
        }
        Ok(Some(Self { _file: file }))
    }
}

/// Makes the folder unless it exists. It is for every user, as the GPUs are.
pub fn make_runtime_folder(folder: &Path) -> Result<(), Errno> {
    mkdir(folder, Mode::RWXU).map_or(Ok(()), |()| chmod(folder, Mode::from(0o1777)))
}

/// The file is for every user too. Nothing is ever written to it.
fn open_lock(folder: &Path, uuid: &str) -> Result<OwnedFd, Errno> {
    make_runtime_folder(folder)?;
    let name: String = uuid.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').collect();
    let (path, mode) = (folder.join(name + ".lock"), Mode::from(0o666));
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    // In a shared folder, the kernel may refuse `CREATE` alone for another user's file.
    match open(&path, flags | OFlags::CREATE | OFlags::EXCL, mode) {
        Ok(file) => fchmod(&file, mode).map(|()| file),
        Err(Errno::EXIST) => open(&path, flags, mode),
        Err(error) => Err(error),
    }
}
