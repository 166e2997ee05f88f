//! Tells whether a signal handler is the application's own, or one that a library brings unasked.

use crate::base::loaded_objects;
use libc::{c_int, c_void};
use std::{
    ffi::CStr,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// Language runtimes that a launcher loads with `dlopen`, and that then are the application.
const RUNTIMES: &[&str] = &[
    "libcoreclr",
    "libjsig",
    "libjulia",
    "libjvm",
    "libmono",
    "libnode",
    "libperl",
    "libphp",
    "libpython",
    "libruby",
];
/// LLVM gives these flags to its crash reporter, which it installs for some 14 signals.
const CRASH_REPORTER: c_int = libc::SA_NODEFER | libc::SA_RESETHAND | libc::SA_ONSTACK;

/// The segments of the program, and of the libraries that it is linked against.
static LINKED: OnceLock<Vec<Range<usize>>> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Application,
    /// LLVM, wherever it is linked in, or a crash reporter like it. It expects no such signal.
    CrashReporter,
    /// Another library that was loaded with `dlopen`.
    Plugin,
}

/// Notes which code the program has started with. Until then, all code counts as the application's.
pub fn note_linked_code() {
    let _ =
        LINKED.set(loaded_objects::segments().into_iter().map(|segment| segment.range).collect());
}

/// Whether `action` is a crash reporter's. It must see every action that is installed, in order.
pub fn is_crash_reporter(signal: c_int, action: &libc::sigaction) -> bool {
    static PREVIOUS_WAS_ONE: AtomicBool = AtomicBool::new(false);
    let has_the_flags = action.sa_flags & CRASH_REPORTER == CRASH_REPORTER;
    // LLVM ends its series with a plain handler for SIGUSR1, which would print progress.
    let is_last_of_series = signal == libc::SIGUSR1 && action.sa_flags == libc::SA_ONSTACK;
    let follows_one = PREVIOUS_WAS_ONE.swap(has_the_flags && signal != libc::SIGUSR2, Relaxed);
    has_the_flags || (follows_one && is_last_of_series)
}

/// The owner of a handler that is no crash reporter's.
pub fn of(handler: usize) -> Owner {
    if LINKED.get().is_none_or(|linked| linked.iter().any(|range| range.contains(&handler))) {
        return Owner::Application;
    }
    let is_runtime =
        |name: &[u8]| RUNTIMES.iter().any(|runtime| name.starts_with(runtime.as_bytes()));
    if with_library_name(handler, is_runtime).unwrap_or(true) {
        Owner::Application
    } else {
        Owner::Plugin
    }
}

/// Shows `read` the file name of the library that holds `address`. Generated code has none.
pub fn with_library_name<T>(address: usize, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: the address is only compared, and the structure is writable.
    let is_found = unsafe { libc::dladdr(address as *const c_void, info.as_mut_ptr()) } != 0;
    // SAFETY: on success the structure is filled, and has the path as a C string.
    let path = is_found.then(|| unsafe { CStr::from_ptr(info.assume_init().dli_fname) })?;
    path.to_bytes().rsplit(|&byte| byte == b'/').next().map(read)
}
