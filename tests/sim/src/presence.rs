//! Tells which processes' files in the cards' folder still count, also from another pid namespace.
//!
//! A file has its process's pid as its name. Outside the namespace of the first process that wrote there, a dash
//! and its namespace follow. A process that is on a GPU also locks `NAME.alive`, since `/proc` may not show it,
//! or may show a later process or thread with its pid.

use memmap2::{Advice, MmapOptions, MmapRaw};
use parking_lot::Mutex;
use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

const HOME: &str = "home";
const ALIVE: &str = "alive";

/// A mapping keeps the lock, and takes none of the application's descriptors.
static LOCK: Mutex<Option<MmapRaw>> = Mutex::new(None);

fn namespace() -> String {
    fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino()).to_string()
}

/// What follows the pid in the names of the caller's namespace.
pub fn suffix(folder: &Path) -> String {
    let own = namespace();
    let is_home = fs::read_link(folder.join(HOME)).ok().is_none_or(|it| it == Path::new(&own));
    if is_home { String::new() } else { format!("-{own}") }
}

/// Returns the caller's file. One that `is_away` holds nothing of the folder, so that CRIU can save it.
pub fn claim(folder: &Path, is_away: bool) -> PathBuf {
    let mut lock = LOCK.lock();
    if lock.is_none() {
        let _ = symlink(namespace(), folder.join(HOME));
    }
    let file = folder.join(format!("{}{}", std::process::id(), suffix(folder)));
    let hold = || {
        let alive =
            File::options().read(true).append(true).create(true).open(file.with_extension(ALIVE));
        let alive = alive.ok().filter(|it| it.lock().is_ok())?;
        let mapping = MmapOptions::new().len(1).map_raw_read_only(&alive).ok()?;
        mapping.advise(Advice::DontFork).ok().map(|()| mapping)
    };
    *lock = if is_away { None } else { lock.take().or_else(hold) };
    file
}

/// `suffix` is the caller's. The name 0 stands for a program that a test makes up.
pub fn is_another_living(file: &Path, suffix: &str) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_locked =
        || File::open(file.with_extension(ALIVE)).map(|it| it.try_lock_shared().is_err());
    match name.strip_suffix(suffix).map(str::parse::<u32>) {
        _ if name == "0" => true,
        // A dead process has no executable. A file that a test writes for a living one has no lock file.
        Some(Ok(pid)) => {
            pid != std::process::id()
                && fs::read_link(format!("/proc/{pid}/exe")).is_ok()
                && is_locked().unwrap_or(true)
        }
        _ if name.contains('.') => false,
        _ => is_locked().unwrap_or(false),
    }
}
