//! The two calls of the kernel's userfaultfd that fill another process's memory.

#![expect(unsafe_code, reason = "no library has these without a C compiler's headers")]

use nix::errno::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use std::os::fd::{AsRawFd, OwnedFd};

#[repr(C)]
struct Copy {
    to: u64,
    from: u64,
    len: u64,
    mode: u64,
    copied: i64,
}

nix::ioctl_readwrite!(uffdio_copy, 0xAA, 0x03, Copy);

/// Whether the kernel has it, and lets the caller use it.
pub(crate) fn is_available() -> bool {
    // SAFETY: no memory is registered with the descriptor.
    unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC) }.is_ok()
}

/// Gives the process behind `faults` whole pages that it lacks, and returns how many bytes that was.
pub(crate) fn copy(faults: &OwnedFd, address: u64, bytes: &[u8]) -> Result<usize, Errno> {
    let (from, len) = (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64);
    let mut request = Copy { to: address, from, len, mode: 0, copied: 0 };
    // SAFETY: the kernel reads `bytes`, and writes only to the request and to another process.
    let result = unsafe { uffdio_copy(faults.as_raw_fd(), &raw mut request) };
    if request.copied > 0 { Ok(request.copied as usize) } else { result.map(|_| 0) }
}
