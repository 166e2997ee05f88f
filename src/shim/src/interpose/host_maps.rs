//! `mmap` and `munmap`, hooked for the sake of one mapping: the driver's host image.
//!
//! Allocators call these while they start, so nothing here may allocate or look a symbol up.

use crate::{
    base::{contained, next::real_dlsym},
    gate,
};
use gpuckpt_engine::DRIVER_IMAGE;
use libc::{c_int, c_void, off_t};
use std::sync::OnceLock;

type Mmap = unsafe extern "C" fn(*mut c_void, usize, c_int, c_int, c_int, off_t) -> *mut c_void;
type Munmap = unsafe extern "C" fn(*mut c_void, usize) -> c_int;

const IMAGE_FLAGS: c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;

/// The functions that ours hide. Until they are known, calls go straight to the kernel.
static NEXT: OnceLock<(Mmap, Munmap)> = OnceLock::new();

/// Finds the functions that ours hide.
pub fn chain() {
    // SAFETY: the pseudo-handle is valid.
    let next = [c"mmap", c"munmap"].map(|name| unsafe { real_dlsym(libc::RTLD_NEXT, name) });
    if !next.contains(&std::ptr::null_mut()) {
        // SAFETY: these are the two functions' signatures.
        let _ = NEXT.set(unsafe {
            (
                std::mem::transmute::<*mut c_void, Mmap>(next[0]),
                std::mem::transmute::<*mut c_void, Munmap>(next[1]),
            )
        });
    }
}

// SAFETY: here and below, the function keeps the contract of the one whose name it takes.
#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C" fn mmap(
    at: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    if (at.addr(), protection, flags & !libc::MAP_NORESERVE)
        == (0, libc::PROT_READ | libc::PROT_WRITE, IMAGE_FLAGS)
        && gate::is_active()
        && let Some(address) = contained(None, || DRIVER_IMAGE.map(len))
    {
        return std::ptr::with_exposed_provenance_mut(address);
    }
    match NEXT.get() {
        // SAFETY: the caller's arguments go on as they came.
        Some((next, _)) => unsafe { next(at, len, protection, flags, fd, offset) },
        None => {
            let [protection, flags, fd] = [protection, flags, fd].map(libc::c_long::from);
            // SAFETY: as above.
            unsafe {
                libc::syscall(libc::SYS_mmap, at, len, protection, flags, fd, offset) as *mut c_void
            }
        }
    }
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
unsafe extern "C" fn mmap64(
    at: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: off_t,
) -> *mut c_void {
    // SAFETY: on x86-64 the two are one function.
    unsafe { mmap(at, len, protection, flags, fd, offset) }
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
unsafe extern "C" fn munmap(at: *mut c_void, len: usize) -> c_int {
    if gate::is_active() && contained(false, || DRIVER_IMAGE.unmap(at.addr(), len)) {
        return 0;
    }
    match NEXT.get() {
        // SAFETY: the caller's arguments go on as they came.
        Some((_, next)) => unsafe { next(at, len) },
        // SAFETY: as above.
        None => unsafe { libc::syscall(libc::SYS_munmap, at, len) as c_int },
    }
}
