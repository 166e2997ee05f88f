//! What exists in a process that has started CUDA: the engine, the socket and two threads.

use crate::{
    contained,
    gate::{self, Gate},
    report, say, settings, sharing, signals,
};
use gpuckpt_control::{Answer, Failure, Reply, Request, Server};
use gpuckpt_cuda::Driver;
use gpuckpt_engine::{Command, Lifecycle, Memory, Options};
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
/// Set if the library is disabled, and in a child that was forked after `cuInit`, where all of our
/// state is the parent's.
static INACTIVE: AtomicBool = AtomicBool::new(false);
static LISTENER: AtomicI32 = AtomicI32::new(-1);

/// Whether calls are gated and hooked in this process.
#[inline]
pub fn is_active() -> bool {
    !INACTIVE.load(Relaxed)
}

/// Sends every call straight to the driver from now on.
pub fn deactivate() {
    INACTIVE.store(true, Relaxed);
    gate::forbid_short_way();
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
        let memory = Box::leak(Box::new(Memory::new(driver, settings::get().remap)));
        Runtime {
            driver,
            memory,
            lifecycle: Lifecycle::new(memory, &Gate, settings::get().engine.clone()),
        }
    });
    // Outside the cell, which other threads wait for: this part may need the loader's lock.
    if first {
        start_logging();
        gate::allow_short_way();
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
        let error = server.serve(answer);
        LISTENER.store(-1, Relaxed);
        tracing::error!("the control socket broke: {error}");
    })
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    signals::while_blocked(|| thread::Builder::new().name(name.into()).spawn(work)).map(drop)
}

extern "C" fn in_forked_child() {
    deactivate();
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

/// Carries out a request of this process's own, on a thread of ours.
fn handle(request: Request) -> Reply {
    answer(request, std::process::id()).reply
}

fn answer(request: Request, caller: u32) -> Answer {
    let answer = contained(None, || Some(get()?.answer(request, caller)));
    answer.unwrap_or_else(|| {
        Reply::Error(Failure::refusal("gpuckpt panicked, which is a bug")).into()
    })
}

impl Runtime {
    fn answer(&self, request: Request, caller: u32) -> Answer {
        let status = || Reply::Status(report::status(self, self.lifecycle.snapshot()));
        let timeout = |ms: Option<u64>| ms.map(|ms| Duration::from_millis(ms.min(u32::MAX.into())));
        let plain = |command| self.run(command, Options::default());
        Answer::from(match request {
            Request::Status => status(),
            Request::Inspect => Reply::Inspection(report::inspection(self)),
            Request::Suspend { keep_context, timeout_ms, ignore_rdma } => self.run(
                Command::Suspend { keep_context },
                Options { timeout: timeout(timeout_ms), ignore_rdma },
            ),
            Request::Resume => plain(Command::Resume),
            Request::Lock { timeout_ms } => self
                .run(Command::Lock, Options { timeout: timeout(timeout_ms), ignore_rdma: false }),
            Request::Checkpoint => plain(Command::Checkpoint),
            Request::Restore => plain(Command::Restore),
            Request::Unlock => plain(Command::Unlock),
            Request::Share { address, id } => return sharing::lend(self, address, id, caller),
            Request::Unshare { address, id } => {
                self.memory.take_back(address, id, caller);
                status()
            }
        })
    }

    fn run(&self, command: Command, options: Options) -> Reply {
        match self.lifecycle.run(command, options) {
            Ok(snapshot) => Reply::Status(report::status(self, snapshot)),
            Err(error) => {
                tracing::warn!("{error}");
                Reply::Error(report::failure(&error))
            }
        }
    }
}
