//! `mount_setattr`, which neither rustix nor nix wraps.

use nix::errno::Errno;
use std::{ffi::CStr, io, os::fd::RawFd};

/// Sets `MOUNT_ATTR_*` bits on the mount at `path` from `folder`, and on all below it.
pub fn set_attributes(folder: RawFd, path: &CStr, attributes: u64) -> io::Result<()> {
    let change =
        libc::mount_attr { attr_set: attributes, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (flags, size) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&change));
    // SAFETY: the call only reads the path, and `size` bytes of `change`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            folder,
            path.as_ptr(),
            flags,
            &raw const change,
            size,
        )
    };
    Ok(Errno::result(result).map(drop)?)
}
