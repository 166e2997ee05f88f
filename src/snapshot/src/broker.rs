//! An unprivileged container's connection to the daemon's broker, which runs CRIU for it.

use crate::{
    Folder, Manifest, cannot, driver_sockets::DriverSocket, outer_files::StandIn, shared_files,
    terminal::Terminal,
};
use gpuckpt_control::daemon::Channel;
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    ErrorKind, Failure,
    broker::{Answer, Ask, Dump},
    daemon::{Call, Notice},
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::{
    cell::Cell,
    fs::File,
    io::{self, PipeReader},
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::Path,
    time::{Duration, Instant},
};

/// How long the broker may wait for a CRIU that is at work in the container.
const PATIENCE: Duration = Duration::from_secs(180);

/// The broker ends when this is dropped.
pub struct Broker {
    channel: Channel,
    has_met_damage: Cell<bool>,
    has_gone: Cell<bool>,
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
        let on_the_host = |error| io::Error::other(format!("{error} on the host, with --repo"));
        let channel = Channel::dial(folder).map_err(on_the_host).map_err(absent)?;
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
                Ok(Self { channel, has_met_damage: false.into(), has_gone: false.into() })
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

    /// Whether it has ended without an answer, as when the daemon is replaced.
    pub fn has_gone(&self) -> bool {
        self.has_gone.get()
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
            Err(error) => {
                self.has_gone.set(true);
                Err(Failure::with_kind(
                    format!("the daemon has gone away: {error}"),
                    ErrorKind::NotReady,
                ))
            }
        }
    }

    /// Has a tree dumped and left stopped. CRIU has ended afterwards, whatever has become of the broker.
    pub(crate) fn dump(&self, order: Dump) -> Result<(), Failure> {
        let (ours, theirs) =
            io::pipe().map_err(|error| Failure::refusal(format!("cannot make a pipe: {error}")))?;
        let dumped = self.ask(&Ask::Dump(order), Some(theirs.as_fd()));
        drop(theirs);
        dumped.map(drop).inspect_err(|_| self.await_criu(&ours, || {}))
    }

    /// Waits until a CRIU that has outlived the broker closes the other end of the `pipe`.
    fn await_criu(&self, pipe: &PipeReader, meanwhile: impl Fn()) {
        let (start, pause) = (Instant::now(), Timespec { tv_sec: 0, tv_nsec: 100_000_000 });
        let is_open =
            || poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&pause)).unwrap_or(0) == 0;
        while self.has_gone() && is_open() && start.elapsed() < PATIENCE {
            meanwhile();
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
                let restored = self.ask(&Ask::Restore, Some(theirs.as_fd()));
                drop(theirs);
                // CRIU may finish by itself, and nobody would resume that tree.
                let end_the_tree = || crate::end(Target(manifest.pid));
                restored.inspect_err(|_| self.await_criu(&ending, end_the_tree))?;
                std::mem::forget(terminal.map(Terminal::relay));
                Ok(ending)
            },
        );
        shared_files::remove_links(&manifest.shared_files);
        restored
    }
}
