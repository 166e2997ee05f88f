//! A socket in the runtime folder. Unlike an abstract name, it reaches every namespace that has the folder.

use rustix::{
    fs::{FileType, FlockOperation, Mode, OFlags, chmod, flock, fstat, open},
    io::retry_on_intr,
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with},
    process::geteuid,
};
use std::{
    fs, io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            fs::MetadataExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

/// Where one user's daemon or keeper listens. Anyone can write to the folder, so a caller must check the
/// listener's credentials.
#[derive(Clone, Copy)]
pub struct SocketFile<'a> {
    /// The runtime folder.
    pub folder: &'a Path,
    /// What listens, as the start of the file's name.
    pub service: &'static str,
    /// Whose that is.
    pub user: u32,
}

impl SocketFile<'_> {
    /// The socket's path.
    pub fn path(self) -> PathBuf {
        self.folder.join(self.name("sock"))
    }

    /// `patience` bounds each write, and the wait for a place in the listener's queue.
    pub fn connect(self, patience: Duration) -> io::Result<UnixStream> {
        self.with_short_path(|path| {
            let socket =
                socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            let (stream, address) = (UnixStream::from(socket), SocketAddrUnix::new(path)?);
            stream.set_write_timeout(Some(patience))?;
            Ok(retry_on_intr(|| connect(&stream, &address)).map(|()| stream)?)
        })
    }

    /// Also returns the lock that keeps a second listener away, which gets `WouldBlock`.
    pub fn listen(self, mode: u32) -> io::Result<(UnixListener, OwnedFd)> {
        gpuckpt_host::locks::make_runtime_folder(self.folder)?;
        let lock = self.folder.join(self.name("lock"));
        // Another user's file under this name would keep root out.
        if lock.symlink_metadata().is_ok_and(|file| file.uid() != geteuid().as_raw()) {
            fs::remove_file(&lock)?;
        }
        let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let lock = open(lock, flags, Mode::RUSR | Mode::WUSR)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive)?;
        self.with_short_path(|path| {
            let _ = fs::remove_file(path);
            let listener = UnixListener::bind(path)?;
            // A container's root can put a link in its place.
            let socket =
                open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
            if FileType::from_raw_mode(fstat(&socket)?.st_mode) != FileType::Socket {
                return Err(io::ErrorKind::AddrInUse.into());
            }
            chmod(format!("/proc/thread-self/fd/{}", socket.as_raw_fd()), Mode::from(mode))?;
            Ok((listener, lock))
        })
    }

    fn name(self, extension: &str) -> String {
        format!("{}-{}.{extension}", self.service, self.user)
    }

    /// Runs `work` on a path to the socket that fits in an address, however long the folder's is.
    fn with_short_path<T>(self, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let folder = open(self.folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        work(format!("/proc/thread-self/fd/{}/{}", folder.as_raw_fd(), self.name("sock")).as_ref())
    }
}
