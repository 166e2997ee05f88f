//! `sigaction` and `signal`, hooked so that a library's handler does not displace a trigger's. The
//! program is shown the default action in the place of our handler, and gets our handler back by setting it.
//!
//! Programs call these in signal handlers and between `fork` and `exec`. So for a signal that is no
//! trigger, nothing here allocates or takes a lock.

use crate::{
    base::{contained, next::Next, ptr::Ptr, signal_name::Signal},
    signals::{
        actions::{NEXT_SIGACTION, empty_action, real_sigaction},
        handler_owner::{self, Owner},
        triggers::{self, Trigger},
    },
};
use libc::{c_int, c_void, sighandler_t};

type SignalFunction = unsafe extern "C" fn(c_int, sighandler_t) -> sighandler_t;

static NEXT_SIGNAL: Next = Next::new(c"signal");

/// Finds the functions that ours hide, while no signal handler can be the caller.
pub fn chain() {
    NEXT_SIGACTION.get();
    NEXT_SIGNAL.get();
}

// SAFETY: here and below, the function keeps the contract of the one whose name it takes.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
unsafe extern "C" fn sigaction(
    number: c_int,
    new: Ptr<libc::sigaction>,
    old: Ptr<libc::sigaction>,
) -> c_int {
    let outcome = new.get().map_or(Outcome::Installed, |action| outcome(number, action));
    let new = if matches!(outcome, Outcome::Installed) { new.as_raw() } else { std::ptr::null() };
    // SAFETY: the caller's arguments go on as they came, or without the new action.
    let result = unsafe { real_sigaction(number, new, old.as_raw()) };
    if result == 0 && old.get().is_ok_and(|old| old.sa_sigaction == triggers::own_handler()) {
        let _ = old.set(empty_action());
    }
    if let Outcome::Trigger(trigger) = outcome {
        trigger.install();
    }
    result
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    let action =
        libc::sigaction { sa_sigaction: handler, sa_flags: libc::SA_RESTART, ..empty_action() };
    let old = match outcome(number, action) {
        // SAFETY: the C library has the function, and the caller's arguments go on as they came.
        Outcome::Installed => unsafe {
            std::mem::transmute::<*mut c_void, SignalFunction>(NEXT_SIGNAL.get())(number, handler)
        },
        Outcome::SetAside => libc::SIG_DFL,
        Outcome::Trigger(trigger) => {
            let old = Signal(number).action().map_or(libc::SIG_DFL, |old| old.sa_sigaction);
            trigger.install();
            old
        }
    };
    if old == triggers::own_handler() { libc::SIG_DFL } else { old }
}

/// What becomes of an action that the program sets.
enum Outcome {
    Installed,
    /// The trigger stays.
    SetAside,
    /// It is the default action, for which this trigger stands.
    Trigger(&'static Trigger),
}

fn outcome(number: c_int, action: libc::sigaction) -> Outcome {
    contained(Outcome::Installed, || {
        let is_crash_reporter = handler_owner::is_crash_reporter(number, &action);
        let Some(trigger) = triggers::trigger_for(Signal(number)) else {
            return Outcome::Installed;
        };
        let owner = match action.sa_sigaction {
            // Whoever had set a handler puts the old one back, and may now be unloaded.
            old if [libc::SIG_DFL, triggers::own_handler()].contains(&old) => {
                return if trigger.meet_default() {
                    Outcome::Trigger(trigger)
                } else {
                    Outcome::Installed
                };
            }
            libc::SIG_IGN => Owner::Application,
            _ if is_crash_reporter => Owner::CrashReporter,
            // A handler that installs itself again must not wait for the loader's lock.
            handler if trigger.plugins_handler() == Some(handler) => Owner::Plugin,
            handler => handler_owner::of(handler),
        };
        if trigger.meet_handler(&action, owner) { Outcome::SetAside } else { Outcome::Installed }
    })
}
