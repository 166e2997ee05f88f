//! What exists in a process that has started CUDA: the engine, the socket and two threads.

use crate::{
    agent::{
        commands, ending, report,
        restores::LockFiles,
        sharing::Sockets,
        signals::{self, Event},
        spare_descriptors::Lease,
        triggers, wake,
    },
    contained,
    interpose::gate::{self, Gate},
    say, settings,
};
use gpuckpt_control::{CONTROL_THREAD, Server};
use gpuckpt_cuda::Driver;
use gpuckpt_engine::{Keeper, Lifecycle, Memory};
use gpuckpt_keeper::KeeperEndpoint;
use gpuckpt_protocol::Status;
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
};
use tracing_subscriber::fmt::format::FmtSpan;

pub struct Runtime {
    pub driver: &'static Driver,
    pub memory: &'static Memory,
    pub lifecycle: Lifecycle,
}

impl Runtime {
    pub fn status(&self) -> Status {
        report::status(self, self.lifecycle.status())
    }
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
        let settings = settings::get();
        let memory = Box::leak(Box::new(Memory::new(driver, &Sockets, &LockFiles, settings.remap)));
        let keeper =
            || &*Box::leak(Box::new(KeeperEndpoint::own(&settings.runtime_dir))) as &dyn Keeper;
        let lifecycle =
            Lifecycle::new(memory, &Gate, settings.keeper.then(keeper), settings.engine.clone());
        Runtime { driver, memory, lifecycle }
    });
    // Outside the cell, which other threads wait for: this part may need the loader's lock.
    if first {
        gate::allow_short_way();
        ending::find_landmarks();
        gpuckpt_coordinator::remember_nvidia_smi();
        // The signals come first, so that whoever sees the socket can rely on them.
        listen_for_signals();
        if let Some(runtime) = get().filter(|_| settings::get().idle.is_some()) {
            wake::start(runtime);
        }
        if let Err(error) = listen_on_socket() {
            say(format_args!("the gpuckpt command cannot reach this process: {error}"));
        }
    }
}

/// Starts the log and the signals' thread, and puts the handlers in.
fn listen_for_signals() {
    let logs =
        tracing_subscriber::fmt().with_max_level(settings::get().log).with_writer(io::stderr);
    let _ = logs.with_span_events(FmtSpan::CLOSE).log_internal_errors(false).try_init();
    // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    if let Err(error) = spawn("gpuckpt-signals", act_on_signals) {
        return say(format_args!("the suspend and resume signals are off: {error}"));
    }
    signals::HEARD.store(true, SeqCst);
    triggers::install();
}

fn act_on_signals() {
    loop {
        contained((), || match signals::next_event() {
            Event::Trigger(signal) => match (triggers::request_for(signal), get()) {
                (Ok(request), _) => {
                    commands::for_signal(
                        &request,
                        settings::get().is_launcher().then(std::process::id),
                    );
                }
                (Err(why), Some(runtime)) => runtime.lifecycle.set_last_error(Some(why)),
                (Err(_), None) => {}
            },
            Event::Relayed { root, request } => commands::for_signal(&request, Some(root)),
            Event::Ending { is_certain } => ending::make_way(is_certain),
        });
    }
}

fn listen_on_socket() -> io::Result<()> {
    // Never closed: if the application closes it for us, the number may be somebody else's.
    let server = Box::leak(Box::new(Server::bind()?));
    LISTENER.store(server.descriptor(), Relaxed);
    spawn(CONTROL_THREAD, || {
        let error = server.serve(commands::answer, || Box::new(Lease::for_a_connection()));
        LISTENER.store(-1, Relaxed);
        tracing::error!("the control socket broke: {error}");
    })
}

/// Starts a thread that takes none of the application's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    gpuckpt_host::with_signals_blocked(|| thread::Builder::new().name(name.into()).spawn(work))
        .map(drop)
}

extern "C" fn in_forked_child() {
    deactivate();
    signals::forget_all();
    let listener = LISTENER.swap(-1, Relaxed);
    if listener >= 0 {
        // SAFETY: the descriptor is ours, and the thread that used it does not exist here.
        unsafe { libc::close(listener) };
    }
}
