//! Lets a process end while its gate is closed.
//!
//! Its signal handlers and exit handlers may call CUDA, or need a thread that is parked. So at the
//! first sign of an end it is resumed, and if that cannot be done, its driver calls fail.

use crate::{
    base::{contained, next::real_dlsym, signal_name::Signal, spawn},
    callbacks,
    gate::state,
    runtime, settings,
    signals::{
        actions::{Handler, real_sigaction},
        events,
    },
};
use libc::{c_int, c_void, siginfo_t};
use std::{
    ptr::null_mut,
    sync::{
        Once, OnceLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

/// How long `exit` waits for the resume.
const RESUME_TIMEOUT: Duration = Duration::from_secs(120);
/// The same in a process that shares its GPUs, where many turns can come first.
const TURN_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long the other exit handlers get without a resume. The driver holds the calls that the CUDA
/// runtime makes through its private interface.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The application's handlers, and what stands in for each. A slot keeps its handler for good, since
/// the application may have saved the wrapper in order to chain to it.
static WRAPPED: [AtomicUsize; WRAPPERS.len()] = [const { AtomicUsize::new(0) }; _];
const WRAPPERS: [Handler; 8] = [
    wrapper::<0>,
    wrapper::<1>,
    wrapper::<2>,
    wrapper::<3>,
    wrapper::<4>,
    wrapper::<5>,
    wrapper::<6>,
    wrapper::<7>,
];

static LANDMARKS: OnceLock<Landmarks> = OnceLock::new();

/// How a parked thread can tell that the process is ending.
struct Landmarks {
    /// The functions that only run then.
    functions: [usize; 2],
    python_is_finalizing: Option<extern "C" fn() -> c_int>,
}

unsafe extern "C" {
    /// glibc passes the exit status too.
    fn __cxa_atexit(
        handler: extern "C" fn(*mut c_void, c_int),
        _: *mut c_void,
        owner: *const c_void,
    ) -> c_int;
    fn __cxa_finalize(owner: *const c_void);
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, &mut bool) -> c_int,
        found: &mut bool,
    ) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

/// Looks the landmarks up, while the loader's lock can still be had.
pub fn find_landmarks() {
    // SAFETY: the pseudo-handles are valid, and `dlerror` only clears this thread's error.
    let find =
        |scope, name| unsafe { (real_dlsym(scope, name).expose_provenance(), libc::dlerror()).0 };
    let python = |name| find(libc::RTLD_DEFAULT, name);
    let is_finalizing = python(c"Py_IsFinalizing").max(python(c"_Py_IsFinalizing"));
    let _ = LANDMARKS.set(Landmarks {
        functions: [find(libc::RTLD_NEXT, c"exit"), python(c"Py_FinalizeEx")],
        // SAFETY: both functions have this signature and need no lock, and 0 becomes `None`.
        python_is_finalizing: unsafe {
            std::mem::transmute::<usize, Option<extern "C" fn() -> c_int>>(is_finalizing)
        },
    });
}

/// Starts to watch, before the gate closes. The newest exit handler runs first.
pub fn watch() {
    static FIRST: Once = Once::new();
    // SAFETY: the library is never unloaded. CUDA's own handlers are older, and so run later.
    FIRST.call_once(|| _ = unsafe { libc::atexit(stop_tidying) });
    // SAFETY: the library is never unloaded, and the owner is only compared.
    unsafe { __cxa_atexit(at_exit, null_mut(), (&raw const WRAPPED).cast()) };
    change_handlers(|handler| {
        let claims = |slot: &AtomicUsize| {
            slot.compare_exchange(0, handler, SeqCst, SeqCst)
                .map_or_else(|taken| taken == handler, |_| true)
        };
        let is_applications =
            slot_of(handler).is_none() && ![libc::SIG_DFL, libc::SIG_IGN].contains(&handler);
        is_applications.then(|| Some(WRAPPERS[WRAPPED.iter().position(claims)?] as usize))?
    });
}

/// Undoes [`watch`], after the gate has opened.
pub fn unwatch() {
    change_handlers(|handler| Some(WRAPPED[slot_of(handler)?].load(SeqCst)));
    // SAFETY: it only runs and removes `at_exit`, which does nothing while the gate is open.
    unsafe { __cxa_finalize((&raw const WRAPPED).cast()) };
}

/// For a thread that is about to wait at the gate. It finds the ends that come before `at_exit`:
/// Python's finalisation, the destructors of thread-locals, and an `exit` that had already begun.
pub fn check_before_parking() {
    extern "C" fn visit(frame: *mut c_void, found: &mut bool) -> c_int {
        // SAFETY: the unwinder has passed the frame.
        let function = unsafe { _Unwind_GetRegionStart(frame) };
        *found = function != 0
            && LANDMARKS.get().is_some_and(|known| known.functions.contains(&function));
        c_int::from(*found)
    }
    let python = LANDMARKS.get().and_then(|known| known.python_is_finalizing);
    let mut is_ending = python.is_some_and(|is_finalizing| is_finalizing() != 0);
    // Other threads may run on stacks that cannot be walked.
    if !is_ending && rustix::thread::gettid() == rustix::process::getpid() {
        // SAFETY: it only reads this thread's frames, and `visit` does not unwind.
        unsafe { _Unwind_Backtrace(visit, &mut is_ending) };
    }
    if is_ending {
        events::announce_end(true);
    }
}

extern "C" fn stop_tidying() {
    if let Some(runtime) = runtime::get().filter(|_| state::is_active()) {
        contained((), || runtime.lifecycle.stop_tidying());
    }
}

extern "C" fn at_exit(_: *mut c_void, status: c_int) {
    contained((), || {
        if !state::is_active() || !state::is_closed() {
            return;
        }
        callbacks::forget_all();
        events::announce_end(true);
        let shares = settings::get().sharing().is_some();
        if !state::wait_until_open(if shares { TURN_TIMEOUT } else { RESUME_TIMEOUT }) {
            // SAFETY: it flushes the C streams, as `exit` is about to.
            unsafe { libc::fflush(null_mut()) };
            let _ = spawn("gpuckpt-exit", move || {
                thread::sleep(EXIT_TIMEOUT);
                // SAFETY: the process is ending with this status anyway.
                unsafe { libc::_exit(status) }
            });
        }
    });
}

/// Makes only atomic accesses and system calls. After `SIGINT` a program may well go on.
extern "C" fn wrapper<const SLOT: usize>(
    signal: c_int,
    info: *mut siginfo_t,
    context: *mut c_void,
) {
    if state::is_active() && state::is_closed() {
        events::announce_end(signal == libc::SIGTERM);
    }
    // SAFETY: the slot was filled with a handler before this was installed. One that takes a single
    // argument ignores the others.
    let handler = unsafe { std::mem::transmute::<usize, Handler>(WRAPPED[SLOT].load(SeqCst)) };
    handler(signal, info, context);
}

fn slot_of(handler: usize) -> Option<usize> {
    WRAPPERS.iter().position(|&wrapper| wrapper as usize == handler)
}

/// Changes the handlers of the signals that ask for an end, and keeps their flags and masks.
fn change_handlers(new: impl Fn(usize) -> Option<usize>) {
    for signal in
        [libc::SIGTERM, libc::SIGINT].map(Signal).into_iter().filter(|signal| !signal.is_ours())
    {
        if let Some(action) = signal.action()
            && let Some(sa_sigaction) = new(action.sa_sigaction)
        {
            // SAFETY: the new handler is the old one's wrapper, or the other way round.
            unsafe {
                real_sigaction(signal.0, &libc::sigaction { sa_sigaction, ..action }, null_mut())
            };
        }
    }
}
