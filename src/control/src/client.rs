//! The controller's end of the socket.

use crate::{
    Absence, Answer,
    access::key_of,
    daemon::Channel,
    framing::{HEARTBEAT, Versioned, encode, encode_with_key},
    listener::SPARE,
    socket_name::{absence, socket_name},
    wire,
};
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    Failure, Inspection, Reply, Request, Shared, Status, Step, TraceEvent,
    daemon::{Call, Notice},
};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    io::Errno,
    net::{AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, socket_with},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use std::{
    fs::File,
    io,
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

/// How often a wait looks up.
const TICK: Duration = Duration::from_secs(1);
/// How long a process may take over a question that needs no work.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one phase may go without a sign of progress. The driver moves 140 GB in less.
const STALL: Duration = Duration::from_secs(300);
/// Enough for the layout of a million allocations.
const MAX_REPLY: usize = 256 << 20;

static RUNTIME_FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Has every [`Client`] ask the daemon in this runtime folder for a process in another network namespace.
pub fn reach_through_the_daemon_in(folder: PathBuf) {
    let _ = RUNTIME_FOLDER.set(folder);
}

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
    /// The process answers, and does not get on.
    #[error("{0} has made no progress for {STALL:?}; it goes on by itself, see `gpuckpt status`")]
    Stalled(String),
    /// The process ended during the request.
    #[error("it ended before it answered")]
    Ended,
    /// The socket failed, or carried something else than our protocol.
    #[error("its control socket failed: {0}")]
    Socket(#[from] io::Error),
}

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Failed(failure) => failure,
            ClientError::Ended => Self { harmed: true, ..Self::refusal(error.to_string()) },
            error => Self::refusal(error.to_string()),
        }
    }
}

/// Sends requests to one process.
#[derive(Clone, Copy)]
pub struct Client(Target, Reach);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    OwnNetwork,
    AnyNetwork,
}

impl Client {
    /// `pid` may also be the id of one of the process's threads.
    pub fn new(pid: u32) -> Self {
        Self(Target(pid).process(), Reach::OwnNetwork)
    }

    /// The same, but it enters the process's network namespace if it has the right, as root does.
    pub fn across_namespaces(pid: u32) -> Self {
        Self(Target(pid).process(), Reach::AnyNetwork)
    }

    /// The process's state.
    pub fn status(self) -> Result<Status, ClientError> {
        self.tell(&Request::Status)
    }

    /// Makes a request that needs no work, and returns the state.
    pub fn tell(self, request: &Request) -> Result<Status, ClientError> {
        self.status_from(self.query(request)?)
    }

    /// The process's state and layout.
    pub fn inspect(self) -> Result<Inspection, ClientError> {
        let Reply::Inspection(mut inspection) = self.query(&Request::Inspect)?.reply else {
            return Err(wrong_reply());
        };
        inspection.status.pid = self.0.0;
        Ok(inspection)
    }

    /// The timeline of the process's latest command.
    pub fn trace(self) -> Result<Vec<TraceEvent>, ClientError> {
        if let Reply::Trace(all) = self.query(&Request::Trace)?.reply {
            Ok(all)
        } else {
            Err(wrong_reply())
        }
    }

    /// Has the process carry out `request` by itself.
    pub fn command(self, request: &Request) -> Result<Status, ClientError> {
        // A stopped process would carry the request out whenever it is continued.
        self.status()?;
        self.status_from(self.await_work(&self.send(request)?)?)
    }

    /// Has the process join `party` in carrying out `request`, step by step.
    pub fn join(self, request: &Request, party: Vec<u32>) -> Result<Joined, ClientError> {
        let stream = self.send(&Request::Join { request: Box::new(request.clone()), party })?;
        self.status_from(self.await_work(&stream)?)?;
        let (stream, (alive, ended)) = (Arc::new(stream), mpsc::channel());
        let beating = stream.clone();
        thread::Builder::new().name("gpuckpt-beat".into()).spawn(move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ =
                    rustix::net::send(&beating, b"\n", SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
            }
        })?;
        Ok(Joined { client: self, stream, _alive: alive })
    }

    /// Makes a [`Request::Share`], which waits while the process is suspended, or a `Reshare`.
    pub fn borrow(self, request: &Request) -> Result<(Shared, OwnedFd), ClientError> {
        match self.await_work(&self.send(request)?)? {
            Answer { reply: Reply::Shared(shared), descriptor: Some(memory) } => {
                Ok((shared, memory))
            }
            _ => Err(wrong_reply()),
        }
    }

    fn status_from(self, answer: Answer) -> Result<Status, ClientError> {
        match answer.reply {
            Reply::Status(status) => Ok(Status { pid: self.0.0, ..status }),
            _ => Err(wrong_reply()),
        }
    }

    fn send(self, request: &Request) -> Result<UnixStream, ClientError> {
        let key = key_of(self.0.0).map(|key| String::from_utf8_lossy(&key).into_owned());
        let line = encode_with_key(request, key)?;
        let stream = match self.connect() {
            Err(absent @ ClientError::Absent(Absence::OtherNamespace)) => {
                self.connect_through_the_daemon().ok_or(absent)?
            }
            stream => stream?,
        };
        stream.set_read_timeout(Some(TICK))?;
        // A refusal may close the socket before we have sent. It is still there to be read.
        let _ = rustix::net::send(&stream, &line, SendFlags::NOSIGNAL);
        Ok(stream)
    }

    fn connect_through_the_daemon(self) -> Option<UnixStream> {
        let (daemon, (ours, theirs)) =
            (Channel::dial(RUNTIME_FOLDER.get()?).ok()?, UnixStream::pair().ok()?);
        ours.set_write_timeout(Some(QUERY_TIMEOUT)).ok()?;
        daemon.set_patience(Some(QUERY_TIMEOUT));
        daemon
            .send(&Call::Connect { process: self.0.own_name().ok()? }, Some(theirs.as_fd()))
            .ok()?;
        matches!(daemon.notice(), Ok(Notice::Granted(()))).then_some(ours)
    }

    fn connect(self) -> Result<UnixStream, ClientError> {
        let name = socket_name(self.0).map_err(|_| absence(self.0))?;
        let stream = UnixStream::from(self.socket()?);
        // This also bounds the wait for a place in the listener's queue.
        stream.set_write_timeout(Some(QUERY_TIMEOUT))?;
        let connect = |suffix: &str| {
            let address = SocketAddrUnix::new_abstract_name(format!("{name}{suffix}").as_bytes())?;
            rustix::io::retry_on_intr(|| rustix::net::connect(&stream, &address))
        };
        // It may change from the spare name to the usual one between two tries.
        let mut tries = ["", SPARE, ""].into_iter().map(connect);
        match tries
            .find(|tried| *tried != Err(Errno::CONNREFUSED))
            .unwrap_or(Err(Errno::CONNREFUSED))
        {
            Ok(()) => {}
            Err(Errno::AGAIN) => return Err(ClientError::Silent),
            Err(_) => return Err(absence(self.0).into()),
        }
        // Anyone can bind an abstract name.
        let listener = getsockopt(&stream, PeerCredentials).map_err(io::Error::from)?.pid();
        if listener.cast_unsigned() != self.0.0 {
            return Err(io::Error::other("another process holds its name").into());
        }
        Ok(stream)
    }

    fn socket(self) -> io::Result<OwnedFd> {
        let new =
            || socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        if self.1 == Reach::OwnNetwork || self.0.shares_network() {
            return Ok(new()?);
        }
        // A socket belongs to the network namespace of the thread that has made it.
        let over_there = || {
            let namespace = File::open(self.0.path("ns/net")).ok()?;
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
            new().ok()
        };
        let made = thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, over_there).map(|thread| thread.join())
        })?;
        // Without the right to enter, the connection fails and the caller learns why.
        Ok(made.ok().flatten().map_or_else(new, Ok)?)
    }

    fn query(self, request: &Request) -> Result<Answer, ClientError> {
        let start = Instant::now();
        let in_time = || (start.elapsed() < QUERY_TIMEOUT).then_some(()).ok_or(ClientError::Silent);
        self.await_answer(&self.send(request)?, in_time)
    }

    /// Waits for as long as the process answers `status`, and gets on with the phase that it is in.
    fn await_work(self, stream: &UnixStream) -> Result<Answer, ClientError> {
        let (mut seen, mut since) = (None, Instant::now());
        self.await_answer(stream, || {
            let Status { phase, copied_bytes, .. } = self.status()?;
            // A drain has the deadline that the command sets.
            let now = phase.filter(|phase| phase != "drain").map(|phase| (phase, copied_bytes));
            if now != seen {
                (seen, since) = (now, Instant::now());
            }
            let stalled = seen.as_ref().filter(|_| since.elapsed() > STALL);
            stalled.map_or(Ok(()), |(phase, _)| Err(ClientError::Stalled(phase.clone())))
        })
    }

    fn await_answer(
        self,
        stream: &UnixStream,
        mut may_go_on: impl FnMut() -> Result<(), ClientError>,
    ) -> Result<Answer, ClientError> {
        let (mut line, mut descriptors) = (Vec::new(), Vec::new());
        while !line.ends_with(b"\n") {
            match wire::receive(stream, &mut line, &mut descriptors) {
                _ if line.len() > MAX_REPLY => {
                    return Err(io::Error::other("the reply is too long").into());
                }
                Ok(1..) => {}
                Err(Errno::AGAIN | Errno::INTR) if self.0.is_alive() => may_go_on()?,
                _ => return Err(self.why_closed()),
            }
        }
        match serde_json::from_slice::<Versioned<Reply>>(&line).map_err(io::Error::from)?.body {
            Reply::Error(failure) => Err(failure.into()),
            reply => Ok(Answer { reply, descriptor: descriptors.pop() }),
        }
    }

    fn why_closed(self) -> ClientError {
        // A process closes its sockets a moment before it shows as ended.
        thread::sleep(Duration::from_millis(100));
        match self.0.is_alive() && self.connects() {
            true => io::Error::other("it has closed the connection").into(),
            false => ClientError::Ended,
        }
    }

    fn connects(self) -> bool {
        self.send(&Request::Status).is_ok()
    }
}

/// A process that takes steps. If this is dropped, it finishes the command by itself.
pub struct Joined {
    client: Client,
    stream: Arc<UnixStream>,
    /// Its end stops the heartbeat.
    _alive: Sender<()>,
}

impl Joined {
    /// Starts a step. A failure shows in [`Self::finish`].
    pub fn begin(&self, step: &Step) {
        let _ =
            encode(step).map(|line| rustix::net::send(&self.stream, &line, SendFlags::NOSIGNAL));
    }

    /// Waits for the step's answer.
    pub fn finish(&self) -> Result<Reply, ClientError> {
        Ok(match self.client.await_work(&self.stream)?.reply {
            Reply::Status(status) => Reply::Status(Status { pid: self.client.0.0, ..status }),
            reply => reply,
        })
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        // A forked child may have the descriptor too.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn wrong_reply() -> ClientError {
    io::Error::other("the reply is of the wrong kind").into()
}
