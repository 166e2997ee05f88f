//! Reads and sets the signals' actions and masks, past our own hooks.

use crate::base::{next::Next, signal_name::Signal};
use libc::{c_int, c_void, siginfo_t};

pub type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
type Sigaction = unsafe extern "C" fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;

pub(super) static NEXT_SIGACTION: Next = Next::new(c"sigaction");

/// `sigaction` without the hook.
///
/// # Safety
/// As for `sigaction`.
pub unsafe fn real_sigaction(
    number: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the C library has the function, with this signature. The caller vouches for the rest.
    unsafe { std::mem::transmute::<*mut c_void, Sigaction>(NEXT_SIGACTION.get())(number, new, old) }
}

impl Signal {
    /// What the signal does now.
    pub fn action(self) -> Option<libc::sigaction> {
        let mut action = empty_action();
        // SAFETY: it only reads the current action into a valid structure.
        (unsafe { real_sigaction(self.0, std::ptr::null(), &mut action) } == 0).then_some(action)
    }
}

pub fn empty_action() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`.
    unsafe { std::mem::zeroed() }
}

pub fn all_signals() -> libc::sigset_t {
    let mut set = empty_action().sa_mask;
    // SAFETY: the set is valid.
    unsafe { libc::sigfillset(&mut set) };
    set
}

/// For a thread of ours that runs the application's code. A blocked fault would end the process.
pub fn unblock_faults() {
    let mut faults = empty_action().sa_mask;
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP] {
        // SAFETY: the set is valid, and all zeros is the empty one.
        unsafe { libc::sigaddset(&mut faults, signal) };
    }
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &faults, std::ptr::null_mut()) };
}
