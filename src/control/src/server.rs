//! The process's end of the socket: one request and one reply for each connection, and after a
//! `join` its steps.
//!
//! One thread polls every connection and answers `status` itself, so that neither a stalled client
//! nor a running command delays that. Other requests get a thread each.

use crate::{
    Link, REDIAL, VERSION,
    access::{Access, Verdict},
    framing::{SILENCE, Versioned, encode},
    listener::Listener,
    wire,
};
use gpuckpt_protocol::{Failure, Reply, Request, Step, units::plain};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
};
use serde::de::DeserializeOwned;
use std::{
    any::Any,
    collections::VecDeque,
    io::{self, BufRead, BufReader, ErrorKind, Read},
    net::Shutdown,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    sync::Arc,
    thread,
    time::Duration,
};

const MAX_REQUEST: usize = 4096;
/// Beyond this many unfinished requests, the oldest is dropped.
const MAX_PENDING: usize = 64;
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// Makes room in a descriptor table that is full, for as long as the result lives.
pub type MakeRoom = fn() -> Box<dyn Any + Send + Sync>;

/// Answers a request. For `Status`, `Signal` and `StepAside` it must not wait.
pub type Handler = fn(Request, &mut Caller) -> Answer;

/// The process that has made a request.
pub struct Caller<'a> {
    /// Its pid, or 0 if it is in an outer namespace.
    pub pid: u32,
    reader: BufReader<&'a UnixStream>,
}

impl Caller<'_> {
    /// Whether it has closed the connection, and so will not learn the answer.
    pub fn has_gone(&self) -> bool {
        let mut watched = [PollFd::new(self.reader.get_ref(), PollFlags::empty())];
        poll(&mut watched, Some(&Default::default())).is_ok_and(|ready| ready > 0)
    }

    /// Sends a reply, and waits for the next step. `None` if the caller has gone or fallen silent.
    pub fn next_step(&mut self, reply: Reply) -> Option<Step> {
        send(self.reader.get_ref(), reply.into());
        loop {
            let mut line = Vec::new();
            (&mut self.reader).take(MAX_REQUEST as u64).read_until(b'\n', &mut line).ok()?;
            if line != b"\n" {
                return parse(&line).ok();
            }
        }
    }
}

/// A reply, and a descriptor to send with it.
pub struct Answer {
    /// The reply.
    pub reply: Reply,
    /// The descriptor.
    pub descriptor: Option<OwnedFd>,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self { reply, descriptor: None }
    }
}

/// The listening socket.
pub struct Server(Listener, Access, &'static Link);

struct Pending {
    stream: UnixStream,
    caller: u32,
    verdict: Verdict,
    line: Vec<u8>,
    /// It comes after the stream, and so is dropped after that is closed.
    room: Option<Box<dyn Any + Send + Sync>>,
}

impl Server {
    /// Listens on this process's name, and registers with the daemon if there is one.
    pub fn bind(link: &'static Link) -> io::Result<Self> {
        let (access, listener) = (Access::new()?, Listener::bind()?);
        link.keep_up();
        Ok(Self(listener, access, link))
    }

    /// The descriptor, which a forked child should close.
    pub fn descriptor(&self) -> RawFd {
        self.0.socket.as_raw_fd()
    }

    /// Serves until the socket breaks. The thread must have `SIGPIPE` blocked.
    pub fn serve(&mut self, handler: Handler, make_room: MakeRoom) -> io::Error {
        let mut pending = VecDeque::new();
        loop {
            let streams = pending.iter().map(|p: &Pending| PollFd::new(&p.stream, PollFlags::IN));
            let daemon = self.2.keep_up();
            let sockets =
                [self.0.socket.as_fd()].into_iter().chain(daemon.as_ref().map(|it| it.as_fd()));
            let sockets = sockets.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            let mut watched = Vec::from_iter(streams.chain(sockets));
            let _ =
                poll(&mut watched, REDIAL.try_into().ok().filter(|_| daemon.is_none()).as_ref());
            let is_ready = watched.last().is_some_and(|it| !it.revents().is_empty());
            let is_knocking = !watched[pending.len()].revents().is_empty();
            if is_knocking && let Err(error) = self.accept(&mut pending, make_room) {
                std::mem::forget(daemon);
                self.2.abandon();
                return error;
            }
            if let Some(daemon) = daemon.filter(|_| is_ready) {
                // The kernel drops a descriptor that finds the table full.
                let room = daemon.as_fd().try_clone_to_owned().is_err().then(make_room);
                pending
                    .extend(self.2.accept(&daemon).and_then(|stream| admit(stream, &self.1, room)));
            }
            pending = pending.into_iter().filter_map(|p| p.advance(handler, self)).collect();
            pending.drain(..pending.len().saturating_sub(MAX_PENDING));
        }
    }

    /// Takes a new connection. It fails only if the socket is broken.
    fn accept(&mut self, pending: &mut VecDeque<Pending>, make_room: MakeRoom) -> io::Result<()> {
        let (mut accepted, mut room) = (self.0.accept(), None);
        if accepted.as_ref().is_err_and(|error| Errno::from_io_error(error) == Some(Errno::MFILE)) {
            room = Some(make_room());
            accepted = self.0.accept();
        }
        match accepted {
            Ok(stream) => pending.extend(admit(stream, &self.1, room)),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::AGAIN) => {}
                Some(Errno::BADF | Errno::NOTSOCK | Errno::INVAL) => return Err(error),
                // Out of descriptors or memory, for now.
                _ => thread::sleep(Duration::from_millis(20)),
            },
        }
        Ok(())
    }
}

fn admit(
    stream: UnixStream,
    access: &Access,
    room: Option<Box<dyn Any + Send + Sync>>,
) -> Option<Pending> {
    stream.set_nonblocking(true).ok()?;
    let peer = getsockopt(&stream, PeerCredentials).ok()?;
    let verdict = access.judge(peer.uid());
    if verdict == Verdict::Refused {
        refuse(&stream, crate::Absence::OtherUser.to_string());
        return None;
    }
    Some(Pending { stream, caller: peer.pid().cast_unsigned(), verdict, line: Vec::new(), room })
}

impl Pending {
    /// Reads what has come. Returns the connection if its request is not complete yet.
    fn advance(
        mut self,
        handler: Handler,
        Server(listener, access, link): &mut Server,
    ) -> Option<Self> {
        let room = (MAX_REQUEST + 1 - self.line.len()) as u64;
        let read = (&self.stream).take(room).read_to_end(&mut self.line);
        let end = self.line.iter().position(|&byte| byte == b'\n');
        if end.is_none() && read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return Some(self);
        }
        let line = &self.line[..end.unwrap_or(self.line.len())];
        let key = || serde_json::from_slice::<Versioned<serde_json::Value>>(line).ok()?.key;
        if self.verdict == Verdict::NeedsTheKey && !key().is_some_and(|key| access.is_key(&key)) {
            let why =
                "in a user namespace, that also takes this release's command, which sends a key";
            refuse(&self.stream, format!("{}; {why}", crate::Absence::OtherUser));
            return None;
        }
        match parse(line) {
            // Signals are answered here too, which keeps them in order.
            Ok(request @ (Request::Status | Request::Signal { .. })) => {
                respond(&self.stream, self.caller, request, handler)
            }
            Ok(Request::StepAside) => match listener.take_name(true) {
                Ok(()) => {
                    link.set_paused(true);
                    respond(&self.stream, self.caller, Request::StepAside, handler)
                }
                Err(error) => {
                    refuse(&self.stream, format!("its socket cannot step aside: {error}"))
                }
            },
            Ok(request) => {
                if request != Request::Inspect {
                    let _ = listener.take_name(false);
                }
                dispatch(self, request, handler);
            }
            Err(message) => refuse(&self.stream, message),
        }
        None
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    if line.len() > MAX_REQUEST {
        return Err(format!("a request may have at most {MAX_REQUEST} bytes"));
    }
    let malformed = |error| plain(&format!("the request is malformed: {error}"));
    let message: Versioned<serde_json::Value> = serde_json::from_slice(line).map_err(malformed)?;
    if !(1..=VERSION).contains(&message.version) {
        return Err(format!(
            "it speaks protocol version {VERSION}, not {}; use the gpuckpt command of its release",
            message.version
        ));
    }
    serde_json::from_value(message.body).map_err(malformed)
}

fn respond(stream: &UnixStream, pid: u32, request: Request, handler: Handler) {
    send(stream, handler(request, &mut Caller { pid, reader: BufReader::new(stream) }));
    // A forked child may have the descriptor too.
    let _ = stream.shutdown(Shutdown::Both);
}

fn dispatch(Pending { stream, caller, room, .. }: Pending, request: Request, handler: Handler) {
    let _ = stream.set_nonblocking(false);
    let _ = stream.set_write_timeout(Some(WRITE_TIMEOUT));
    let _ = stream.set_read_timeout(Some(SILENCE));
    let connection = Arc::new((stream, room));
    let answer = move || respond(&connection.0, caller, request, handler);
    // Without a thread, `status` has to wait, but a resume still happens.
    if thread::Builder::new().name("gpuckpt-command".into()).spawn(answer.clone()).is_err() {
        answer();
    }
}

fn refuse(stream: &UnixStream, message: String) {
    send(stream, Reply::Error(Failure::refusal(message)).into());
}

/// A client that has gone away gets nothing.
fn send(stream: &UnixStream, answer: Answer) {
    let descriptors = Vec::from_iter(answer.descriptor.iter().map(AsFd::as_fd));
    let _ = encode(&answer.reply).map(|line| wire::send(stream, &line, &descriptors));
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{
        collection::vec,
        prelude::*,
        sample::{Index, select},
        test_runner::RngSeed,
    };

    #[test]
    fn optional_and_unknown_fields_are_accepted() {
        let request = parse(br#"{"version": 1, "command": "suspend", "later": []}"#);
        assert_eq!(request, Ok(Request::suspend(false, None)));
    }

    #[test]
    fn the_shortest_forms_are_read() {
        assert_eq!(parse(br#"{"version":1,"command":"resume"}"#), Ok(Request::resume(None)));
        let share = parse(br#"{"version":1,"command":"share","address":2,"id":3}"#);
        assert_eq!(share, Ok(Request::Share(gpuckpt_protocol::Loan { address: 2, id: 3 })));
    }

    const SAMPLES: &[&str] = &[
        r#"{"version":1,"command":"suspend","keep_context":true,"timeout_ms":500}"#,
        r#"{"version":1,"command":"join","request":{"command":"resume"},"party":[7,8]}"#,
        r#"{"version":1,"command":"restore","device_map":[["0","GPU-1"]]}"#,
        r#"{"version":1,"command":"reshare","address":0,"id":18446744073709551615}"#,
        r#"{"version":1,"step":"drain","patience_ms":1,"admit":true}"#,
        r#"{"version":1,"step":"up","to":"released","device_map":[]}"#,
    ];

    /// Whatever is accepted survives being written again, and a refusal is one line.
    fn check<T: DeserializeOwned + serde::Serialize + PartialEq + std::fmt::Debug>(line: &[u8]) {
        match parse::<T>(line) {
            Ok(message) => assert_eq!(parse(&encode(&message).unwrap()), Ok(message)),
            Err(why) => assert!(!why.is_empty() && !why.contains(char::is_control), "{why:?}"),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_messages_are_read_or_refused(
            sample in select(SAMPLES),
            edits in vec((any::<Index>(), 0..4usize, prop_oneof![
                vec(any::<u8>(), 0..3),
                select(&["\\n", "\\u001b", "9", "-", "1e999", "[", "{\"a\":", "null", "\""][..])
                    .prop_flat_map(|piece| select(&[1, 1, 1, 30, 900][..]).prop_map(|n| piece.repeat(n).into())),
            ]), 0..3),
        ) {
            let mut line = sample.as_bytes().to_vec();
            for (at, cut, new) in edits {
                let at = at.index(line.len());
                line.splice(at..line.len().min(at + cut), new);
            }
            check::<Request>(&line);
            check::<Step>(&line);
        }
    }

    #[test]
    fn each_kind_of_bad_request_is_named() {
        for (line, cause) in [
            (&br#"{"version": 2, "command": "new"}"#[..], "version 1, not 2"),
            (br#"{"version": 1, "command": "sleep"}"#, "unknown variant `sleep`"),
            (br#"{"command": "status"}"#, "missing field `version`"),
            (b"suspend", "malformed"),
            (&[b' '; 5000], "at most 4096 bytes"),
        ] {
            assert!(
                parse::<Request>(line).is_err_and(|message| message.contains(cause)),
                "{cause}"
            );
        }
    }
}
