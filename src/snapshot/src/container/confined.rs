//! Runs CRIU in the caller's container. `src/confine` is the part of this that runs inside CRIU.
//!
//! CRIU opens the container's paths, and a link among those can lead to what CRIU itself has open. So it has
//! nothing of the machine's open but its program and libraries, on read-only mounts, and folders without a parent.

use super::{Caller, cgroups, kernel};
use crate::{cannot, criu::Criu};
use criu_confine::{RestoreTerms, Terms};
use gpuckpt_protocol::Failure;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
};
use rustix::{
    fs::statvfs,
    io::{FdFlags, fcntl_setfd},
    mount::{MountFlags, mount_remount},
};
use std::{
    env,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::fs::{chown, symlink},
    },
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
};

const MIN_BYTES: u64 = 1 << 20;
const STDERR: &str = "stderr";

/// A file system in memory that only this process has mounted. Its pages count against whoever writes them.
pub struct Workshop {
    pub(super) path: PathBuf,
}

impl Workshop {
    /// Mounts it on an `empty` folder, in a new mount namespace. The process must have one thread.
    pub fn new(empty: &Path, plugin: &Path) -> Result<Self, Failure> {
        let make = || {
            let (none, plugins) = (None::<&str>, empty.join("plugins"));
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
            let (flags, options) =
                (MsFlags::MS_NOSUID | MsFlags::MS_NODEV, "size=90%,huge=within_size,mode=700");
            mount(Some("gpuckpt"), empty, Some("tmpfs"), flags, Some(options))?;
            fs::create_dir(&plugins)?;
            symlink(plugin, plugins.join(criu_confine::FILE))
        };
        make().map(|()| Self { path: empty.into() }).map_err(cannot("mount a tmpfs on", empty))
    }

    /// A write past the limit fails, where one past the container's own would have a process killed.
    pub(super) fn limit_to(&self, bytes: u64) -> io::Result<()> {
        let disk = statvfs(&self.path)?;
        // A size of 0 would mean no limit.
        let size = format!("size={}", bytes.clamp(MIN_BYTES, disk.f_blocks * disk.f_frsize));
        Ok(mount_remount(&self.path, MountFlags::NOSUID | MountFlags::NODEV, size)?)
    }
}

/// One run of CRIU, from its arguments to its end.
pub(super) struct Confined<'a> {
    caller: &'a Caller,
    criu: Criu,
    pub command: Command,
    pub work: tempfile::TempDir,
    /// What CRIU inherits.
    passed: Vec<OwnedFd>,
}

impl<'a> Confined<'a> {
    /// The folder of the `images` must be a detached mount.
    pub fn new(
        (caller, workshop): (&'a Caller, &Workshop),
        action: &str,
        images: OwnedFd,
        saves_tcp: bool,
    ) -> Result<Self, Failure> {
        let (criu, credentials) = (Criu::find()?, &caller.rights.credentials);
        let prepare = || {
            let work = tempfile::tempdir_in(&workshop.path)?;
            chown(&work, Some(credentials.user), Some(credentials.group))?;
            let passed = [images, kernel::detach(work.path(), true)?];
            let [images, inner] =
                passed.each_ref().map(|it| format!("/proc/self/fd/{}", it.as_raw_fd()));
            let mut command = criu.command(action, images.as_ref(), saves_tcp, inner.as_ref());
            command.arg("--libdir").arg(workshop.path.join("plugins"));
            command.args(["--no-default-config", "--network-lock=skip"]);
            // The daemon's variables may hold the keys of its bucket.
            command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
            let stderr = File::create_new(work.path().join(STDERR))?;
            command.stdout(stderr.try_clone()?).stderr(stderr);
            kernel::with_own_proc(&mut command);
            io::Result::Ok((command, work, passed.into()))
        };
        let (command, work, passed) =
            prepare().map_err(cannot("prepare CRIU in", &workshop.path))?;
        Ok(Self { caller, criu, command, work, passed })
    }

    /// Has CRIU inherit a copy, and returns its number.
    pub fn pass(&mut self, descriptor: impl AsFd) -> io::Result<RawFd> {
        self.passed.push(descriptor.as_fd().try_clone_to_owned()?);
        Ok(self.passed[self.passed.len() - 1].as_raw_fd())
    }

    /// `images` is where a dump's progress shows.
    pub fn run(&mut self, images: &Path, restore: Option<RestoreTerms>) -> Result<(), Failure> {
        let _turn = self.caller.await_turn()?;
        let child = self.spawn(restore);
        self.passed.clear();
        self.criu.finish(child, images, self.work.path(), Some(STDERR))
    }

    fn spawn(&mut self, restore: Option<RestoreTerms>) -> io::Result<Child> {
        let (caller, work) = (self.caller, self.passed[1].try_clone()?);
        let procs = cgroups::open_procs(&caller.cgroups)?;
        let terms = Terms {
            cgroups: procs.iter().map(|it| self.pass(it)).collect::<io::Result<_>>()?,
            namespaces: caller
                .namespaces
                .iter()
                .map(|it| self.pass(it))
                .collect::<io::Result<_>>()?,
            root: self.pass(&caller.root)?,
            work: self.pass(work)?,
            credentials: caller.rights.credentials.clone(),
            restore,
        };
        self.command.env(Terms::VARIABLE, serde_json::to_string(&terms)?);
        self.passed.iter().try_for_each(|it| fcntl_setfd(it, FdFlags::empty()))?;
        // Only this thread and its child are then in those namespaces.
        let spawn = || {
            unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
            setns(&caller.pids, CloneFlags::CLONE_NEWPID)?;
            self.command.spawn()
        };
        thread::scope(|scope| scope.spawn(spawn).join()).expect("it does not panic")
    }
}
