//! Work in a folder that another user may be able to change, as root often does.
//!
//! A path is resolved once, one name at a time, and all later work is relative to the open folder. So
//! that user cannot steer a write to another place by planting a link or by renaming a folder.

use gpuckpt_protocol::units::plain;
use nix::unistd::{Group, User};
use rustix::{
    fs::{
        AtFlags, CWD, Dir, FileType, Mode, OFlags, PROC_SUPER_MAGIC, Stat, chmodat, fstat, fstatfs,
        mkdirat, openat, readlinkat, renameat, statat, unlinkat,
    },
    io::Errno,
    process::geteuid,
};
use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

/// As in the kernel.
const MAX_LINKS: usize = 40;
const STEP: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Somebody other than root and the caller who can change a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    /// Its owner.
    User(u32),
    /// The members of its group.
    Group(u32),
    /// Every user.
    Anyone,
}

impl Writer {
    /// Who can change the file with this `stat`. In a sticky folder, others can only add names.
    pub fn of(stat: &Stat) -> Option<Self> {
        let (kind, mode) =
            (FileType::from_raw_mode(stat.st_mode), Mode::from_raw_mode(stat.st_mode));
        let is_sticky = kind == FileType::Directory && mode.contains(Mode::SVTX);
        if ![0, geteuid().as_raw()].contains(&stat.st_uid) {
            Some(Self::User(stat.st_uid))
        } else if kind == FileType::Symlink || is_sticky {
            None
        } else if mode.contains(Mode::WOTH) {
            Some(Self::Anyone)
        } else {
            (mode.contains(Mode::WGRP) && stat.st_gid != 0).then_some(Self::Group(stat.st_gid))
        }
    }

    /// Such as `user nobody (65534) can change "/srv"`.
    pub fn describe(self, path: &Path) -> String {
        let named = |kind, id, name: Option<String>| match name {
            Some(name) => format!("{kind} {} ({id})", plain(&name)),
            None => format!("{kind} {id}"),
        };
        let who = match self {
            Self::User(id) => {
                named("user", id, User::from_uid(id.into()).ok().flatten().map(|it| it.name))
            }
            Self::Group(id) => {
                named("group", id, Group::from_gid(id.into()).ok().flatten().map(|it| it.name))
            }
            Self::Anyone => "every user".into(),
        };
        format!("{who} can change {path:?}")
    }
}

/// A folder that stays the same, whatever becomes of its path.
pub struct OpenFolder {
    descriptor: OwnedFd,
    /// Where it was when it was opened, without links.
    path: PathBuf,
    /// The first of it, its parents and the links on the way that another user can change.
    pub changeable: Option<(Writer, PathBuf)>,
}

/// What a walk does with a link of another user's, and with a folder that is missing.
#[derive(Clone, Copy)]
enum Purpose {
    Read,
    Write { create: Option<Mode> },
}

impl OpenFolder {
    /// Opens a folder for work that changes it. Only root's links and the caller's are followed.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::walk(path, Purpose::Write { create: None })
    }

    /// As [`Self::open`], but a missing folder is made with exactly `mode`, and its parents with 0755.
    pub fn create(path: &Path, mode: u32) -> io::Result<Self> {
        Self::walk(path, Purpose::Write { create: Some(Mode::from(mode)) })
    }

    /// Opens a folder for reading, through anybody's links.
    pub fn open_to_read(path: &Path) -> io::Result<Self> {
        Self::walk(path, Purpose::Read)
    }

    fn walk(path: &Path, purpose: Purpose) -> io::Result<Self> {
        let descriptor = openat(CWD, "/", STEP, Mode::empty())?;
        let mut folder = Self { descriptor, path: "/".into(), changeable: None };
        let (mut ahead, mut links) = (names_from_last(&std::path::absolute(path)?), 0);
        while let Some(name) = ahead.pop() {
            if let Purpose::Write { create: Some(mode) } = purpose {
                folder
                    .make_if_missing(&name, if ahead.is_empty() { mode } else { 0o755.into() })?;
            }
            // Only an open of a folder has the automounter mount it.
            let open =
                |flags| openat(&folder, &name, STEP | OFlags::NOFOLLOW | flags, Mode::empty());
            let entry = open(OFlags::DIRECTORY).or_else(|_| open(OFlags::empty()))?;
            let (stat, path) = (fstat(&entry)?, folder.path.join(&name));
            let writer = Writer::of(&stat);
            folder.changeable = folder.changeable.or(writer.map(|writer| (writer, path.clone())));
            match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => (folder.descriptor, folder.path) = (entry, path),
                // Only the kernel can follow a link such as /proc/PID/root.
                FileType::Symlink if fstatfs(&entry)?.f_type == PROC_SUPER_MAGIC => {
                    let flags = STEP | OFlags::DIRECTORY;
                    folder.descriptor = openat(&folder, &name, flags, Mode::empty())?;
                    folder.path = path;
                }
                FileType::Symlink if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                FileType::Symlink if writer.is_some() && !matches!(purpose, Purpose::Read) => {
                    return Err(foreign_link(&path));
                }
                FileType::Symlink => {
                    let target = readlinkat(&entry, "", Vec::new())?;
                    ahead.extend(names_from_last(OsStr::from_bytes(target.as_bytes()).as_ref()));
                    links += 1;
                }
                _ => return Err(Errno::NOTDIR.into()),
            }
        }
        Ok(folder)
    }

    fn make_if_missing(&self, name: &OsStr, mode: Mode) -> io::Result<()> {
        match mkdirat(self, name, mode) {
            // The umask has taken bits away.
            Ok(()) => {
                self.own_folder(name).and_then(|new| Ok(chmodat(new, ".", mode, AtFlags::empty())?))
            }
            Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// The path under which a child of this process reaches the folder while it is open.
    pub fn pinned_path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.descriptor.as_raw_fd()).into()
    }

    /// The status of an entry itself, even if it is a link.
    pub fn stat(&self, name: impl AsRef<Path>) -> io::Result<Stat> {
        Ok(statat(self, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// The names of its entries, in order.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let name =
            |entry: rustix::fs::DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).into();
        let entries = Dir::new(self.as_file()?)?.map(|entry| entry.map(name));
        let mut names = entries.collect::<Result<Vec<OsString>, _>>()?;
        names.retain(|name| name != "." && name != "..");
        names.sort();
        Ok(names)
    }

    /// The folder as a file, to sync it or to lock it.
    pub fn as_file(&self) -> io::Result<File> {
        Ok(openat(self, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    /// A folder inside, which must not be a link.
    pub fn folder(&self, name: impl AsRef<Path>) -> io::Result<Self> {
        let (flags, path) = (STEP | OFlags::DIRECTORY | OFlags::NOFOLLOW, self.path.join(&name));
        let descriptor = openat(self, name.as_ref(), flags, Mode::empty())?;
        let own = Writer::of(&fstat(&descriptor)?).map(|writer| (writer, path.clone()));
        Ok(Self { descriptor, path, changeable: self.changeable.clone().or(own) })
    }

    /// Makes a new folder inside, for the caller alone.
    pub fn create_folder(&self, name: &str) -> io::Result<Self> {
        mkdirat(self, name, Mode::RWXU)?;
        self.own_folder(name.as_ref())
    }

    /// A folder that the caller has just made, unless another user has put theirs in its place.
    fn own_folder(&self, name: &OsStr) -> io::Result<Self> {
        let folder = self.folder(name)?;
        // NFS gives root's new folders to nobody, so the owner counts only where a swap is possible.
        let is_open_to_all = Mode::from_raw_mode(fstat(self)?.st_mode).contains(Mode::WOTH);
        if (self.changeable.is_some() || is_open_to_all)
            && fstat(&folder)?.st_uid != geteuid().as_raw()
        {
            return Err(io::Error::other(format!("{:?} has become another user's", folder.path)));
        }
        Ok(folder)
    }

    /// Opens a regular file inside for reading. It must not be a link.
    pub fn file(&self, name: impl AsRef<Path>) -> io::Result<File> {
        // A named pipe would otherwise wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(openat(self, name.as_ref(), flags, Mode::empty())?);
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is no regular file"))
        }
    }

    /// Makes a new file inside, for the caller alone. An entry of that name is removed, never opened.
    pub fn create_file(&self, name: impl AsRef<Path>) -> io::Result<File> {
        let _ = self.remove(&name);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat(self, name.as_ref(), flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Opens a file inside for reading and writing, or makes it. Whatever else has its name is replaced: a
    /// link, or a file that has a second name.
    pub fn update_file(&self, name: impl AsRef<Path>) -> io::Result<File> {
        let flags =
            OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let open = |more| openat(self, name.as_ref(), flags | more, Mode::RUSR | Mode::WUSR);
        let is_plain = |it: Stat| FileType::from_raw_mode(it.st_mode).is_file() && it.st_nlink == 1;
        match open(OFlags::empty()) {
            Ok(file) if is_plain(fstat(&file)?) => Ok(file.into()),
            Ok(_) | Err(Errno::LOOP) => {
                self.remove(&name).and_then(|()| Ok(open(OFlags::EXCL)?.into()))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Gives an entry another name in the same folder.
    pub fn rename(&self, old: &str, new: &str) -> io::Result<()> {
        Ok(renameat(self, old, self, new)?)
    }

    /// Removes a file, a link or an empty folder.
    pub fn remove(&self, name: impl AsRef<Path>) -> io::Result<()> {
        match unlinkat(self, name.as_ref(), AtFlags::empty()) {
            Err(Errno::ISDIR) => Ok(unlinkat(self, name.as_ref(), AtFlags::REMOVEDIR)?),
            removed => Ok(removed?),
        }
    }
}

impl AsFd for OpenFolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Opens a file that the user has named for a command's output, to append to it or else to replace
/// its contents. A new one gets `mode`. A link that another user could have planted is refused.
pub fn open_output(path: &Path, append: bool, mode: u32) -> io::Result<File> {
    let path = std::path::absolute(path)?;
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
    let folder = OpenFolder::open(parent)?;
    let is_ours = folder.changeable.is_none()
        && folder.stat(name).is_ok_and(|entry| Writer::of(&entry).is_none());
    let mut flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
    flags.set(OFlags::APPEND, append);
    flags.set(OFlags::NOFOLLOW, !is_ours);
    let file = match openat(&folder, name, flags, mode.into()) {
        Err(Errno::LOOP) if !is_ours => return Err(foreign_link(&path)),
        opened => File::from(opened?),
    };
    if folder.changeable.is_some() && fstat(&file)?.st_nlink > 1 {
        return Err(foreign_link(&path));
    }
    if !append && file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

/// The first name of an absolute path is `/`.
fn names_from_last(path: &Path) -> Vec<OsString> {
    path.components().rev().map(|name| name.as_os_str().into()).collect()
}

fn foreign_link(path: &Path) -> io::Error {
    let why = format!("{path:?} is a link that another user could have made; name its target");
    io::Error::new(io::ErrorKind::PermissionDenied, why)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        fs,
        io::Write,
        os::unix::fs::{PermissionsExt, symlink},
    };

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().permissions().mode() & 0o7777
    }

    #[test]
    fn a_new_folder_gets_its_mode_through_the_callers_own_link() {
        let top = tempfile::tempdir().unwrap();
        fs::create_dir(top.path().join("real")).unwrap();
        symlink("real/../real", top.path().join("link")).unwrap();
        let folder = OpenFolder::create(&top.path().join("link/a/b"), 0o1777).unwrap();
        assert_eq!(folder.changeable, None);
        assert_eq!(["real/a", "real/a/b"].map(|it| mode(&top.path().join(it))), [0o755, 0o1777]);
    }

    #[test]
    fn work_stays_in_a_folder_that_is_renamed_and_follows_no_link_in_it() {
        let top = tempfile::tempdir().unwrap();
        let [old, new, victim] = ["old", "new", "victim"].map(|name| top.path().join(name));
        let folder = OpenFolder::create(&old, 0o700).unwrap();
        fs::write(&victim, "kept").unwrap();
        fs::rename(&old, &new).unwrap();
        symlink(&victim, new.join("file")).unwrap();
        assert!(folder.file("file").is_err());
        folder.create_file("file").unwrap().write_all(b"written").unwrap();
        assert_eq!(fs::read(new.join("file")).unwrap(), b"written");
        assert_eq!(fs::read(victim).unwrap(), b"kept");
    }

    #[test]
    fn in_a_folder_that_anyone_can_change_no_output_goes_through_a_link() {
        let top = tempfile::tempdir().unwrap();
        let [open, victim] = ["open", "victim"].map(|name| top.path().join(name));
        let folder = OpenFolder::create(&open, 0o777).unwrap();
        assert_eq!(folder.changeable.map(|(writer, _)| writer), Some(Writer::Anyone));
        fs::write(&victim, "kept").unwrap();
        symlink(&victim, open.join("soft")).unwrap();
        fs::hard_link(&victim, open.join("hard")).unwrap();
        for name in ["soft", "hard"] {
            let refusal = open_output(&open.join(name), false, 0o600).unwrap_err();
            assert!(refusal.to_string().contains("is a link"), "{refusal}");
        }
        assert_eq!(fs::read(victim).unwrap(), b"kept");
    }
}
