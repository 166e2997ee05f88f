//! Lets the resumes onto one GPU take turns, so that two cannot count on the same room.

use rustix::fs::{FlockOperation, Mode, OFlags, chmod, fchmod, flock, mkdir, open};
use rustix::io::Errno;
use std::{
    os::fd::OwnedFd,
    path::Path,
    thread,
    time::{Duration, Instant},
};

/// Where the lock files are by default. It is the same for every user, as the GPUs are.
pub const RUNTIME_DIR: &str = "/tmp/gpuckpt";

/// The turn on one GPU, until it is dropped.
pub(crate) struct Turn(Option<OwnedFd>);

impl Turn {
    /// A folder that cannot be used gets a warning, since a process must stay resumable without it.
    pub fn take(folder: &Path, uuid: &str, timeout: Duration) -> Result<Self, String> {
        let deadline = Instant::now() + timeout;
        let locked = open_lock(folder, uuid).and_then(|file| {
            loop {
                match flock(&file, FlockOperation::NonBlockingLockExclusive) {
                    Err(Errno::WOULDBLOCK) if Instant::now() < deadline => {
                        thread::sleep(Duration::from_millis(2))
                    }
                    result => break result.map(|()| file),
                }
            }
        });
        match locked {
            Ok(file) => Ok(Self(Some(file))),
            Err(Errno::WOULDBLOCK) => Err(format!(
                "waited {timeout:?} for another resume onto {uuid}; try again, or raise --timeout"
            )),
            Err(error) => {
                let line = format!(
                    "gpuckpt: resumes cannot take turns through {folder:?}: {error}; \
                     set GPUCKPT_RUNTIME_DIR to a folder that all can write to\n"
                );
                let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
                Ok(Self(None))
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // A forked child may have the descriptor too.
        let _ = self.0.as_ref().map(|file| flock(file, FlockOperation::Unlock));
    }
}

fn open_lock(folder: &Path, uuid: &str) -> Result<OwnedFd, Errno> {
    if mkdir(folder, Mode::RWXU).is_ok() {
        chmod(folder, Mode::from(0o1777))?;
    }
    let name: String = uuid.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').collect();
    let (path, mode) = (folder.join(name + ".lock"), Mode::from(0o444));
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    // In a shared folder, the kernel may refuse `CREATE` alone for another user's file.
    match open(&path, flags | OFlags::CREATE | OFlags::EXCL, mode) {
        Ok(file) => fchmod(&file, mode).map(|()| file),
        Err(error) => open(&path, flags, mode).map_err(|_| error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_has_one_turn_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let take = |uuid| Turn::take(&folder.path().join("new"), uuid, Duration::ZERO);
        let first = take("GPU-a").unwrap();
        assert!(take("GPU-a").is_err_and(|why| why.contains("another resume onto GPU-a")));
        assert!(take("GPU-b").is_ok_and(|turn| turn.0.is_some()));
        drop(first);
        assert!(take("GPU-a").is_ok_and(|turn| turn.0.is_some()));
    }
}
