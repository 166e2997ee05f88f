//! One model's requests, and the lease under which they reach its server.
//!
//! The lease stays open between requests, so a request for a model that runs waits for nobody.

use gpuckpt_control::daemon::Channel;
use gpuckpt_protocol::daemon::{Call, Notice};
use parking_lot::{Condvar, Mutex};
use std::{path::Path, sync::Arc, thread, time::Duration};
use tokio::sync::Notify;

/// How long requests go through without a lease, before the daemon is tried again.
const WITHOUT_LEASE: Duration = Duration::from_millis(200);

/// A server that is ready.
pub(crate) struct Server {
    /// Its top process.
    pub pid: u32,
    pub port: u16,
    /// What it calls its model, if that is not the name in the file.
    pub own_name: Option<String>,
}

#[derive(Default)]
enum Lease {
    #[default]
    None,
    Asked(Arc<Channel>),
    /// With what the daemon was last told.
    Held {
        channel: Arc<Channel>,
        is_busy: bool,
    },
    Yielding(Arc<Channel>),
    /// No daemon helps, so the server has to wake by itself.
    Waived,
}

#[derive(Default)]
struct State {
    server: Option<Arc<Server>>,
    /// Why requests are refused, and do not wait for a server.
    outage: Option<String>,
    /// How often the daemon has refused a lease, and why it last did. That ends the requests that waited.
    refusals: (u64, String),
    is_closed: bool,
    lease: Lease,
    waiting: usize,
    under_way: usize,
}

impl State {
    /// Tells the daemon what a change means for the lease.
    fn update_lease(&mut self) {
        let has_requests = self.waiting + self.under_way > 0;
        match &mut self.lease {
            Lease::Asked(channel) | Lease::Held { channel, .. } | Lease::Yielding(channel)
                if self.server.is_none() =>
            {
                channel.hang_up()
            }
            Lease::Asked(channel) if self.waiting == 0 => channel.hang_up(),
            Lease::Yielding(channel) if self.under_way == 0 => channel.hang_up(),
            Lease::Held { channel, is_busy } if *is_busy != has_requests => {
                *is_busy = has_requests;
                if channel.send(&Call::Busy { is_busy: has_requests }, None).is_err() {
                    channel.hang_up();
                }
            }
            _ => {}
        }
    }
}

/// Why a request is not let through.
pub(crate) enum Refusal {
    Full(usize),
    Outage(String),
}

pub(crate) struct Queue {
    limit: usize,
    state: Mutex<State>,
    /// For the requests.
    changed: Notify,
    /// For the thread that holds the lease.
    wanted: Condvar,
}

/// A request in the queue, or past it. Dropping it ends the request.
pub(crate) struct Place {
    queue: Arc<Queue>,
    is_under_way: bool,
    /// As many as there had been when it came.
    refusals: u64,
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        *if self.is_under_way { &mut state.under_way } else { &mut state.waiting } -= 1;
        state.update_lease();
    }
}

impl Queue {
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Mutex::default(), changed: Notify::new(), wanted: Condvar::new() }
    }

    /// Waits until the server runs on its GPU.
    pub async fn enter(self: &Arc<Self>) -> Result<(Arc<Server>, Place), Refusal> {
        let mut place = None;
        loop {
            let changed = self.changed.notified();
            let server = self.try_enter(&mut place)?;
            if let Some(entered) = server.and_then(|server| Some((server, place.take()?))) {
                return Ok(entered);
            }
            changed.await;
        }
    }

    fn try_enter(
        self: &Arc<Self>,
        place: &mut Option<Place>,
    ) -> Result<Option<Arc<Server>>, Refusal> {
        let mut state = self.state.lock();
        if let Some(why) =
            state.is_closed.then(|| "gpuckpt is stopping".into()).or(state.outage.clone())
        {
            return Err(Refusal::Outage(why));
        }
        if place.as_ref().is_some_and(|place| place.refusals != state.refusals.0) {
            return Err(Refusal::Outage(state.refusals.1.clone()));
        }
        let server = state
            .server
            .clone()
            .filter(|_| matches!(state.lease, Lease::Held { .. } | Lease::Waived));
        if place.is_none() && server.is_none() && state.waiting >= self.limit {
            return Err(Refusal::Full(self.limit));
        }
        let place = place.get_or_insert_with(|| {
            state.waiting += 1;
            Place { queue: self.clone(), is_under_way: false, refusals: state.refusals.0 }
        });
        if server.is_some() {
            (state.waiting, state.under_way, place.is_under_way) =
                (state.waiting - 1, state.under_way + 1, true);
            state.update_lease();
        } else {
            self.wanted.notify_one();
        }
        Ok(server)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.update_lease();
        self.changed.notify_waiters();
        self.wanted.notify_one();
    }

    /// Without a server, requests wait for the next.
    pub fn set_server(&self, server: Option<Server>) {
        self.change(|state| (state.server, state.outage) = (server.map(Arc::new), None));
    }

    /// Refuses requests until [`Self::set_server`].
    pub fn set_outage(&self, why: String) {
        self.change(|state| state.outage = Some(why));
    }

    /// Refuses requests for good.
    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }

    /// Makes the call for a `lease` whenever requests wait, and holds it. Returns once the server has ended.
    pub fn hold_leases(&self, folder: &Path, lease: &Call) {
        loop {
            let mut state = self.state.lock();
            self.wanted
                .wait_while(&mut state, |state| state.server.is_some() && state.waiting == 0);
            if state.server.is_none() {
                return;
            }
            drop(state);
            let asked = Channel::dial(folder)
                .and_then(|channel| channel.send(lease, None).map(|()| channel));
            if asked.map(|channel| self.hold(&Arc::new(channel))).is_err() {
                self.change(|state| state.lease = Lease::Waived);
                thread::sleep(WITHOUT_LEASE);
            }
            self.change(|state| state.lease = Lease::None);
        }
    }

    /// Follows one lease to its end.
    fn hold(&self, channel: &Arc<Channel>) {
        let mut lease = Lease::Asked(channel.clone());
        loop {
            self.change(|state| state.lease = lease);
            lease = match channel.notice() {
                Ok(Notice::Granted(())) => Lease::Held { channel: channel.clone(), is_busy: true },
                Ok(Notice::Yield(())) => Lease::Yielding(channel.clone()),
                Ok(Notice::Refused(why)) => {
                    return self.change(|state| state.refusals = (state.refusals.0 + 1, why));
                }
                _ => return,
            };
        }
    }
}
