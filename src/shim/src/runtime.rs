//! What exists in a process that has started CUDA: the engine, the socket and two threads.

use crate::{contained, gate::Gate, report, say, settings, signals};
use gpuckpt_control::{Failure, Reply, Request, Server};
use gpuckpt_cuda::Driver;
use gpuckpt_engine::{Command, Lifecycle, Memory};
use std::{
    io,
    sync::{
        OnceLock,
        atomic::{
            AtomicBool, AtomicI32,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread,
    time::Duration,
};
use tracing_subscriber::fmt::format::FmtSpan;

pub struct Runtime {
    pub driver: &'static Driver,
    pub memory: &'static Memory,
    pub lifecycle: Lifecycle,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();
/// Set in a child that was forked after `cuInit`. All of our state there is the parent's.
static FORKED: AtomicBool = AtomicBool::new(false);
static LISTENER: AtomicI32 = AtomicI32::new(-1);

/// Whether calls are gated and hooked in this process.
#[inline]
pub fn is_active() -> bool {
    !FORKED.load(Relaxed) && !settings::get().disable
}

/// The runtime, once CUDA has started.
#[inline]
pub fn get() -> Option<&'static Runtime> {
    RUNTIME.get()
}

/// Starts the runtime, unless it has started.
pub fn start(driver: &'static Driver) {
    let mut first = false;
    RUNTIME.get_or_init(|| {
        first = true;
        let memory = Box::leak(Box::new(Memory::new(driver)));
        Runtime {
            driver,
            memory,
            lifecycle: Lifecycle::new(memory, &Gate, settings::get().engine.clone()),
        }
    });
    // Outside the cell, which other threads wait for: this part may need the loader's lock.
    if first {
        start_logging();
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
        // The signals come first, so that whoever sees the socket can rely on them.
        if let Err(error) = listen_for_signals() {
            say(format_args!("the suspend and resume signals are off: {error}"));
        }
        if let Err(error) = listen_on_socket() {
            say(format_args!("the gpuckpt command cannot reach this process: {error}"));
        }
    }
}

fn start_logging() {
    let logs =
        tracing_subscriber::fmt().with_max_level(settings::get().log).with_writer(io::stderr);
    let _ = logs.with_span_events(FmtSpan::CLOSE).log_internal_errors(false).try_init();
}

fn listen_for_signals() -> io::Result<()> {
    spawn("gpuckpt-signals", || {
        loop {
            handle(signals::next_request());
        }
    })?;
    signals::HEARD.store(true, SeqCst);
    signals::install();
    Ok(())
}

fn listen_on_socket() -> io::Result<()> {
    // Never closed: if the application closes it for us, the number may be somebody else's.
    let server = &*Box::leak(Box::new(Server::bind()?));
    LISTENER.store(server.descriptor(), Relaxed);
    spawn("gpuckpt-control", || {
        let error = server.serve(handle);
        LISTENER.store(-1, Relaxed);
        tracing::error!("the control socket broke: {error}");
    })
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    signals::while_blocked(|| thread::Builder::new().name(name.into()).spawn(work)).map(drop)
}

extern "C" fn in_forked_child() {
    FORKED.store(true, Relaxed);
    signals::HEARD.store(false, SeqCst);
    let listener = LISTENER.swap(-1, Relaxed);
    if listener >= 0 {
        // SAFETY: the descriptor is ours, and the thread that used it does not exist here.
        unsafe { libc::close(listener) };
    }
}

/// Carries out a request for one of the application's threads, whose state it leaves alone.
pub fn handle_for_application(request: Request) -> Reply {
    let thread = thread::Builder::new().name("gpuckpt-command".into());
    match signals::while_blocked(|| thread.spawn(move || handle(request)))
        .map(|thread| thread.join())
    {
        Ok(Ok(reply)) => reply,
        _ => Reply::Error(Failure::refusal("the host refused a thread")),
    }
}

/// Carries out a request, on a thread of ours.
fn handle(request: Request) -> Reply {
    let reply = contained(None, || Some(get()?.handle(request)));
    reply.unwrap_or_else(|| Reply::Error(Failure::refusal("gpuckpt panicked, which is a bug")))
}

impl Runtime {
    fn handle(&self, request: Request) -> Reply {
        let (command, timeout_ms) = match request {
            Request::Status => {
                return Reply::Status(report::status(self, self.lifecycle.snapshot()));
            }
            Request::Inspect => return Reply::Inspection(report::inspection(self)),
            Request::Suspend { keep_context, timeout_ms } => {
                (Command::Suspend { keep_context }, timeout_ms)
            }
            Request::Resume => (Command::Resume, None),
            Request::Lock { timeout_ms } => (Command::Lock, timeout_ms),
            Request::Checkpoint => (Command::Checkpoint, None),
            Request::Restore => (Command::Restore, None),
            Request::Unlock => (Command::Unlock, None),
        };
        let timeout = timeout_ms.map(|ms| Duration::from_millis(ms.min(u32::MAX.into())));
        match self.lifecycle.run(command, timeout) {
            Ok(snapshot) => Reply::Status(report::status(self, snapshot)),
            Err(error) => {
                tracing::warn!("{error}");
                Reply::Error(report::failure(&error))
            }
        }
    }
}
