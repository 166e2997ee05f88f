//! Holds a thread that touches host memory from `cuMemCreate` while a suspend has that unmapped.
//!
//! No driver call stands between a thread and such memory, so the gate cannot hold it. A handler for
//! `SIGSEGV` does, and passes every other fault on. It is installed only for a process that has such
//! memory, and only until just after the resume.

use crate::{
    base::{signal_name::Signal, spawn},
    gate::alarm::Waiter,
    signals::actions::{Handler, empty_action, real_sigaction},
};
use gpuckpt_cuda::Span;
use libc::{SIGSEGV, c_int, c_void, siginfo_t};
use parking_lot::RwLock;
use std::{ptr::null_mut, thread, time::Duration};

/// How long after the resume a fault from before it may still be on its way to the handler.
const GRACE: Duration = Duration::from_secs(1);

struct Guard {
    ranges: Vec<Span>,
    is_unmapped: bool,
    /// Counts the suspends, so that the end of one's grace does not end the next.
    cycle: u64,
    previous: Option<libc::sigaction>,
}

/// No thread faults while it holds this, so the handler can take it.
static GUARD: RwLock<Guard> =
    RwLock::new(Guard { ranges: Vec::new(), is_unmapped: false, cycle: 0, previous: None });

/// Starts to hold the threads that fault in `ranges`.
pub fn hold(ranges: Vec<Span>) {
    if ranges.is_empty() {
        return;
    }
    let mut guard = GUARD.write();
    (guard.ranges, guard.is_unmapped) = (ranges, true);
    guard.cycle += 1;
    if let Some(previous) = Signal(SIGSEGV).action().filter(|action| !is_ours(action)) {
        guard.previous = Some(previous);
        let sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | (previous.sa_flags & libc::SA_NODEFER);
        let action = libc::sigaction { sa_sigaction: own_handler(), sa_flags, ..previous };
        // SAFETY: the library is never unloaded.
        unsafe { real_sigaction(SIGSEGV, &action, null_mut()) };
    }
}

/// Lets them go on, once the memory is mapped again.
pub fn release() {
    let mut guard = GUARD.write();
    if !std::mem::take(&mut guard.is_unmapped) {
        return;
    }
    let cycle = guard.cycle;
    drop(guard);
    let end = move |grace| {
        thread::sleep(grace);
        let mut guard = GUARD.write();
        if guard.cycle == cycle {
            guard.ranges.clear();
            guard.previous.inspect(put_back);
        }
    };
    if spawn("gpuckpt-faults", move || end(GRACE)).is_err() {
        end(Duration::ZERO);
    }
}

fn own_handler() -> usize {
    on_fault as Handler as usize
}

fn is_ours(action: &libc::sigaction) -> bool {
    action.sa_sigaction == own_handler()
}

fn put_back(previous: &libc::sigaction) {
    if Signal(SIGSEGV).action().as_ref().is_some_and(is_ours) {
        // SAFETY: it is the action that the process had.
        unsafe { real_sigaction(SIGSEGV, previous, null_mut()) };
    }
}

/// Returning from it repeats the access.
extern "C" fn on_fault(number: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the handler is installed with `SA_SIGINFO`, so the description is valid.
    let (address, is_fault) = unsafe { ((*info).si_addr().addr() as u64, (*info).si_code > 0) };
    let (is_held, previous) = {
        let guard = GUARD.read();
        let is_inside = guard.ranges.iter().any(|span| span.range().contains(&address));
        (is_fault && is_inside, guard.previous.unwrap_or_else(empty_action))
    };
    if is_held {
        let _waiter = Waiter::new();
        while GUARD.read().is_unmapped {
            thread::sleep(Duration::from_millis(1));
        }
    } else if [libc::SIG_DFL, libc::SIG_IGN].contains(&previous.sa_sigaction) {
        put_back(&previous);
        // SAFETY: it has no preconditions.
        unsafe { libc::raise(number) };
    } else {
        if previous.sa_flags & libc::SA_RESETHAND != 0 {
            put_back(&empty_action());
        }
        // SAFETY: it is the application's handler. One that takes a single argument ignores the others.
        let handler = unsafe { std::mem::transmute::<usize, Handler>(previous.sa_sigaction) };
        handler(number, info, context);
    }
}
