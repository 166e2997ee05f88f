//! One end of a connection. The two ends speak in turn.

use crate::messages::{decode, encode};
use gpuckpt_control::wire;
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt::PeerCredentials};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::RecvFlags,
};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    net::Shutdown,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

/// Enough for the index of a million tiles.
const MAX_LINE: usize = 256 << 20;

pub(crate) struct Line {
    stream: UnixStream,
    /// What messages call the other end.
    peer: &'static str,
}

impl Line {
    pub fn new(stream: UnixStream, peer: &'static str) -> Self {
        Self { stream, peer }
    }

    pub fn credentials(&self) -> Option<UnixCredentials> {
        getsockopt(&self.stream, PeerCredentials).ok()
    }

    /// How long the other end may be silent. `None` waits for as long as it lives.
    pub fn set_patience(&self, patience: Option<Duration>) {
        let _ = (self.stream.set_read_timeout(patience), self.stream.set_write_timeout(patience));
    }

    pub fn send(&self, body: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<(), String> {
        wire::send(&self.stream, &encode(body)?, descriptors).map_err(|errno| self.explain(errno))
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>), String> {
        let (mut line, mut descriptors) = (Vec::new(), Vec::new());
        while !line.ends_with(b"\n") {
            match wire::receive(&self.stream, &mut line, &mut descriptors) {
                Ok(0) => return Err(self.explain(Errno::PIPE)),
                Ok(_) if line.len() > MAX_LINE => return Err(self.explain(Errno::MSGSIZE)),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(self.explain(errno)),
            }
        }
        Ok((decode(&line, self.peer)?, descriptors))
    }

    /// Waits until there is something to receive, or the other end has gone.
    pub fn has_news_within(&self, patience: Duration) -> bool {
        let mut watched = [PollFd::new(&self.stream, PollFlags::IN)];
        poll(&mut watched, patience.try_into().ok().as_ref()).is_ok_and(|ready| ready > 0)
    }

    /// Whether the other end has stopped waiting for an answer.
    pub fn is_given_up(&self) -> bool {
        let next = rustix::net::recv(&self.stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        next.is_ok_and(|(_, len)| len == 0)
    }

    /// Says that nothing more comes, and goes on as [`Self::discard_the_rest`].
    pub fn finish(&self) -> bool {
        let _ = self.stream.shutdown(Shutdown::Write);
        self.discard_the_rest()
    }

    /// Waits for the other end to close. Returns false if the patience has ended first.
    pub fn discard_the_rest(&self) -> bool {
        loop {
            match wire::receive(&self.stream, &mut Vec::new(), &mut Vec::new()) {
                Ok(1..) | Err(Errno::INTR) => {}
                last => return last != Err(Errno::AGAIN),
            }
        }
    }

    fn explain(&self, errno: Errno) -> String {
        match errno {
            Errno::AGAIN => format!("{} does not answer", self.peer),
            Errno::PIPE | Errno::CONNRESET => format!("{} has gone", self.peer),
            _ => format!("the connection to {} failed: {errno}", self.peer),
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        // A forked child may have the socket too, and descriptors in it would keep their memory.
        if self.stream.shutdown(Shutdown::Both).is_ok() {
            self.discard_the_rest();
        }
    }
}
