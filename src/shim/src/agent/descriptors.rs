//! Names the descriptors that the application exports, so that an importer knows whose they are.
//!
//! The name is a read lock on the open file, which travels with the descriptor and which the driver
//! ignores: its start is the handle's id, and its length holds the owner's pid and the export's number.

use gpuckpt_engine::{Cause, NewDescriptor, Shareable};
use std::{
    collections::BTreeSet,
    fs, io,
    os::fd::{AsRawFd, RawFd},
};

/// Writes a name on an open file.
pub fn mark(descriptor: RawFd, what: Shareable) -> io::Result<()> {
    let lock = libc::flock {
        l_type: libc::F_RDLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: what.id.cast_signed(),
        l_len: (what.address << 32 | u64::from(what.pid)).cast_signed(),
        l_pid: 0,
    };
    // SAFETY: the call only reads the structure.
    checked(unsafe { libc::fcntl(descriptor, libc::F_OFD_SETLK, &lock) }).map(drop)
}

/// The name on an open file.
pub fn name(descriptor: RawFd) -> Option<Shareable> {
    let info = fs::read_to_string(format!("/proc/thread-self/fdinfo/{descriptor}")).ok()?;
    let lock = info.lines().find(|line| line.starts_with("lock:") && line.contains("OFDLCK"))?;
    let mut numbers = lock.rsplit(' ').map(str::parse::<u64>);
    let (last, id) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
    let len = last.checked_sub(id)? + 1;
    Some(Shareable { pid: len as u32, address: len >> 32, id })
}

/// Puts a new open file behind each descriptor that names one of `handles`, by owner and id.
pub fn replace(handles: &BTreeSet<(u32, u64)>, new: NewDescriptor) -> Result<(), Cause> {
    let refused = |source| Cause::Host { what: "a descriptor".into(), source };
    let open = fs::read_dir("/proc/thread-self/fd").map_err(refused)?.flatten();
    let open: Vec<RawFd> =
        open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open {
        let is_meant = |what: &Shareable| handles.contains(&(what.pid, what.id));
        let Some(what) = name(descriptor).filter(is_meant) else { continue };
        let file = new(what)?;
        mark(file.as_raw_fd(), what).map_err(refused)?;
        // SAFETY: the call only reads the descriptor's flags.
        let flags = checked(unsafe { libc::fcntl(descriptor, libc::F_GETFD) });
        // The application runs on, so the name is read again at the last moment.
        if let (Ok(flags), true) =
            (flags, descriptor != file.as_raw_fd() && name(descriptor) == Some(what))
        {
            let flags = if flags & libc::FD_CLOEXEC == 0 { 0 } else { libc::O_CLOEXEC };
            // SAFETY: the descriptor stays open and the application's, and stands for the same memory.
            checked(unsafe { libc::dup3(file.as_raw_fd(), descriptor, flags) }).map_err(refused)?;
        }
    }
    Ok(())
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
