//! Connections to the daemon. The messages are in `gpuckpt_protocol::daemon`.

use crate::{
    SocketFile,
    access::{outer_user, overflow_user},
    framing::{Versioned, encode},
    wire,
};
use gpuckpt_host::{OpenFolder, Writer};
use gpuckpt_protocol::{
    broker::Answer,
    daemon::{Call, Notice},
};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt::PeerCredentials};
use parking_lot::Mutex;
use rustix::{
    fs::{AtFlags, Mode, StatVfsMountFlags, chmodat, fstat, mkdirat, statvfs},
    io::Errno,
    process::geteuid,
};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    fs, io,
    net::Shutdown,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    time::Duration,
};

/// How long a write may take. Both ends read all the time, unless they are stopped.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the daemon may take over a question. It asks each process in turn.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const PROTECTED: &str = "protected";
const MAX_CALL: usize = 4096;
const MAX_NOTICE: usize = 64 << 20;

/// Where the daemon of `user` listens.
pub fn socket_of(folder: &Path, user: u32) -> SocketFile<'_> {
    SocketFile { folder, service: "daemon", user }
}

/// Makes the part of the runtime `folder` that containers get read-only, and returns its path. The daemon's
/// socket has a second name there, which a container's root cannot give to a daemon of its own.
pub fn make_protected_folder(folder: &Path) -> io::Result<PathBuf> {
    let (outer, path) = (OpenFolder::open(folder)?, folder.join(PROTECTED));
    let _ = mkdirat(&outer, PROTECTED, Mode::RWXU);
    let inner = outer.folder(PROTECTED)?;
    match Writer::of(&fstat(&inner)?) {
        Some(writer) => Err(io::Error::other(format!("{}; remove it", writer.describe(&path)))),
        None => Ok(chmodat(inner, ".", 0o755.into(), AtFlags::empty()).map(|()| path)?),
    }
}

/// Gives a socket that the caller listens on that second name.
pub fn protect(socket: SocketFile) -> io::Result<()> {
    let folder = make_protected_folder(socket.folder)?;
    let second = SocketFile { folder: &folder, ..socket }.path();
    let _ = fs::remove_file(&second);
    fs::hard_link(socket.path(), second)
}

/// Whether the caller is in a container that has the host's runtime `folder`, and so dials the host's daemon alone.
pub fn is_the_hosts(folder: &Path) -> bool {
    statvfs(folder.join(PROTECTED)).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY))
}

fn folder_to_dial(folder: &Path) -> PathBuf {
    if is_the_hosts(folder) { folder.join(PROTECTED) } else { folder.into() }
}

/// The sockets of the daemons that would serve the caller, root's first. One stays when its daemon ends.
fn sockets(folder: &Path) -> impl Iterator<Item = SocketFile<'_>> {
    let own = geteuid().as_raw();
    let outer = std::iter::once_with(move || outer_user(own)).flatten();
    // A process looks twice a second, and mostly finds no folder.
    let users = folder.exists().then(|| [0, own].into_iter().chain(outer));
    users.into_iter().flatten().map(|user| socket_of(folder, user)).filter(|it| it.path().exists())
}

/// Whether a daemon that would serve the caller runs, or has run.
pub fn has_been_started(folder: &Path) -> bool {
    sockets(&folder_to_dial(folder)).next().is_some()
}

/// One connection. A thread may send while another waits to receive.
pub struct Channel {
    stream: UnixStream,
    /// What has come after the latest whole line.
    unread: Mutex<Vec<u8>>,
}

impl Channel {
    /// Takes over a connection.
    pub fn new(stream: UnixStream) -> Self {
        let _ = stream.set_write_timeout(Some(WRITE_TIMEOUT));
        Self { stream, unread: Mutex::default() }
    }

    /// Connects to root's daemon, or else to the user's own.
    ///
    /// In a user namespace, root and strangers look alike. A false daemon can only delay a process there,
    /// since the process checks the credentials of each connection that it is passed.
    pub fn dial(folder: &Path) -> io::Result<Self> {
        let is_trusted =
            |user| [0, geteuid().as_raw()].contains(&user) || Some(user) == overflow_user();
        let place = folder_to_dial(folder);
        let mut channels = sockets(&place).flat_map(|it| it.connect(WRITE_TIMEOUT)).map(Self::new);
        channels.find(|it| it.peer().is_ok_and(|peer| is_trusted(peer.uid()))).ok_or_else(|| {
            let why = format!("no daemon listens in {folder:?}; start `gpuckpt daemon`");
            io::Error::new(io::ErrorKind::NotConnected, why)
        })
    }

    /// Makes a call that the daemon answers at once.
    pub fn query(folder: &Path, call: &Call) -> io::Result<Notice> {
        let channel = Self::dial(folder)?;
        channel.set_patience(Some(QUERY_TIMEOUT));
        channel.send(call, None).and_then(|()| channel.notice())
    }

    /// The process at the other end.
    pub fn peer(&self) -> io::Result<UnixCredentials> {
        Ok(getsockopt(&self.stream, PeerCredentials)?)
    }

    /// How long the other end may be silent. `None` waits for as long as it lives.
    pub fn set_patience(&self, patience: Option<Duration>) {
        let _ = self.stream.set_read_timeout(patience);
    }

    /// Sends one message.
    pub fn send(&self, body: &impl Serialize, descriptor: Option<BorrowedFd>) -> io::Result<()> {
        Ok(wire::send(&self.stream, &encode(body)?, descriptor.as_slice())?)
    }

    /// Waits for what the daemon says next.
    pub fn notice(&self) -> io::Result<Notice> {
        self.receive(MAX_NOTICE).map(|(notice, _)| notice)
    }

    /// Waits for a broker's answer, and the descriptor that comes with it.
    pub fn answer(&self) -> io::Result<(Answer, Option<OwnedFd>)> {
        self.receive(MAX_NOTICE)
    }

    /// Waits for the next call or ask, and the descriptor that comes with it.
    pub fn call<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        self.receive(MAX_CALL)
    }

    pub(crate) fn receive<T: DeserializeOwned>(
        &self,
        limit: usize,
    ) -> io::Result<(T, Option<OwnedFd>)> {
        let (mut unread, mut descriptors) = (self.unread.lock(), Vec::new());
        let mut searched = 0;
        loop {
            if let Some(end) = unread[searched..].iter().position(|&byte| byte == b'\n') {
                let line = Vec::from_iter(unread.drain(..=searched + end));
                return Ok((
                    serde_json::from_slice::<Versioned<T>>(&line)?.body,
                    descriptors.pop(),
                ));
            }
            searched = unread.len();
            match wire::receive(&self.stream, &mut unread, &mut descriptors) {
                _ if searched > limit => return Err(io::Error::other("the message is too long")),
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Ends the connection, also for a thread that waits on it and for a forked child that has it.
    pub fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.hang_up();
    }
}
