//! `gpuckpt daemon`: the one party that knows who holds each GPU and who waits for it.
//!
//! `connections` turns what processes say into events for the `scheduler`. That keeps the `books`, asks the
//! `policy` what to move, and has a thread carry each `job` out with the coordinator.
//!
//! The daemon holds no image and no record of its own. Processes register again after a restart, and their
//! statuses are all that the books are made from.

#![forbid(unsafe_code)]

mod books;
mod brokers;
mod connections;
mod history;
mod in_flux;
mod job;
mod keepers;
mod ledger;
mod policy;
mod scheduler;
mod tally;

use gpuckpt_control::daemon::{Channel, is_the_hosts, protect, socket_of};
use gpuckpt_coordinator::ListGpus;
use gpuckpt_protocol::daemon::Card;
use std::{
    convert::Infallible, ffi::OsString, io, path::PathBuf, sync::mpsc, thread, time::Duration,
};

/// What the daemon is started with.
pub struct Config {
    /// The runtime folder.
    pub folder: PathBuf,
    /// The user that it runs as. Root serves all users.
    pub user: u32,
    /// The least time that a busy workload keeps its GPU.
    pub turn: Duration,
    /// The host memory that the images of sharing workloads may take.
    pub host_budget: Option<u64>,
    /// The arguments with which this program runs a keeper, or `None` to run none.
    pub keeper: Option<Vec<OsString>>,
    /// Those with which it runs a broker of snapshots, or `None` if it keeps none.
    pub broker: Option<Vec<OsString>>,
    /// Lists the GPUs with their capacity.
    pub list_cards: fn() -> Result<Vec<Card>, String>,
    /// Lists them for the coordinator.
    pub list_gpus: ListGpus,
}

impl Config {
    /// Every call goes to root's daemon if there is one, so the processes must register there too.
    fn check_is_alone(&self) -> Result<(), String> {
        let has_roots =
            || Channel::dial(&self.folder).and_then(|it| it.peer()).is_ok_and(|it| it.uid() == 0);
        if self.user != 0 && has_roots() {
            return Err("root's daemon runs, and serves every user; see `gpuckpt top`".into());
        }
        Ok(())
    }
}

/// Runs the daemon, and returns only if it cannot start, or once root's takes over from a user's.
pub fn serve(config: Config) -> Result<Infallible, String> {
    let config = &*Box::leak(Box::new(config));
    // It would hold the lock that the host's daemon needs, and no container could reach it.
    if is_the_hosts(&config.folder) {
        return Err(
            "this container has the host's runtime folder; run the daemon on the host".into()
        );
    }
    config.check_is_alone()?;
    let cards = (config.list_cards)()?;
    let socket = socket_of(&config.folder, config.user);
    let mode = if config.user == 0 { 0o666 } else { 0o600 };
    let (listener, _lock) = socket.listen(mode).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => "this user's daemon already runs; see `gpuckpt top`".into(),
        _ => format!(
            "cannot listen on {:?}: {error}; set GPUCKPT_RUNTIME_DIR to a folder that all can write to",
            socket.path()
        ),
    })?;
    // Only one user can own that folder, and containers are root's business.
    if let Some(Err(error)) = (config.user == 0).then(|| protect(socket)) {
        tracing::warn!("containers that have gpuckpt by CDI cannot reach the daemon: {error}");
    }
    tracing::info!("listening on {:?}, for {} GPUs", socket.path(), cards.len());
    let (events, inbox) = mpsc::channel();
    let outbox = events.clone();
    let tell = move |id, event| _ = outbox.send(scheduler::Message::Event(id, event));
    let connections = connections::Connections::new(config, tell);
    thread::spawn(move || Box::leak(Box::new(connections)).accept_from(&listener));
    scheduler::Scheduler::new(config, events).run(&inbox)
}
