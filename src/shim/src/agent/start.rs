//! Starts the engine, the control socket and the agent's threads, at the first `cuInit`.

use crate::{
    agent::{
        commands::{self, Commands},
        daemon::{ByTheDaemon, LINK},
        last_resume,
        restores::LockFiles,
        sharing::Sockets,
        spare_descriptors::Lease,
        wake,
    },
    base::{contained, say, spawn},
    gate::{self, Gate, ending},
    runtime::{self, Runtime},
    settings,
    signals::{
        events::{self, Event},
        triggers,
    },
};
use gpuckpt_control::Server;
use gpuckpt_cuda::Driver;
use gpuckpt_engine::{Lifecycle, Memory, RoomMaker};
use gpuckpt_host::CONTROL_THREAD;
use gpuckpt_keeper::KeeperEndpoint;
use gpuckpt_transfer::Keeper;
use std::{
    io,
    sync::{
        LazyLock,
        atomic::{
            AtomicI32,
            Ordering::{Relaxed, SeqCst},
        },
    },
};
use tracing_subscriber::fmt::format::FmtSpan;

static LISTENER: AtomicI32 = AtomicI32::new(-1);

/// Starts the runtime, unless it has started.
pub fn start(driver: &'static Driver) {
    let created = runtime::create(|| {
        let settings = settings::get();
        let others = settings.sharing().map(|_| &ByTheDaemon as &dyn RoomMaker);
        let memory =
            Box::leak(Box::new(Memory::new(driver, &Sockets, &LockFiles, others, settings.remap)));
        let keeper =
            || &*Box::leak(Box::new(KeeperEndpoint::own(&settings.runtime_dir))) as &dyn Keeper;
        let lifecycle = Lifecycle::new(
            memory,
            &Gate,
            settings.uses_keeper().then(keeper),
            settings.engine.clone(),
        );
        Runtime { driver, memory, lifecycle }
    });
    // Other threads do not wait for the rest, which may need the loader's lock.
    let Some(runtime) = created else { return };
    gate::allow_short_way();
    ending::find_landmarks();
    gpuckpt_coordinator::remember_nvidia_smi();
    // A forked child reads it, and must not find it half made.
    LazyLock::force(&LINK);
    // The signals come first, so that whoever sees the socket can rely on them.
    listen_for_signals();
    if settings::get().idle.is_some() || settings::get().sharing().is_some() {
        wake::start(runtime, &Commands);
    }
    if let Err(error) = listen_on_socket() {
        say(format_args!("the gpuckpt command cannot reach this process: {error}"));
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
    events::HEARD.store(true, SeqCst);
    triggers::install();
}

fn act_on_signals() {
    loop {
        contained((), || match events::next_event() {
            Event::Trigger(signal) => match (triggers::request_for(signal), runtime::get()) {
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
            Event::Ending { is_certain } => last_resume::make_way(is_certain),
        });
    }
}

fn listen_on_socket() -> io::Result<()> {
    // Never closed: if the application closes it for us, the number may be somebody else's.
    let server = Box::leak(Box::new(Server::bind(&LINK)?));
    LISTENER.store(server.descriptor(), Relaxed);
    spawn(CONTROL_THREAD, || {
        let error = server.serve(commands::answer, || Box::new(Lease::for_a_connection()));
        LISTENER.store(-1, Relaxed);
        tracing::error!("the control socket broke: {error}");
    })
}

extern "C" fn in_forked_child() {
    gate::deactivate();
    events::forget_all();
    for socket in
        [LISTENER.swap(-1, Relaxed), LINK.take_descriptor()].into_iter().filter(|&it| it >= 0)
    {
        // SAFETY: the descriptor is ours, and the thread that used it does not exist here.
        unsafe { libc::close(socket) };
    }
}
