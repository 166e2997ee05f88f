//! Holds the descriptors that a resume needs, from the suspend on.
//!
//! Requests pile up in a suspended server until its descriptor table is full. So placeholders take the
//! numbers that the resume and the driver's restore will want, and are closed while a command runs. The
//! server would grab those at once, so `accept` then fails as it did while the placeholders were there.

use crate::{base::next::Next, gate, runtime};
use gpuckpt_protocol::{ErrorKind, Failure, State};
use libc::{c_int, sockaddr, socklen_t};
use parking_lot::Mutex;
use rustix::{
    fs::{MemfdFlags, memfd_create},
    io::fcntl_dupfd_cloexec,
    process::{Resource, getrlimit},
};
use std::{
    fs,
    os::fd::{AsRawFd, IntoRawFd, OwnedFd},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// For sockets, locks, image files and a batch of the keeper's blocks.
const OWN: usize = 64;
/// With fewer than these, a resume might not even get by without the keeper.
const LEAST: usize = 12;
const NAME: &str = "gpuckpt-spare";

struct Spares {
    placeholders: Vec<OwnedFd>,
    /// How many to hold while the process is off the GPU.
    wanted: usize,
    /// How many of those are for the driver's restore.
    drivers: usize,
    leases: usize,
}

static SPARES: Mutex<Spares> =
    Mutex::new(Spares { placeholders: Vec::new(), wanted: 0, drivers: 0, leases: 0 });
/// How many numbers `accept` must leave free.
static LENT: AtomicUsize = AtomicUsize::new(0);

/// The spare descriptors are free for our own use until this is dropped.
pub struct Lease(());

impl Lease {
    pub fn new() -> Self {
        Self::of(usize::MAX)
    }

    /// Frees one number only, since what the application takes meanwhile does not come back.
    pub fn for_a_connection() -> Self {
        Self::of(1)
    }

    fn of(count: usize) -> Self {
        let mut spares = SPARES.lock();
        spares.leases += 1;
        LENT.store(spares.wanted, Relaxed);
        let kept = spares.placeholders.len().saturating_sub(count);
        for placeholder in spares.placeholders.drain(kept..) {
            // The application may have closed it, and have a file of its own under that number. Once
            // its main thread has ended, `/proc/self` shows no descriptors.
            let link = fs::read_link(format!("/proc/thread-self/fd/{}", placeholder.as_raw_fd()));
            if !link.is_ok_and(|link| link.to_string_lossy().starts_with(&format!("/memfd:{NAME}")))
            {
                let _ = placeholder.into_raw_fd();
            }
        }
        Self(())
    }

    /// For a command that takes the process off the GPU, with a party of `members`.
    pub fn hold_for_the_way_back(&self, members: usize) -> Result<(), Failure> {
        let links = fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
        let files = links.filter_map(|link| fs::read_link(link.path()).ok());
        // The driver's checkpoint closes these, and its restore opens them again.
        let drivers =
            files.filter(|file| file.to_string_lossy().starts_with("/dev/nvidia")).count();
        if !has_free(LEAST) {
            let why = format!(
                "check failed: a resume needs {LEAST} free descriptors; raise its `ulimit -n`"
            );
            return Err(Failure::refusal(why));
        }
        let wanted = OWN.min(limit() as usize / 4).max(LEAST) + members + drivers;
        let mut spares = SPARES.lock();
        (spares.wanted, spares.drivers) = (wanted, drivers);
        LENT.store(wanted, Relaxed);
        Ok(())
    }

    /// Fails if the application has taken what the driver's restore needs, which would lose the process.
    pub fn check_for_the_restore(&self) -> Result<(), Failure> {
        let needed = SPARES.lock().drivers + LEAST / 2;
        if has_free(needed) {
            return Ok(());
        }
        let remedy = "have it close some, or raise its limit with `prlimit`";
        let why = format!("check failed: a resume needs {needed} free descriptors; {remedy}");
        Err(Failure::with_kind(why, ErrorKind::NotReady))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut spares = SPARES.lock();
        spares.leases -= 1;
        if spares.leases > 0 {
            return;
        }
        if runtime::get().is_none_or(|it| it.lifecycle.status().settled == State::Running) {
            spares.wanted = 0;
        }
        let missing = spares.wanted.saturating_sub(spares.placeholders.len());
        if missing > 0
            && let Ok(file) = memfd_create(NAME, MemfdFlags::CLOEXEC)
        {
            // A program that has closed a standard stream counts on getting its number again.
            let copies = std::iter::from_fn(|| fcntl_dupfd_cloexec(&file, 3).ok());
            spares.placeholders.extend(copies.take(missing - 1));
            let is_standard = file.as_raw_fd() < 3;
            spares.placeholders.extend((!is_standard).then_some(file));
        }
        LENT.store(0, Relaxed);
    }
}

fn limit() -> c_int {
    getrlimit(Resource::Nofile).current.and_then(|it| it.try_into().ok()).unwrap_or(c_int::MAX)
}

/// Whether `count` numbers are free. The kernel hands out the lowest first, so the search starts at the top.
fn has_free(count: usize) -> bool {
    // SAFETY: the call only reads a descriptor's flags, and fails for a number that is free.
    let is_free = |number: &c_int| unsafe { libc::fcntl(*number, libc::F_GETFD) } < 0;
    (0..limit()).rev().filter(is_free).take(count).count() == count
}

type Accept = unsafe extern "C-unwind" fn(c_int, *mut sockaddr, *mut socklen_t, c_int) -> c_int;

static NEXT_ACCEPT: Next = Next::new(c"accept");
static NEXT_ACCEPT4: Next = Next::new(c"accept4");

/// Finds the functions that ours hide, while the loader's lock can still be had.
pub fn chain() {
    NEXT_ACCEPT.get();
    NEXT_ACCEPT4.get();
}

// SAFETY: here and below, the function keeps the contract of the one whose name it takes. A thread can be
// cancelled in it, which unwinds.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
unsafe extern "C-unwind" fn accept(
    socket: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    // SAFETY: the caller's arguments go on as they came, and `accept` ignores a fourth.
    unsafe { accept_by(&NEXT_ACCEPT)(socket, address, len, 0) }
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
unsafe extern "C-unwind" fn accept4(
    socket: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: the caller's arguments go on as they came.
    unsafe { accept_by(&NEXT_ACCEPT4)(socket, address, len, flags) }
}

/// The function that serves a call: the C library's, unless that would take a number that is lent.
fn accept_by(next: &Next) -> Accept {
    extern "C-unwind" fn table_is_full(
        _: c_int,
        _: *mut sockaddr,
        _: *mut socklen_t,
        _: c_int,
    ) -> c_int {
        // SAFETY: it is the calling thread's own `errno`.
        unsafe { *libc::__errno_location() = libc::EMFILE };
        -1
    }
    match LENT.load(Relaxed) {
        lent @ 1.. if gate::is_active() && !has_free(lent + 1) => table_is_full,
        // SAFETY: the C library has both functions, with these arguments.
        _ => unsafe { std::mem::transmute::<*mut libc::c_void, Accept>(next.get()) },
    }
}
