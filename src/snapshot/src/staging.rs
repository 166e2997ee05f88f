//! Where a snapshot waits on its way to a repository: in memory if the host has room, so that the server is
//! held up only for a copy in memory, and no byte that the repository has already touches a disk.
//!
//! It has a name, and outlives the command. A server whose command is killed has its only image there.

use crate::{Folder, cannot};
use gpuckpt_control::Client;
use gpuckpt_host::{OpenFolder, Target, all_processes, memory_limits};
use gpuckpt_protocol::{Failure, Status};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::time::{ClockId, clock_gettime};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

const SNAPSHOT: &str = "snapshot";
/// The driver's image of a context, and the buffers of the copy.
const PER_MEMBER: u64 = 1 << 30;
/// The inode of the machine's own pid namespace, from which every process is visible.
const FIRST_NAMESPACE: u64 = 0xEFFF_FFFC;
/// By how many seconds the date may have been set forward since the boot.
const CLOCK_SLACK: u64 = 3600;

/// Dropping it removes the files, unless the server needs them to resume.
pub struct Staging {
    /// Named after the pid namespace and the root, with a lock while its command runs.
    path: PathBuf,
    /// `None` once no process can need the files.
    root: Option<Target>,
    _lock: File,
}

impl Staging {
    /// The name of their folder in the cache.
    pub const FOLDER: &str = "staging";

    /// Clears away what killed commands have left in `folder`, which may hold much memory.
    pub fn sweep(folder: &Path) {
        let opened = OpenFolder::open(folder).ok().filter(|it| it.changeable.is_none());
        let Ok((namespace, _)) = Target(std::process::id()).own_name() else { return };
        for name in opened.and_then(|it| it.names().ok()).into_iter().flatten() {
            drop(Self::left_at(folder.join(name), namespace));
        }
    }

    /// Makes one in `folder`, after a sweep.
    pub fn new(folder: &Path, root: Target, members: &[Status]) -> Result<Self, Failure> {
        let opened = OpenFolder::create(folder, 0o711).map_err(cannot("use", folder))?;
        if let Some((writer, path)) = &opened.changeable {
            let why = format!("{}; name another folder with --cache", writer.describe(path));
            return Err(cannot("use", folder)(why));
        }
        let namespace = Target(std::process::id()).own_name().map_err(cannot("read", "/proc"))?.0;
        Self::sweep(folder);
        let made = tempfile::Builder::new().prefix("new-").tempdir_in(folder).and_then(|new| {
            let lock = File::open(new.path())?;
            lock.lock()?;
            lock.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o711))?;
            let name = new.path().file_name().unwrap_or_default().display().to_string();
            let path = folder.join(name.replacen("new", &format!("{namespace}-{}", root.0), 1));
            fs::rename(new.path(), &path)?;
            OpenFolder::create(&path.join(SNAPSHOT), 0o711)?;
            Ok(Self { path, root: Some(root), _lock: lock })
        });
        let staging = made.map_err(cannot("make a folder in", folder))?;
        let size = room_for_a_snapshot();
        if most_bytes(root, members) <= size {
            // The limit makes a wrong estimate fail the snapshot, and not have the kernel kill the server.
            let options = format!("size={size},huge=within_size,mode=711");
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
            // Without the right to mount, the snapshot goes to the disk.
            let _ =
                mount(Some("gpuckpt"), &staging.folder().0, Some("tmpfs"), flags, Some(&*options));
        }
        Ok(staging)
    }

    /// One whose command has ended, unless its server may live in a pid namespace that is out of sight.
    fn left_at(path: PathBuf, own_namespace: u64) -> Option<Self> {
        let mut numbers = path.file_name()?.to_str()?.split('-').map(str::parse::<u64>);
        let (namespace, root) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        let lock = File::open(&path).ok().filter(|it| it.try_lock().is_ok())?;
        let age = lock.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
        let is_from_an_earlier_boot =
            age.as_secs() > clock_gettime(ClockId::Boottime).tv_sec.cast_unsigned() + CLOCK_SLACK;
        let is_in_it = |process: Target| process.own_name().is_ok_and(|name| name.0 == namespace);
        let has_ended = || {
            own_namespace == FIRST_NAMESPACE
                && all_processes().is_ok_and(|mut all| !all.any(is_in_it))
        };
        let root = (namespace == own_namespace).then_some(Target(root as u32));
        (root.is_some() || is_from_an_earlier_boot || has_ended()).then(|| Self {
            path,
            root,
            _lock: lock,
        })
    }

    /// Removes the files of a server that is about to be killed.
    pub fn abandon(mut self) {
        self.root = None;
    }

    /// It is empty at first.
    pub fn folder(&self) -> Folder {
        Folder(self.path.join(SNAPSHOT))
    }
}

/// How much of a snapshot the caller's memory can take, with a margin for what else grows meanwhile.
pub fn room_for_a_snapshot() -> u64 {
    let available = memory_limits().iter().map(|it| it.available).min().unwrap_or(0);
    available - available / 8
}

/// Whether a process of the tree may need a file in this `folder` to resume.
pub fn has_images_in(root: Target, folder: &Path) -> bool {
    let needs_it = |process: &Target| match process.is_stopped() {
        true => true,
        false => Client::new(process.0).status().map_or(process.is_alive(), |now| {
            now.phase.is_some()
                || now.image_files.iter().any(|file| Path::new(file).starts_with(folder))
        }),
    };
    Target::with_descendants(&[root].into()).iter().filter(|it| it.is_served()).any(needs_it)
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.root.is_some_and(|root| has_images_in(root, &self.path)) {
            let _ = umount2(&self.folder().0, MntFlags::MNT_DETACH);
            let _ = fs::remove_dir_all(&self.path);
        }
    }
}

/// The size of a snapshot in which nothing is compressed or discarded.
fn most_bytes(root: Target, members: &[Status]) -> u64 {
    let kibibytes =
        |process: Target, key| process.status_field(key)?.split(' ').next()?.parse::<u64>().ok();
    let tree = Target::with_descendants(&[root].into());
    let host: u64 = tree
        .iter()
        .flat_map(|&it| ["RssAnon:", "RssShmem:"].map(|key| kibibytes(it, key)))
        .flatten()
        .sum();
    (host << 10)
        + members.iter().map(|it| it.tracked_bytes + it.driver_bytes + PER_MEMBER).sum::<u64>()
}
