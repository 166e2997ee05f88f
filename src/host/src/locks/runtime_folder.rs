//! The folder of the lock files and of the keepers' sockets. It is for every user, as the GPUs are.

use crate::OpenFolder;
use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid, chownat, fchmod, fstat, open, openat},
    io::Errno,
    process::geteuid,
};
use std::{io, os::fd::OwnedFd, path::Path};

/// The default of `GPUCKPT_RUNTIME_DIR`.
pub const RUNTIME_FOLDER: &str = "/tmp/gpuckpt";
/// As for `/tmp`.
const FOR_ALL: u32 = 0o1777;

/// Makes the folder unless it exists.
///
/// The owner of such a folder can remove everybody's files in it. So root takes one over that another
/// user happened to make first. A folder with any other mode is somebody's choice, and stays theirs.
pub fn make_runtime_folder(path: &Path) -> io::Result<OpenFolder> {
    let folder = OpenFolder::create(path, FOR_ALL)?;
    let stat = fstat(&folder)?;
    if geteuid().is_root() && stat.st_uid != 0 && stat.st_mode & 0o7777 == FOR_ALL {
        // The root of a user namespace may lack the right, and can use the folder all the same.
        let _ = chownat(&folder, "", Some(Uid::ROOT), Some(Gid::ROOT), AtFlags::EMPTY_PATH);
    }
    Ok(folder)
}

/// Comes before `path` is made for one user, which would otherwise make the `runtime` folder above it,
/// or the default one, private too.
pub fn make_runtime_folder_above(path: &Path, runtime: &Path) {
    for folder in [runtime, RUNTIME_FOLDER.as_ref()] {
        if path.starts_with(folder) {
            // Whoever makes `path` meets the same failure, and reports it.
            let _ = make_runtime_folder(folder);
        }
    }
}

/// Opens a lock file, or makes it for every user who can reach the folder. Nothing is written to it.
pub(super) fn open_lock(folder: &Path, name: &str) -> io::Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mode = Mode::from(0o666);
    match open(folder.join(name), flags, mode) {
        Err(Errno::NOENT) => {}
        opened => return Ok(opened?),
    }
    let folder = OpenFolder::open(folder)?;
    // In a shared folder, the kernel may refuse `CREATE` alone for another user's file.
    Ok(match openat(&folder, name, flags | OFlags::CREATE | OFlags::EXCL, mode) {
        Ok(file) => fchmod(&file, mode).map(|()| file),
        Err(Errno::EXIST) => openat(&folder, name, flags, mode),
        Err(error) => Err(error),
    }?)
}
