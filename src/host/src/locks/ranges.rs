//! `fcntl` locks on byte ranges. None of these calls waits.

use super::Holder;
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
};
use std::{io, ops::Range, os::fd::OwnedFd};

#[derive(Clone, Copy)]
#[repr(i32)]
pub(super) enum Kind {
    Shared = libc::F_RDLCK,
    Exclusive = libc::F_WRLCK,
    Unlocked = libc::F_UNLCK,
}

fn describe(range: &Range<i64>, kind: Kind) -> libc::flock {
    let (l_start, l_len) = (range.start, range.end - range.start);
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 }
}

/// Sets this process's lock on `range`, or returns who stands in the way.
pub(super) fn set(file: &OwnedFd, range: &Range<i64>, kind: Kind) -> io::Result<Option<Holder>> {
    match fcntl(file, FcntlArg::F_SETLK(&describe(range, kind))) {
        Ok(_) => Ok(None),
        // The holder may have let go since.
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(holder(file, range)?.or(Some(Holder::Unseen))),
        Err(error) => Err(error.into()),
    }
}

/// Another process that has a lock in `range`.
pub(super) fn holder(file: &OwnedFd, range: &Range<i64>) -> io::Result<Option<Holder>> {
    Ok(find(file, range)?.map(|(holder, _)| holder))
}

/// The same, with the part of `range` that its lock covers.
pub(super) fn find(file: &OwnedFd, range: &Range<i64>) -> io::Result<Option<(Holder, Range<i64>)>> {
    let mut lock = describe(range, Kind::Exclusive);
    fcntl(file, FcntlArg::F_GETLK(&mut lock))?;
    let end = if lock.l_len == 0 { i64::MAX } else { lock.l_start.saturating_add(lock.l_len) };
    let part = lock.l_start.max(range.start)..end.min(range.end);
    Ok((lock.l_type != Kind::Unlocked as i16).then(|| (Holder::of(lock.l_pid), part)))
}
