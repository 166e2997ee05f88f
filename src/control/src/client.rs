//! The controller's end of the socket.

use crate::{
    Absence, Answer, Failure, Inspection, Reply, Request, Shared, Status, Target, Versioned, encode,
};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    io::Errno,
    net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg},
};
use std::{
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    time::{Duration, Instant},
};

/// How often a wait looks up.
const TICK: Duration = Duration::from_millis(100);
/// How long a process may take over a question that needs no work.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a request got no good answer.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// Nothing listens.
    #[error(transparent)]
    Absent(#[from] Absence),
    /// The process answered with a failure.
    #[error(transparent)]
    Failed(#[from] Failure),
    /// The process is there and does not answer.
    #[error("it does not answer; if it is stopped, continue it with `kill -CONT`")]
    Silent,
    /// The process ended during the request.
    #[error("it ended before it answered")]
    Ended,
    /// The socket failed, or carried something else than our protocol.
    #[error("its control socket failed: {0}")]
    Socket(#[from] io::Error),
}

/// Sends requests to one process.
pub struct Client(Target);

impl Client {
    /// `pid` may also be the id of one of the process's threads.
    pub fn new(pid: u32) -> Self {
        Self(Target(pid).process())
    }

    /// The process's state.
    pub fn status(&self) -> Result<Status, ClientError> {
        self.status_from(self.exchange(Request::Status, Some(QUERY_TIMEOUT), || ())?)
    }

    /// The process's state and layout.
    pub fn inspect(&self) -> Result<Inspection, ClientError> {
        let Reply::Inspection(mut inspection) =
            self.exchange(Request::Inspect, Some(QUERY_TIMEOUT), || ())?.reply
        else {
            return Err(wrong_reply());
        };
        inspection.status.pid = self.0.0;
        Ok(inspection)
    }

    /// Has the process carry out `request`, and calls `tick` now and then until it is done.
    pub fn command(&self, request: Request, tick: impl FnMut()) -> Result<Status, ClientError> {
        // A stopped process would carry the request out whenever it is continued.
        self.status()?;
        self.status_from(self.exchange(request, None, tick)?)
    }

    /// Borrows the allocation that an IPC handle names. This waits while the process is suspended.
    pub fn share(&self, address: u64, id: u64) -> Result<(Shared, OwnedFd), ClientError> {
        match self.exchange(Request::Share { address, id }, None, || ())? {
            Answer { reply: Reply::Shared(shared), descriptor: Some(memory) } => {
                Ok((shared, memory))
            }
            _ => Err(wrong_reply()),
        }
    }

    fn status_from(&self, answer: Answer) -> Result<Status, ClientError> {
        match answer.reply {
            Reply::Status(status) => Ok(Status { pid: self.0.0, ..status }),
            _ => Err(wrong_reply()),
        }
    }

    fn connect(&self) -> Result<UnixStream, ClientError> {
        let stream = (self.0.socket_name())
            .and_then(SocketAddr::from_abstract_name)
            .and_then(|address| UnixStream::connect_addr(&address))
            .map_err(|_| self.0.absence())?;
        // Anyone can bind an abstract name.
        let listener = getsockopt(&stream, PeerCredentials).map_err(io::Error::from)?.pid();
        if listener.cast_unsigned() != self.0.0 {
            return Err(io::Error::other("another process holds its name").into());
        }
        Ok(stream)
    }

    fn exchange(
        &self,
        request: Request,
        timeout: Option<Duration>,
        mut tick: impl FnMut(),
    ) -> Result<Answer, ClientError> {
        let stream = self.connect()?;
        // A refusal may close the socket before we have sent. It is still there to be read.
        let _ = rustix::net::send(&stream, &encode(request)?, SendFlags::NOSIGNAL);
        stream.set_read_timeout(Some(TICK))?;
        let (mut line, mut descriptor, start) = (Vec::new(), None, Instant::now());
        while !line.ends_with(b"\n") {
            match receive(&stream, &mut line, &mut descriptor) {
                Ok(1..) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) if self.0.is_alive() => tick(),
                _ => return Err(ClientError::Ended),
            }
            if timeout.is_some_and(|timeout| start.elapsed() > timeout) {
                return Err(ClientError::Silent);
            }
        }
        match serde_json::from_slice::<Versioned<Reply>>(&line).map_err(io::Error::from)?.body {
            Reply::Error(failure) => Err(failure.into()),
            reply => Ok(Answer { reply, descriptor }),
        }
    }
}

/// Adds what has come to `line`, and returns how much that was.
fn receive(
    stream: &UnixStream,
    line: &mut Vec<u8>,
    descriptor: &mut Option<OwnedFd>,
) -> Result<usize, Errno> {
    let (mut data, mut space) =
        ([0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut attachment = RecvAncillaryBuffer::new(&mut space);
    let count = recvmsg(
        stream,
        &mut [IoSliceMut::new(&mut data)],
        &mut attachment,
        RecvFlags::CMSG_CLOEXEC,
    )?
    .bytes;
    line.extend(&data[..count]);
    if let Some(RecvAncillaryMessage::ScmRights(mut received)) = attachment.drain().next() {
        *descriptor = received.next();
    }
    Ok(count)
}

fn wrong_reply() -> ClientError {
    io::Error::other("the reply is of the wrong kind").into()
}
