//! A `flock` on a folder, for the commands that must not use the files in it at the same time.

use super::{Holder, Waited, wait};
use gpuckpt_protocol::{ErrorKind, Failure};
use rustix::fs::{major, minor};
use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::Path,
    thread,
    time::{Duration, Instant},
};

/// A longer wait gets a line on stderr.
const SILENCE: Duration = Duration::from_secs(2);
/// Finding the holder reads every lock of the machine.
const POLL: Duration = Duration::from_millis(10);

/// Waits for the lock, which lasts as long as the file. A folder that cannot be opened gets none.
pub fn lock_folder(path: &Path, limit: Duration) -> Result<Option<File>, Failure> {
    let Ok(folder) = File::open(path) else { return Ok(None) };
    let what = |holder| format!("the lock on {path:?}, which {holder} holds");
    let (start, mut has_told) = (Instant::now(), false);
    let attempt = || {
        let Err(TryLockError::WouldBlock) = folder.try_lock() else { return Ok(None) };
        let holder = holder(&folder).unwrap_or(Holder::Unseen);
        if start.elapsed() >= SILENCE && !std::mem::replace(&mut has_told, true) {
            eprintln!("gpuckpt: waiting up to {limit:?} for {}", what(holder));
        }
        thread::sleep(POLL);
        Ok(Some(holder))
    };
    match wait(limit, false, attempt) {
        Ok(Waited::Held(holder)) => {
            let why = format!("waited {limit:?} for {}; try again once it has ended", what(holder));
            return Err(Failure::with_kind(why, ErrorKind::NotReady));
        }
        Ok(Waited::PassedOver(holder)) => eprintln!("gpuckpt: going on without {}", what(holder)),
        Ok(Waited::Free) | Err(_) => {}
    }
    Ok(Some(folder))
}

/// A line of `/proc/locks` reads `1: FLOCK ADVISORY WRITE 4242 00:19:1 0 EOF`.
fn holder(folder: &File) -> Option<Holder> {
    let (file, locks) = (folder.metadata().ok()?, fs::read_to_string("/proc/locks").ok()?);
    let id = format!("{:02x}:{:02x}:{}", major(file.dev()), minor(file.dev()), file.ino());
    locks.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "FLOCK", _, _, pid, locked, ..] if locked == id => pid.parse().ok().map(Holder::of),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_ends_at_its_limit_and_names_the_holder() {
        let (folder, limit) = (tempfile::tempdir().unwrap(), Duration::from_millis(20));
        let held = lock_folder(folder.path(), limit).unwrap();
        let message = lock_folder(folder.path(), limit).unwrap_err().message;
        assert!(message.contains(&format!("which process {} (", std::process::id())), "{message}");
        drop(held);
        assert!(lock_folder(folder.path(), limit).unwrap().is_some());
    }
}
