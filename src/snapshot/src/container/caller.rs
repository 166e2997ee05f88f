//! The process that asks the broker, as the kernel shows it.

use super::{kernel, rights::Rights};
use gpuckpt_host::{Target, all_processes, locks::lock_folder};
use gpuckpt_protocol::Failure;
use rustix::thread::CapabilitySet;
use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    thread,
    time::Duration,
};

/// The kinds of namespace that CRIU joins. It starts in the caller's pid namespace.
const JOINED: [&str; 6] = ["net", "ipc", "uts", "cgroup", "time", "mnt"];
/// With either of these, a container could take control of CRIU.
const TOO_STRONG: CapabilitySet = CapabilitySet::SYS_PTRACE.union(CapabilitySet::SYS_ADMIN);

/// A runtime that starts a probe has them for a moment, so such a process must be there at each of these looks.
const LOOKS: u32 = 20;
const TURN_LIMIT: Duration = Duration::from_secs(120);

/// Its namespaces and its root stay those that have been checked, whatever it does afterwards.
pub struct Caller {
    /// Its pid in the broker's namespace.
    pub process: Target,
    pub(super) rights: Rights,
    pub(super) pids: File,
    pub(super) namespaces: Vec<File>,
    pub(super) root: File,
    /// The lines of its `cgroup` file.
    pub(super) cgroups: String,
}

impl Caller {
    /// Fails unless the broker can serve it safely. The `user` and the `group` are those of its socket.
    pub fn new(process: Target, (user, group): (u32, u32)) -> Result<Self, Failure> {
        let caller = Self::look_at(process)
            .map_err(|error| Failure::refusal(format!("cannot look at the caller: {error}")))?;
        let (credentials, _turn) = (&caller.rights.credentials, caller.await_turn()?);
        match caller.obstacle() {
            Some(why) => Err(Failure::refusal(why)),
            None if (credentials.user, credentials.group) != (user, group) => {
                Err(Failure::refusal("the caller has changed its user since it connected"))
            }
            None => Ok(caller),
        }
    }

    /// Waits until no CRIU is at work in the container. Two could be led to each other's files.
    pub(super) fn await_turn(&self) -> Result<Option<File>, Failure> {
        lock_folder(format!("/proc/self/fd/{}", self.pids.as_raw_fd()).as_ref(), TURN_LIMIT)
    }

    fn look_at(process: Target) -> io::Result<Self> {
        let (start, open) = (process.start_time(), |file: &str| File::open(process.path(file)));
        let kinds = JOINED.into_iter().filter(|kind| own_namespace(kind).is_some());
        let caller = Self {
            process,
            rights: Rights::of(process)?,
            pids: open("ns/pid")?,
            namespaces: kinds.map(|kind| open(&format!("ns/{kind}"))).collect::<Result<_, _>>()?,
            root: open("root")?,
            cgroups: fs::read_to_string(process.path("cgroup"))?,
        };
        (process.start_time() == start).then_some(caller).ok_or(io::Error::other("it has ended"))
    }

    fn obstacle(&self) -> Option<&'static str> {
        let is_the_machines = |namespace: &File| {
            kernel::owner_of(namespace).is_ok_and(|it| inode(&it) == own_namespace("user"))
        };
        let is_too_strong = |process: Target| {
            ["CapBnd:", "CapPrm:"].into_iter().filter_map(|key| process.status_field(key)).any(
                |it| u64::from_str_radix(&it, 16).is_ok_and(|bits| bits & TOO_STRONG.bits() != 0),
            )
        };
        let pause = || {
            thread::sleep(Duration::from_millis(100));
            true
        };
        if inode(&self.pids) == own_namespace("pid")
            || self.namespaces.last().and_then(inode) == own_namespace("mnt")
        {
            Some(
                "the daemon keeps snapshots only for a container with pid and mount namespaces of its own; give --repo a folder or a URL, and run as root",
            )
        } else if namespace_of(self.process, "user") != own_namespace("user")
            || !self.namespaces.iter().chain([&self.pids]).all(is_the_machines)
        {
            Some(
                "the container has a user namespace, as under rootless podman, and the daemon keeps no snapshots for those; run it without one",
            )
        } else if (0..LOOKS).all(|_| self.members().any(is_too_strong) && pause()) {
            Some(
                "a process in the container may have CAP_SYS_ADMIN or CAP_SYS_PTRACE, with which it could take over the daemon's CRIU; drop both",
            )
        } else {
            None
        }
    }

    /// The processes in its pid namespace.
    fn members(&self) -> impl Iterator<Item = Target> {
        let namespace = inode(&self.pids);
        all_processes()
            .into_iter()
            .flatten()
            .filter(move |&it| namespace_of(it, "pid") == namespace)
    }

    /// The process with this pid in the container, and its descendants. They must be the caller's like.
    pub(super) fn tree_of(&self, pid: u32) -> Result<Vec<Target>, Failure> {
        let root = self.members().find(|it| it.own_name().is_ok_and(|name| name.1 == pid));
        let root = root.ok_or(Failure::refusal(format!("the container has no process {pid}")))?;
        let tree = Vec::from_iter(Target::with_descendants(&[root].into()));
        // A restored server has a time namespace, in which its clocks go on from the snapshot.
        let kinds = JOINED.iter().filter(|kind| **kind != "time").chain(&["pid", "user"]);
        let is_stranger = |process: &&Target| {
            let differs =
                |kind: &&str| namespace_of(**process, kind) != namespace_of(self.process, kind);
            process.is_alive()
                && (process.user() != Some(self.rights.credentials.user)
                    || kinds.clone().any(differs))
        };
        if let Some(stranger) = tree.iter().find(is_stranger) {
            return Err(Failure::refusal(format!(
                "process {} has another user or other namespaces than `gpuckpt run`; start that as the server's user",
                stranger.own_name().map_or(0, |name| name.1)
            )));
        }
        Ok(tree)
    }
}

fn inode(file: &File) -> Option<u64> {
    file.metadata().ok().map(|it| it.ino())
}

fn namespace_of(process: Target, kind: &str) -> Option<u64> {
    fs::metadata(process.path("ns").join(kind)).ok().map(|it| it.ino())
}

fn own_namespace(kind: &str) -> Option<u64> {
    namespace_of(Target(std::process::id()), kind)
}
