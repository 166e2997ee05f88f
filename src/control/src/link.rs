//! The process's lasting connection to the daemon, over which controllers in other namespaces reach it.
//!
//! A controller makes a pair of sockets, and the daemon passes one end on. That end carries the
//! controller's own credentials, so the process serves it exactly as one that it has accepted.

use crate::daemon::Channel;
use gpuckpt_protocol::daemon::{Call, Notice, Registration};
use parking_lot::Mutex;
use std::{
    os::{
        fd::{AsFd, AsRawFd, RawFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicI32, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

/// How often a process without a daemon looks for one.
pub const REDIAL: Duration = Duration::from_millis(500);
const MAX_LINE: usize = 4096;

#[derive(Default)]
struct State {
    channel: Option<Arc<Channel>>,
    is_paused: bool,
    dialled_at: Option<Instant>,
}

/// The link, which the control socket's thread keeps up.
pub struct Link {
    folder: PathBuf,
    registration: Call,
    state: Mutex<State>,
    descriptor: AtomicI32,
}

impl Link {
    /// Dials nothing yet. `folder` is the runtime folder.
    pub fn new(folder: PathBuf, registration: Registration) -> Self {
        let registration = Call::Register(registration);
        Self { folder, registration, state: Mutex::default(), descriptor: AtomicI32::new(-1) }
    }

    /// The descriptor or -1, for a forked child, which should close it.
    pub fn take_descriptor(&self) -> RawFd {
        self.descriptor.swap(-1, SeqCst)
    }

    /// Ends the link, or lets it come back. CRIU cannot save a process that has one.
    pub fn set_paused(&self, is_paused: bool) {
        let mut state = self.state.lock();
        state.is_paused = is_paused;
        if is_paused {
            self.hang_up(&mut state);
        }
    }

    /// Whether the process is to stay away from the daemon.
    pub fn is_paused(&self) -> bool {
        self.state.lock().is_paused
    }

    /// Gives the link up without a call on its descriptor, which may be somebody else's by now.
    pub(crate) fn abandon(&self) {
        self.take_descriptor();
        std::mem::forget(self.state.lock().channel.take());
    }

    fn hang_up(&self, state: &mut State) {
        self.take_descriptor();
        state.channel.take().inspect(|channel| channel.hang_up());
    }

    /// The connection, if there is one or a daemon now answers.
    pub(crate) fn keep_up(&self) -> Option<Arc<Channel>> {
        let mut state = self.state.lock();
        let is_due = state.dialled_at.is_none_or(|at| at.elapsed() >= REDIAL);
        if state.channel.is_none() && !state.is_paused && is_due {
            state.dialled_at = Some(Instant::now());
            let channel = Channel::dial(&self.folder).ok()?;
            channel.set_patience(Some(REDIAL));
            channel.send(&self.registration, None).ok()?;
            self.descriptor.store(channel.as_fd().as_raw_fd(), SeqCst);
            state.channel = Some(Arc::new(channel));
        }
        state.channel.clone()
    }

    /// Reads from a `channel` that is ready. Anything but a connection ends the link.
    pub(crate) fn accept(&self, channel: &Channel) -> Option<UnixStream> {
        if let Ok((Notice::Connection(()), socket)) = channel.receive(MAX_LINE) {
            return socket.map(UnixStream::from);
        }
        self.hang_up(&mut self.state.lock());
        None
    }
}
