//! Where a user's keeper listens: a socket in the runtime folder, which containers can share.

use crate::line::Line;
use rustix::{
    fs::{FlockOperation, Mode, OFlags, chmod, flock, open},
    io::{Errno, retry_on_intr},
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with},
    process::geteuid,
};
use serde::{Deserialize, Serialize};
use std::{
    fs, io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    time::Duration,
};

/// A keeper that is silent for this long is given up.
const SILENCE: Duration = Duration::from_secs(5);

/// One keeper.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeeperEndpoint {
    /// The runtime folder.
    pub folder: PathBuf,
    /// Its user.
    pub user: u32,
}

impl KeeperEndpoint {
    /// That of the calling user.
    pub fn own(folder: &Path) -> Self {
        Self { folder: folder.into(), user: geteuid().as_raw() }
    }

    /// The path of its socket.
    pub fn socket(&self) -> PathBuf {
        self.folder.join(self.name("sock"))
    }

    pub(crate) fn connect(&self) -> Result<Line, String> {
        let connected = self.with_socket(|path| {
            let socket =
                socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            let (stream, address) = (UnixStream::from(socket), SocketAddrUnix::new(path)?);
            // This also bounds the wait for a place in the listener's queue.
            stream.set_write_timeout(Some(SILENCE))?;
            Ok(retry_on_intr(|| connect(&stream, &address)).map(|()| stream)?)
        });
        let line =
            connected.map(|stream| Line::new(stream, "the keeper")).map_err(|error| match error
                .kind()
            {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                    format!("no keeper listens on {:?}; start `gpuckpt keeper`", self.socket())
                }
                _ => format!("cannot reach the keeper on {:?}: {error}", self.socket()),
            })?;
        line.set_patience(Some(SILENCE));
        // Anyone can write to the folder.
        let is_genuine = line.credentials().is_some_and(|peer| peer.uid() == self.user);
        is_genuine.then_some(line).ok_or_else(|| format!("{:?} is another user's", self.socket()))
    }

    /// Also returns the lock that keeps a second keeper away.
    pub(crate) fn listen(&self) -> Result<(UnixListener, OwnedFd), String> {
        let listening = || {
            gpuckpt_host::locks::make_runtime_folder(&self.folder)?;
            let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
            let lock = open(self.folder.join(self.name("lock")), flags, Mode::RUSR | Mode::WUSR)?;
            flock(&lock, FlockOperation::NonBlockingLockExclusive)?;
            self.with_socket(|path| {
                let _ = fs::remove_file(path);
                let listener = UnixListener::bind(path)?;
                chmod(path, Mode::RUSR | Mode::WUSR)?;
                Ok((listener, lock))
            })
        };
        listening().map_err(|error: io::Error| match Errno::from_io_error(&error) {
            Some(Errno::WOULDBLOCK) => "this user's keeper already runs; see `gpuckpt keeper status`".into(),
            _ => format!(
                "cannot listen on {:?}: {error}; set GPUCKPT_RUNTIME_DIR to a folder that all can write to",
                self.socket()
            ),
        })
    }

    fn name(&self, extension: &str) -> String {
        format!("keeper-{}.{extension}", self.user)
    }

    /// Runs `work` on a path to the socket that fits in an address, however long the folder's is.
    fn with_socket<T>(&self, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let folder = open(&self.folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        work(format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), self.name("sock")).as_ref())
    }
}
