//! The suspend and resume signals. The handler only leaves a note for a thread of ours.

use crate::{settings, signal_name::Signal};
use gpuckpt_control::{Request, Trigger};
use libc::c_int;
use rustix::thread::futex;
use std::{
    io::IoSlice,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};

/// What a process without CUDA says to a signal.
pub const TOO_EARLY: &str = "ignored a signal, since this process has not started CUDA";

/// The latest signal that is not acted on yet, or 0. A later one overrules an earlier one, and a
/// sign of an end overrules them all.
static PENDING: AtomicU32 = AtomicU32::new(0);
const MAY_END: u32 = 1 << 8;
const ENDS: u32 = 1 << 9;
/// Whether this process has a thread that acts on signals.
pub static HEARD: AtomicBool = AtomicBool::new(false);

impl Signal {
    /// What the signal does now.
    pub fn action(self) -> Option<libc::sigaction> {
        let mut action = empty_action();
        // SAFETY: it only reads the current action into a valid structure.
        (unsafe { libc::sigaction(self.0, std::ptr::null(), &mut action) } == 0).then_some(action)
    }

    fn handler(self) -> Option<usize> {
        self.action().map(|action| action.sa_sigaction)
    }

    /// Whether it reaches our handler.
    pub fn is_ours(self) -> bool {
        self.handler() == Some(on_signal as *const () as usize)
    }
}

fn empty_action() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`.
    unsafe { std::mem::zeroed() }
}

fn all_signals() -> libc::sigset_t {
    let mut set = empty_action().sa_mask;
    // SAFETY: the set is valid.
    unsafe { libc::sigfillset(&mut set) };
    set
}

/// Handles each trigger signal that the application neither handles nor ignores.
pub fn install() {
    let settings = settings::get();
    let action = libc::sigaction {
        sa_sigaction: on_signal as *const () as usize,
        sa_flags: libc::SA_RESTART | libc::SA_ONSTACK,
        sa_mask: all_signals(),
        ..empty_action()
    };
    for signal in [settings.suspend_signal, settings.resume_signal].into_iter().flatten() {
        if signal.handler() == Some(libc::SIG_DFL) {
            // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
            unsafe { libc::sigaction(signal.0, &action, std::ptr::null_mut()) };
        }
    }
}

/// Makes only atomic accesses and system calls, and leaves `errno` alone.
extern "C" fn on_signal(number: c_int) {
    if !Signal(number).is_ours() {
        // The application has taken the signal over, and its handler chains to the one before.
    } else if HEARD.load(SeqCst) {
        leave_note(number.cast_unsigned());
    } else if settings::get().log >= tracing::Level::WARN {
        let line = ["gpuckpt: ", TOO_EARLY, "\n"].map(|part| IoSlice::new(part.as_bytes()));
        let _ = rustix::io::writev(rustix::stdio::stderr(), &line);
    }
}

/// Tells the signals' thread that the process may be ending. A signal handler can call this.
pub fn announce_end(is_certain: bool) {
    leave_note(if is_certain { ENDS } else { MAY_END });
}

fn leave_note(note: u32) {
    let _ = PENDING.fetch_update(SeqCst, SeqCst, |old| Some(old & (MAY_END | ENDS) | note));
    let _ = futex::wake(&PENDING, futex::Flags::PRIVATE, 1);
}

/// For a forked child, which has neither the signals' thread nor its work.
pub fn forget_all() {
    HEARD.store(false, SeqCst);
    PENDING.store(0, SeqCst);
}

/// What the signals' thread acts on.
pub enum Event {
    Command(Request),
    Ending { is_certain: bool },
}

/// Waits for a signal, or for a sign of an end.
pub fn next_event() -> Event {
    let settings = settings::get();
    loop {
        match PENDING.swap(0, SeqCst) {
            0 => drop(futex::wait(&PENDING, futex::Flags::PRIVATE, 0, None)),
            note @ MAY_END.. => return Event::Ending { is_certain: note & ENDS != 0 },
            number if Some(Signal(number.cast_signed())) == settings.resume_signal => {
                return Event::Command(Request::resume(None));
            }
            _ => return Event::Command(Request::suspend(settings.keep_context, None)),
        }
    }
}

/// Whether `signal` would reach us now.
pub fn trigger(signal: Option<Signal>) -> Trigger {
    Trigger {
        signal: signal.map(|signal| signal.to_string()),
        active: signal.is_some_and(Signal::is_ours),
    }
}

/// Runs `spawn` with every signal blocked. Threads inherit that, so ours never take a signal that
/// the application waits for.
pub fn while_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    let mut before = all_signals();
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &all_signals(), &mut before) };
    let result = spawn();
    // SAFETY: the set is valid.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    result
}
