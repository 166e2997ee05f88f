//! An unprivileged container's connection to the daemon's broker, which runs CRIU for it.

use crate::{
    Folder, Manifest, cannot, driver_sockets::DriverSocket, outer_files::StandIn, shared_files,
    terminal::Terminal,
};
use gpuckpt_control::daemon::Channel;
use gpuckpt_protocol::{
    ErrorKind, Failure,
    broker::{Answer, Ask},
    daemon::{Call, Notice},
};
use std::{
    cell::Cell,
    fs::File,
    io::{self, PipeReader},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::Path,
    time::Duration,
};

/// How long the broker may wait for another that serves the same container.
const PATIENCE: Duration = Duration::from_secs(180);

/// The broker ends when this is dropped.
pub struct Broker {
    channel: Channel,
    has_met_damage: Cell<bool>,
}

/// A folder of the broker's. It lasts as long as this does, also without the broker.
pub struct Lent(OwnedFd);

impl Lent {
    /// Its path for the processes of this one's user.
    pub fn folder(&self) -> Folder {
        Folder(format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into())
    }
}

impl Broker {
    /// Fails with [`ErrorKind::NotReady`] if no daemon answers in the runtime `folder`.
    pub fn dial(folder: &Path) -> Result<Self, Failure> {
        let absent = |error: io::Error| Failure::with_kind(error.to_string(), ErrorKind::NotReady);
        let channel = Channel::dial(folder).map_err(absent)?;
        channel.set_patience(Some(PATIENCE));
        match channel
            .send(&Call::Snapshots, None)
            .and_then(|()| channel.notice())
            .map_err(absent)?
        {
            Notice::Refused(why) => Err(Failure::refusal(why)),
            _ => {
                // The broker limits each wait of its own.
                channel.set_patience(None);
                Ok(Self { channel, has_met_damage: false.into() })
            }
        }
    }

    /// Returns any answer but a failure.
    pub fn ask(&self, ask: &Ask, descriptor: Option<BorrowedFd>) -> Result<Answer, Failure> {
        self.exchange(ask, descriptor).map(|(answer, _)| answer)
    }

    /// Makes an [`Ask::Open`] or an [`Ask::Stage`].
    pub fn borrow(&self, ask: &Ask) -> Result<Lent, Failure> {
        let (_, folder) = self.exchange(ask, None)?;
        folder.map(Lent).ok_or(Failure::refusal("the daemon has lent no folder"))
    }

    /// Whether the latest failure was for a chunk that the repository has lost.
    pub fn has_met_damage(&self) -> bool {
        self.has_met_damage.get()
    }

    fn exchange(
        &self,
        ask: &Ask,
        descriptor: Option<BorrowedFd>,
    ) -> Result<(Answer, Option<OwnedFd>), Failure> {
        self.has_met_damage.set(false);
        match self.channel.send(ask, descriptor).and_then(|()| self.channel.answer()) {
            Ok((Answer::Failed { failure, is_damaged }, _)) => {
                self.has_met_damage.set(is_damaged);
                Err(failure)
            }
            Ok(answered) => Ok(answered),
            Err(error) => Err(Failure::with_kind(
                format!("the daemon has gone away: {error}"),
                ErrorKind::NotReady,
            )),
        }
    }

    /// Has the open snapshot restored. The result gives its root's exit code.
    pub(crate) fn restore(
        &self,
        (folder, manifest): (&Folder, &Manifest),
        stand_ins: &[StandIn],
        [stdout, stderr]: &[File; 2],
    ) -> Result<PipeReader, Failure> {
        let prepare = || {
            let mut files = manifest
                .driver_sockets
                .iter()
                .map(DriverSocket::renew)
                .collect::<io::Result<Vec<_>>>()?;
            for stand_in in stand_ins {
                files.push(stand_in.open(manifest)?);
            }
            let (terminal, stdin) = match manifest.terminal {
                true => Terminal::open(false).map(|(ours, theirs)| (Some(ours), theirs))?,
                false => (None, io::stdin().as_fd().try_clone_to_owned()?),
            };
            for outlet in &manifest.outlets {
                let stream = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]
                    [usize::from(outlet.descriptor.min(2))];
                for name in outlet.names() {
                    files.push((name.into(), stream.try_clone_to_owned()?));
                }
            }
            shared_files::restore(&manifest.shared_files, folder)?;
            io::Result::Ok((files, terminal, io::pipe()?))
        };
        let restored = prepare().map_err(cannot("prepare the files of", &folder.0)).and_then(
            |(files, terminal, (ending, theirs))| {
                for (name, file) in files {
                    self.ask(&Ask::Inherit { name }, Some(file.as_fd()))?;
                }
                self.ask(&Ask::Restore, Some(theirs.as_fd()))?;
                std::mem::forget(terminal.map(Terminal::relay));
                Ok(ending)
            },
        );
        shared_files::remove_links(&manifest.shared_files);
        restored
    }
}
