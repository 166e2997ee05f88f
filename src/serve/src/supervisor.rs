//! Keeps the servers running, and a daemon if the machine has none. Each runs under a guardian, so none
//! outlives this process.

use crate::{
    Config,
    config::Model,
    launch::Launch,
    queue::{Queue, Server},
    upstream::Upstream,
};
use gpuckpt_control::daemon::{Channel, is_the_hosts};
use gpuckpt_host::{Guarded, Target};
use gpuckpt_protocol::daemon::Call;
use parking_lot::{Condvar, Mutex};
use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
    process::Command,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};
use tokio::runtime::Handle;

const TICK: Duration = Duration::from_millis(100);
/// The pause before a restart doubles with each quick end, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long the first server waits for the daemon.
const DAEMONS_START: Duration = Duration::from_secs(10);
/// When a slow start first gets a line in the log.
const REMINDER: Duration = Duration::from_secs(15);
/// Longer lines of a server's output are broken.
const MAX_LINE: u64 = 16 << 10;

/// A flag that threads can sleep on.
#[derive(Default)]
struct Stop(Mutex<bool>, Condvar);

impl Stop {
    fn set(&self) {
        *self.0.lock() = true;
        self.1.notify_all();
    }

    fn comes_within(&self, time: Duration) -> bool {
        let mut is_set = self.0.lock();
        self.1.wait_while_for(&mut is_set, |is_set| !*is_set, time);
        *is_set
    }
}

pub(crate) struct Supervisor<'a> {
    config: &'a Config,
    folder: &'a Path,
    upstream: Upstream,
    runtime: Handle,
    /// Held during a server's start.
    starting: Mutex<()>,
    servers_stop: Stop,
}

impl<'a> Supervisor<'a> {
    pub fn new(config: &'a Config, folder: &'a Path, upstream: Upstream, runtime: Handle) -> Self {
        Self {
            config,
            folder,
            upstream,
            runtime,
            starting: Mutex::default(),
            servers_stop: Stop::default(),
        }
    }

    pub fn stop(&self) {
        self.servers_stop.set();
    }

    /// Returns after [`Self::stop`], once everything has ended. `queues` and `places` are by model.
    pub fn run(&self, queues: &[Arc<Queue>], places: &[Option<String>]) {
        // A server may need its GPU in order to end, so the daemon goes last.
        let daemons_stop = Stop::default();
        thread::scope(|scope| {
            scope.spawn(|| self.keep_a_daemon(&daemons_stop));
            let start = Instant::now();
            while Channel::dial(self.folder).is_err()
                && start.elapsed() < DAEMONS_START
                && !self.servers_stop.comes_within(TICK)
            {}
            thread::scope(|scope| {
                for ((model, queue), place) in self.config.models.iter().zip(queues).zip(places) {
                    let (first_start, has_ended) = mpsc::channel::<()>();
                    scope.spawn(move || {
                        self.keep_a_server(model, queue, place.as_deref(), first_start)
                    });
                    let _ = has_ended.recv();
                }
            });
            daemons_stop.set();
        });
    }

    fn keep_a_daemon(&self, stop: &Stop) {
        let flags = &self.config.daemon;
        let words = [
            Some("daemon".into()),
            flags.turn.map(|turn| format!("--turn={}ms", turn.as_millis())),
            flags.host_budget.map(|bytes| format!("--host-budget={bytes}")),
            flags.metrics.map(|address| format!("--metrics={address}")),
        ];
        let words = Vec::from_iter(words.into_iter().flatten().map(OsString::from));
        if words.len() > 1 && Channel::dial(self.folder).is_ok() {
            tracing::warn!("a daemon already runs, so the file's [daemon] table has no effect");
        }
        if is_the_hosts(self.folder) {
            return;
        }
        let mut pause = Duration::ZERO;
        while !stop.comes_within(pause) {
            pause = 2 * TICK;
            if Channel::dial(self.folder).is_err() {
                let start = Instant::now();
                match spawn("daemon", &words, |_| {}).map(|mut daemon| await_end(&mut daemon, stop))
                {
                    Ok(None) => return,
                    Ok(Some(end)) => tracing::warn!("the daemon has {end}"),
                    Err(error) => tracing::warn!("cannot start the daemon: {error}"),
                }
                // One that cannot start is not tried so often.
                pause = (10 * TICK).saturating_sub(start.elapsed());
            }
        }
    }

    /// It drops `first_start` once that has succeeded or failed.
    fn keep_a_server(
        &self,
        model: &Model,
        queue: &Queue,
        place: Option<&str>,
        first_start: mpsc::Sender<()>,
    ) {
        let (name, mut first_start, mut pause) = (&model.name, Some(first_start), Duration::ZERO);
        while !self.servers_stop.comes_within(pause) {
            queue.set_server(None);
            let (start, started) = (Instant::now(), self.start(model, place));
            first_start.take();
            let ready_at = Instant::now();
            match started {
                Ok(Some((mut process, server, lease))) => {
                    tracing::info!(
                        "{name:?} is ready after {:.1?}, as process {}",
                        start.elapsed(),
                        server.pid
                    );
                    queue.set_server(Some(server));
                    thread::scope(|scope| {
                        scope.spawn(|| queue.hold_leases(self.folder, &lease));
                        if let Some(end) = await_end(&mut process, &self.servers_stop) {
                            tracing::warn!(
                                "the server of {name:?} has {end}, and is started again"
                            );
                        }
                        queue.set_server(None);
                    });
                }
                Ok(None) => return,
                Err(why) => {
                    tracing::warn!("cannot start {name:?}: {why}");
                    queue.set_outage(why);
                }
            }
            pause = if ready_at.elapsed() > LONGEST_PAUSE {
                TICK
            } else {
                (2 * pause).clamp(5 * TICK, LONGEST_PAUSE)
            };
        }
    }

    /// Returns the server once it is ready, with the call for a lease on it. `None` after [`Self::stop`].
    fn start(
        &self,
        model: &Model,
        place: Option<&str>,
    ) -> Result<Option<(Guarded, Server, Call)>, String> {
        let _alone = self.starting.lock();
        if self.servers_stop.comes_within(Duration::ZERO) {
            return Ok(None);
        }
        let launch = Launch::new(self.config, model).map_err(|error| error.to_string())?;
        tracing::info!("starting {:?}", model.name);
        let spawned =
            spawn(&model.name, &launch.words, |command| launch.set_variables(command, place));
        let (mut process, start, port) =
            (spawned.map_err(|error| error.to_string())?, Instant::now(), launch.port);
        let mut reminders = 1;
        let pid = loop {
            if start.elapsed() >= REMINDER * reminders {
                reminders *= 2;
                let (name, ready) = (&model.name, &model.ready);
                tracing::info!(
                    "{name:?} is not ready yet at http://127.0.0.1:{port}{ready}, and later models wait for it"
                );
            }
            let is_ready =
                |_: &u32| self.runtime.block_on(self.upstream.is_ready(port, &model.ready));
            if let Some(root) = launch.root(process.pid).filter(is_ready) {
                break root;
            }
            if let Some(status) = process.wait_for(TICK) {
                return Err(format!(
                    "its server has {} during its start; the log has its output",
                    ending(status)
                ));
            } else if self.servers_stop.comes_within(Duration::ZERO) {
                return Ok(None);
            } else if start.elapsed() > model.start_timeout {
                return Err(format!(
                    "{} has not answered within `start_timeout`, {:?}",
                    model.ready, model.start_timeout
                ));
            }
        };
        let own_name = self.runtime.block_on(self.upstream.own_name(port, &model.name));
        let root = Target(pid).own_name().or(Err("its server has ended"))?;
        let drain_ms = self.config.drain.as_millis() as u64;
        let lease = Call::Lease { root, drain_ms, device_map: Vec::new() };
        Ok(Some((process, Server { pid, port, own_name }, lease)))
    }
}

/// Runs this program with `words`, and copies its output to the log behind a `label`.
fn spawn(
    label: &str,
    words: &[OsString],
    prepare: impl FnOnce(&mut Command),
) -> io::Result<Guarded> {
    let (output, input) = io::pipe()?;
    let (errors, label) = (input.try_clone()?, format!("[{label}] "));
    let guarded = Guarded::spawn(words, |command| prepare(command.stdout(input).stderr(errors)))?;
    thread::spawn(move || {
        let mut output = BufReader::new(output);
        loop {
            let mut line = label.clone().into_bytes();
            let Ok(1..) = (&mut output).take(MAX_LINE).read_until(b'\n', &mut line) else { return };
            line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
            let _ = io::stderr().write_all(&line);
        }
    });
    Ok(guarded)
}

/// How the process has ended, in words, or `None` if the `stop` comes first.
fn await_end(process: &mut Guarded, stop: &Stop) -> Option<String> {
    while !stop.comes_within(Duration::ZERO) {
        if let Some(status) = process.wait_for(TICK) {
            return Some(ending(status));
        }
    }
    None
}

fn ending(status: std::process::ExitStatus) -> String {
    status.code().map_or("been killed".into(), |code| format!("ended with exit code {code}"))
}
