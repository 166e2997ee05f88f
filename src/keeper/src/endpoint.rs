//! Where a user's keeper listens: a socket in the runtime folder, which containers can share.

use crate::line::Line;
use gpuckpt_control::{SocketFile, outer_user};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use std::{
    io,
    os::{fd::OwnedFd, unix::net::UnixListener},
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
        self.file().path()
    }

    pub(crate) fn connect(&self) -> Result<Line, String> {
        // In a user namespace, the host's keeper for this user has the user's outer id in its name.
        let connected = self.file().connect(SILENCE).or_else(|error| {
            let outer = outer_user(self.user).map(|user| SocketFile { user, ..self.file() });
            outer.and_then(|it| it.connect(SILENCE).ok()).ok_or(error)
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
        self.file().listen(0o600).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => "this user's keeper already runs; see `gpuckpt keeper status`".into(),
            _ => format!(
                "cannot listen on {:?}: {error}; set GPUCKPT_RUNTIME_DIR to a folder that all can write to",
                self.socket()
            ),
        })
    }

    fn file(&self) -> SocketFile<'_> {
        SocketFile { folder: &self.folder, service: "keeper", user: self.user }
    }
}
