//! The suspend and resume signals. The handler only leaves a note for a thread of ours. A server's top
//! process has no such thread until it starts CUDA, and passes the signal on to a descendant instead.
//!
//! An application that handles or ignores one keeps it. A library's handler is set aside, and gets
//! only the signals that no other process has sent.

use crate::{
    base::signal_name::Signal,
    settings,
    signals::{
        actions::{Handler, all_signals, empty_action, real_sigaction},
        events::{HEARD, leave_note},
        handler_owner::{self, Owner},
    },
};
use gpuckpt_control::relay;
use gpuckpt_host::in_helper;
use gpuckpt_protocol::Request;
use libc::{c_int, c_void, siginfo_t};
use std::{
    io::IoSlice,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

/// What a process without CUDA says to a signal.
const TOO_EARLY: &str = "ignored a signal, since this process has not started CUDA";
const REMEDY: &str = "set GPUCKPT_SUSPEND_SIGNAL and GPUCKPT_RESUME_SIGNAL to free signals, \
    such as RTMIN+1 and RTMIN+2, or to off";

/// The signals that are not turned off. It is set at load, so that the hooks never read settings.
static TRIGGERS: OnceLock<Vec<Trigger>> = OnceLock::new();

/// The suspend signal or the resume signal.
pub struct Trigger {
    signal: Signal,
    /// The signal's name, made ahead for a hook that must not allocate.
    name: String,
    /// Its request as JSON, made ahead likewise.
    request: String,
    /// Whether our handler has been put in. From then on it stands for the default action.
    is_default: AtomicBool,
    /// The latest handler that a library has asked for, or 0.
    library_handler: AtomicUsize,
    /// Whether that library may really use the signal.
    is_plugins: AtomicBool,
}

impl Signal {
    fn handler(self) -> Option<usize> {
        self.action().map(|action| action.sa_sigaction)
    }

    /// Whether it reaches our handler.
    pub fn is_ours(self) -> bool {
        self.handler() == Some(own_handler())
    }
}

impl Trigger {
    /// Notes that `owner` is about to install `action`. Returns whether our handler stays instead.
    pub fn meet_handler(&self, action: &libc::sigaction, owner: Owner) -> bool {
        let is_ours = self.signal.is_ours();
        if owner == Owner::Application {
            if is_ours && signals_have_effect() {
                self.report_as_taken();
            }
            return false;
        }
        // A library that displaces the application's handler is the application's affair.
        if is_ours || self.is_free() {
            self.is_plugins.store(owner == Owner::Plugin, SeqCst);
            self.library_handler.store(action.sa_sigaction, SeqCst);
        }
        if is_ours && owner == Owner::Plugin {
            self.install_in_place_of(action);
        }
        is_ours
    }

    /// Notes that the default action is about to be set, as by a program that puts back what it has found.
    /// Returns whether our handler takes its place.
    pub fn meet_default(&self) -> bool {
        self.forget_library();
        self.is_default.load(SeqCst)
    }

    /// Puts our handler in, in the place of the default action.
    pub fn install(&self) {
        self.install_in_place_of(&empty_action());
    }

    fn forget_library(&self) {
        self.is_plugins.store(false, SeqCst);
        self.library_handler.store(0, SeqCst);
    }

    pub fn plugins_handler(&self) -> Option<usize> {
        let handler = self.library_handler.load(SeqCst);
        (self.is_plugins.load(SeqCst) && handler != 0).then_some(handler)
    }

    /// A plugin may use its signal to interrupt a system call, and still can.
    fn install_in_place_of(&self, other: &libc::sigaction) {
        let is_plugins = self.plugins_handler() == Some(other.sa_sigaction);
        let restart = libc::SA_RESTART & if is_plugins { other.sa_flags } else { !0 };
        let action = libc::sigaction {
            sa_sigaction: own_handler(),
            sa_flags: restart | libc::SA_ONSTACK | libc::SA_SIGINFO,
            sa_mask: if is_plugins { other.sa_mask } else { all_signals() },
            ..empty_action()
        };
        self.is_default.store(true, SeqCst);
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        unsafe { real_sigaction(self.signal.0, &action, std::ptr::null_mut()) };
    }

    /// Whether it has no handler, or only a library's.
    fn is_free(&self) -> bool {
        let free = [libc::SIG_DFL, self.library_handler.load(SeqCst)];
        self.signal.handler().is_some_and(|handler| free.contains(&handler))
    }

    /// One line covers both signals, and the children that the process forks.
    fn report_as_taken(&self) {
        static TOLD: AtomicBool = AtomicBool::new(false);
        if !TOLD.swap(true, SeqCst) {
            warn(["this program uses ", &self.name, " itself, and keeps it; ", REMEDY]);
        }
    }

    /// For a top process without CUDA. It is async-signal-safe.
    fn pass_on(&self) {
        // `/proc` may be that of another pid namespace, in which this pid is a stranger's.
        let (root, mut link) = (std::process::id(), [0; 16]);
        let len =
            rustix::fs::readlinkat_raw(rustix::fs::CWD, c"/proc/self", &mut link).unwrap_or(0);
        let is_visible = str::from_utf8(&link[..len]).is_ok_and(|pid| pid.parse() == Ok(root));
        if !is_visible || !in_helper(|| relay(root, &self.request)).unwrap_or(false) {
            warn([TOO_EARLY, "", "", ""]);
        }
    }

    /// A plugin's user may have meant the signal for the plugin.
    fn report_plugin(&self) {
        static TOLD: AtomicBool = AtomicBool::new(false);
        if let Some(handler) = self.plugins_handler()
            && !TOLD.swap(true, SeqCst)
        {
            let text = |name: &[u8]| String::from_utf8_lossy(name).into_owned();
            let library = handler_owner::with_library_name(handler, text);
            let whose = format!(" goes to gpuckpt, and not to {}", library.unwrap_or_default());
            warn([&self.name, &whose, "; if that needs it, ", REMEDY]);
        }
    }
}

/// Prints one line, without allocating.
fn warn([a, b, c, d]: [&str; 4]) {
    if settings::get().log >= tracing::Level::WARN {
        let line = ["gpuckpt: ", a, b, c, d, "\n"].map(|part| IoSlice::new(part.as_bytes()));
        let _ = rustix::io::writev(rustix::stdio::stderr(), &line);
    }
}

/// Whether a trigger signal does more in this process than be ignored.
fn signals_have_effect() -> bool {
    HEARD.load(SeqCst) || settings::get().is_launcher()
}

pub fn own_handler() -> usize {
    on_signal as Handler as usize
}

/// Has the hooks watch the trigger signals from now on.
pub fn watch() -> &'static [Trigger] {
    let trigger = |signal: Signal| Trigger {
        signal,
        name: signal.to_string(),
        request: serde_json::to_string(&request_of(signal)).unwrap_or_default(),
        is_default: AtomicBool::new(false),
        library_handler: AtomicUsize::new(0),
        is_plugins: AtomicBool::new(false),
    };
    TRIGGERS.get_or_init(|| {
        let signals = [settings::get().suspend_signal, settings::get().resume_signal];
        signals.into_iter().flatten().map(trigger).collect()
    })
}

pub fn trigger_for(signal: Signal) -> Option<&'static Trigger> {
    TRIGGERS.get()?.iter().find(|trigger| trigger.signal == signal)
}

/// Handles each trigger signal that the application neither handles nor ignores.
pub fn install() {
    for trigger in watch() {
        if let Some(other) = trigger.signal.action().filter(|_| trigger.is_free()) {
            if other.sa_sigaction == libc::SIG_DFL {
                trigger.forget_library();
            }
            trigger.install_in_place_of(&other);
        } else if !trigger.signal.is_ours() && signals_have_effect() {
            trigger.report_as_taken();
        }
    }
}

/// Apart from a plugin's handler, it makes only atomic accesses and system calls, and leaves `errno`
/// alone.
extern "C" fn on_signal(number: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let Some(trigger) = trigger_for(Signal(number)).filter(|it| it.signal.is_ours()) else {
        // The application has taken the signal over, and its handler chains to the one before.
        return;
    };
    if let Some(handler) =
        trigger.plugins_handler().filter(|_| is_from_within(trigger.signal, info))
    {
        // SAFETY: the plugin has asked for this handler. One that takes a single argument ignores
        // the others.
        let handler = unsafe { std::mem::transmute::<usize, Handler>(handler) };
        handler(number, info, context);
    } else if HEARD.load(SeqCst) {
        leave_note(number.cast_unsigned());
    } else if !settings::get().is_launcher() {
        warn([TOO_EARLY, "", "", ""]);
    } else if taken_resume_signal(trigger.signal).is_none() {
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
        trigger.pass_on();
        // SAFETY: it is the calling thread's own `errno`.
        unsafe { *libc::__errno_location() = errno };
    }
}

/// Whether the signal comes from within: from a timer, from the kernel, or aimed at one thread, as
/// garbage collectors and profilers send it.
fn is_from_within(signal: Signal, info: *mut siginfo_t) -> bool {
    // A handler that was saved and put back with `signal` gets no description.
    if signal.action().is_none_or(|action| action.sa_flags & libc::SA_SIGINFO == 0) {
        return false;
    }
    // SAFETY: with that flag the kernel passes a valid description.
    let (code, sender) = unsafe { ((*info).si_code, (*info).si_pid()) };
    ![libc::SI_USER, libc::SI_QUEUE].contains(&code) || sender.cast_unsigned() == std::process::id()
}

/// What a trigger signal asks for, or why it is ignored.
pub fn request_for(signal: Signal) -> Result<Request, String> {
    trigger_for(signal).inspect(|trigger| trigger.report_plugin());
    match taken_resume_signal(signal) {
        Some(resume) => Err(format!("ignored {signal}, since the program uses {resume}; {REMEDY}")),
        None => Ok(request_of(signal)),
    }
}

fn request_of(signal: Signal) -> Request {
    let settings = settings::get();
    if settings.resume_signal == Some(signal) {
        Request::resume(None)
    } else {
        Request::Suspend(settings.suspend())
    }
}

/// The resume signal, if the application has it and `signal` is the other. Whoever suspends by signal
/// goes on to send that one, which would crash a JVM.
fn taken_resume_signal(signal: Signal) -> Option<Signal> {
    settings::get().resume_signal.filter(|&resume| resume != signal && !resume.is_ours())
}

/// Whether `signal` would reach us now.
pub fn status(signal: Option<Signal>) -> gpuckpt_protocol::Trigger {
    gpuckpt_protocol::Trigger {
        signal: signal.map(|signal| signal.to_string()),
        active: signal.is_some_and(Signal::is_ours),
    }
}
