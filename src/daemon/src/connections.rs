//! Takes the daemon's connections, each on a thread, and turns them into the scheduler's events.

use crate::{
    Config,
    books::{Identity, Lease, Member},
    brokers::Brokers,
    ledger::ConnectionId,
    tally::Tally,
};
use gpuckpt_control::daemon::Channel;
use gpuckpt_host::Target;
use gpuckpt_protocol::daemon::{Call, MAX_NAME, Notice, ProcessName, Registration};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixListener,
    },
    sync::{
        Arc,
        mpsc::{self, Sender},
    },
    thread,
    time::{Duration, Instant},
};

/// How long a caller may take over its first line.
const PATIENCE: Duration = Duration::from_secs(5);
/// The most connections that one user may have.
const MAX_CONNECTIONS: usize = 2048;
/// A process's first call can overtake its registration, and after a restart it registers only within this.
pub const REGISTRATION: Duration = gpuckpt_control::REDIAL.saturating_mul(3);
const MAX_DRAIN: Duration = Duration::from_secs(3600);

/// What a connection means for the scheduler.
pub enum Event {
    Registered(Identity, Box<Member>),
    /// A `Room`, `Wake`, `WakeToEnd` or `Free` of the process with this pid.
    Asked(u32, Call, Arc<Channel>),
    Leased(Lease),
    Busy(bool),
    /// An `Overview` or `Metrics` of this user's, and where the answer goes.
    Queried(u32, Call, Sender<Notice>),
    Closed,
}

/// A registered process's user, and its link.
type Links = BTreeMap<ProcessName, (u32, Arc<Channel>)>;

pub struct Connections<F> {
    config: &'static Config,
    tell: F,
    /// They are apart from the books, since the scheduler itself reaches processes through them.
    links: Mutex<Links>,
    /// How many each user has.
    counts: Tally<u32>,
    brokers: Brokers,
}

impl<F: Fn(ConnectionId, Event) + Sync> Connections<F> {
    pub fn new(config: &'static Config, tell: F) -> Self {
        let (links, counts, brokers) = Default::default();
        Self { config, tell, links, counts, brokers }
    }

    pub fn accept_from(&'static self, listener: &UnixListener) {
        for id in 0.. {
            let accepted = listener.accept().and_then(|(stream, _)| {
                thread::Builder::new()
                    .spawn(move || self.converse(id, &Arc::new(Channel::new(stream))))
            });
            if let Err(error) = accepted {
                tracing::warn!("cannot take a connection: {error}");
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn converse(&self, id: ConnectionId, channel: &Arc<Channel>) {
        let Ok(peer) = channel.peer() else { return };
        let (pid, user) = (peer.pid().cast_unsigned(), peer.uid());
        self.counts.during(user, |count| {
            let served = if count > MAX_CONNECTIONS {
                Err(io::Error::other(format!("a user may have {MAX_CONNECTIONS} connections")))
            } else if self.config.user != 0 && ![0, self.config.user].contains(&user) {
                Err(io::Error::other("the daemon is another user's"))
            } else {
                channel.set_patience(Some(PATIENCE));
                channel.call().and_then(|(call, socket)| {
                    self.serve(id, channel, (pid, user, peer.gid()), call, socket)
                })
            };
            if let Err(error) = served {
                let _ = channel.send(&Notice::Refused(error.to_string()), None);
            }
        });
    }

    fn serve(
        &self,
        id: ConnectionId,
        channel: &Arc<Channel>,
        (pid, user, group): (u32, u32, u32),
        call: Call,
        socket: Option<OwnedFd>,
    ) -> io::Result<()> {
        match call {
            Call::Register(registration) => {
                let (name, identity) = (name_of(pid)?, identify(pid, user, &registration)?);
                let keeper_group = registration.uses_keeper.then_some(group);
                // The scheduler hears of the process before any of its calls, and can reach it by then.
                let mut links = self.links.lock();
                links.insert(name, (user, channel.clone()));
                (self.tell)(
                    id,
                    Event::Registered(identity, Box::new(Member::new(pid, keeper_group))),
                );
                drop(links);
                self.await_end(id, channel);
                self.links.lock().retain(|_, (_, link)| !Arc::ptr_eq(link, channel));
            }
            Call::Connect { process } => {
                // A container's root is root to its own processes alone.
                let (own, callers) = (name_of(std::process::id())?.0, name_of(pid)?.0);
                let link =
                    [own, process.0].contains(&callers).then(|| self.link_of(process)).flatten();
                let link = link.filter(|(owner, _)| [0, *owner].contains(&user));
                let ((_, link), socket) =
                    link.zip(socket).ok_or(io::Error::other("no such process"))?;
                link.send(&Notice::Connection(()), Some(socket.as_fd()))?;
                channel.send(&Notice::Granted(()), None)?;
            }
            Call::Room { .. } | Call::Wake | Call::WakeToEnd | Call::Free { .. } => {
                // Without an answer, the process takes the daemon to be restarting, and asks again.
                if self.link_of(name_of(pid)?).is_some() {
                    (self.tell)(id, Event::Asked(pid, call, channel.clone()));
                    self.await_end(id, channel);
                }
            }
            Call::Lease { root, drain_ms, device_map } => {
                let drain = Duration::from_millis(drain_ms).min(MAX_DRAIN);
                let lease = Lease::new(root, user, drain, device_map, channel.clone());
                (self.tell)(id, Event::Leased(lease));
                self.await_end(id, channel);
            }
            Call::Overview | Call::Metrics => {
                let (sender, answer) = mpsc::channel();
                (self.tell)(id, Event::Queried(user, call, sender));
                channel.send(&answer.recv().map_err(io::Error::other)?, None)?;
            }
            Call::Snapshots => self.brokers.serve(self.config, name_of(pid)?.0, channel)?,
            Call::Busy { .. } => return Err(io::Error::other("no lease is open")),
        }
        Ok(())
    }

    /// The connection's end withdraws what it has asked for.
    fn await_end(&self, id: ConnectionId, channel: &Channel) {
        channel.set_patience(None);
        while let Ok((Call::Busy { is_busy }, _)) = channel.call() {
            (self.tell)(id, Event::Busy(is_busy));
        }
        channel.hang_up();
        (self.tell)(id, Event::Closed);
    }

    /// Waits for a process that may be about to register.
    fn link_of(&self, process: ProcessName) -> Option<(u32, Arc<Channel>)> {
        let deadline = Instant::now() + REGISTRATION;
        loop {
            let link = self.links.lock().get(&process).cloned();
            if link.is_some() || Instant::now() >= deadline {
                return link;
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

fn name_of(pid: u32) -> io::Result<ProcessName> {
    Target(pid)
        .own_name()
        .or(Err(io::Error::other("the daemon cannot see the caller's pid namespace")))
}

/// Finds a process's workload. The launcher that it names counts only if that is among its ancestors.
fn identify(pid: u32, user: u32, registration: &Registration) -> io::Result<Identity> {
    let namespace = name_of(pid)?.0;
    let is_related = |it: &Target| {
        it.user() == Some(user) && it.own_name().is_ok_and(|name| name.0 == namespace)
    };
    let mut ancestors =
        std::iter::successors(Some(Target(pid)), |it| it.parent().filter(is_related));
    let is_launcher =
        |it: &Target| it.own_name().is_ok_and(|name| Some(name.1) == registration.launcher);
    let root = match registration.launcher {
        Some(_) => ancestors.find(is_launcher),
        None => ancestors.find(|it| it.is_top_process()),
    };
    let root = root.unwrap_or(Target(pid));
    let name = registration.name.clone().filter(|name| name.len() <= MAX_NAME);
    Ok(Identity {
        root: root.own_name()?,
        pid: root.0,
        user,
        name: name.unwrap_or_else(|| root.name()),
        sharing: registration.sharing,
    })
}
