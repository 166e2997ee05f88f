//! A server's standard streams lead out of its tree: to a terminal, a log or a supervisor. A restored
//! copy gets new ones in their place.

use crate::{Manifest, links::descriptors};
use gpuckpt_host::Target;
use rustix::{
    fs::{OFlags, fcntl_getfl, fcntl_setfl},
    stdio::{dup2_stderr, dup2_stdout, stderr, stdout},
};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::Path,
};

const TERMINALS: [&str; 3] = ["/dev/pts/", "/dev/tty", "/dev/console"];

/// One standard stream that leads out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outlet {
    pub descriptor: u8,
    /// CRIU's name for the open file.
    pub name: String,
}

impl Outlet {
    /// The names under which a restore inherits its replacement. CRIU opens an external file again and compares
    /// its size, unless it finds it under the name that it takes for its path, which lacks the first byte.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let as_path = self.name.starts_with("file[").then(|| &self.name[1..]);
        [&*self.name].into_iter().chain(as_path)
    }
}

/// Notes the root's outlets, and returns the names of those that the dump must take as external.
pub(crate) fn find(root: Target, tree: &[Target], manifest: &mut Manifest) -> Vec<String> {
    let mut externals = Vec::new();
    // One socket may serve as all three, and is then to be an output.
    for mut descriptor in [2, 1, 0] {
        let path = root.path(&format!("fd/{descriptor}"));
        let (Ok(link), Ok(file)) = (fs::read_link(&path), fs::metadata(&path)) else { continue };
        let (kind, text) = (file.file_type(), link.display().to_string());
        let is_terminal = TERMINALS.iter().any(|start| text.starts_with(start));
        manifest.terminal |= is_terminal;
        // CRIU finds a shell's terminal by itself. It gets the new one as its stdin.
        let (name, external) = if is_terminal && !manifest.shell_job {
            let name = format!("tty[{:x}:{:x}]", file.rdev(), file.dev());
            descriptor = 0;
            (name.clone(), Some(name))
        } else if kind.is_socket() {
            (text, Some(format!("unix[{}]", file.ino())))
        } else if text.starts_with("pipe:") && !has_both_ends(tree, &link) {
            (text, None)
        } else if let Some(mount) =
            foreign_mount(root, descriptor).filter(|_| text.starts_with('/'))
        {
            let name = format!("file[{mount:x}:{:x}]", file.ino());
            (name.clone(), Some(name))
        } else if kind.is_file() && file.nlink() > 0 && descriptor > 0 {
            (text.trim_start_matches('/').into(), None)
        } else {
            continue;
        };
        if manifest.outlets.iter().all(|known| known.name != name) {
            externals.extend(external);
            manifest.outlets.push(Outlet { descriptor, name });
        }
    }
    externals
}

/// The id of the mount that a descriptor's file is on, if that is not among the process's own. So it is with a
/// log that a container's runtime has opened.
fn foreign_mount(process: Target, descriptor: u8) -> Option<u32> {
    let info = fs::read_to_string(process.path(&format!("fdinfo/{descriptor}"))).ok()?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
    let mounts = fs::read(process.path("mountinfo")).ok()?;
    let is_own =
        String::from_utf8_lossy(&mounts).lines().any(|it| it.split(' ').next() == Some(id));
    let is_deleted = fs::metadata(process.path(&format!("fd/{descriptor}"))).ok()?.nlink() == 0;
    (!is_own && !is_deleted).then(|| id.parse().ok())?
}

/// Opens this process's stdout and stderr again, in the mount namespace that it has just made. CRIU could not
/// save a copy whose files are on the mounts of another. Both openings then append, so neither overwrites.
pub(crate) fn reopen_output() {
    for (stream, replace) in [(stdout(), dup2_stdout as fn(File) -> _), (stderr(), dup2_stderr)] {
        let reopen = || {
            let link = format!("/proc/self/fd/{}", stream.as_raw_fd());
            let (path, old) = (fs::read_link(&link).ok()?, fs::metadata(&link).ok()?);
            let flags = (OFlags::NOCTTY | OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
            let new = path
                .is_absolute()
                .then(|| File::options().append(true).custom_flags(flags).open(path))?
                .ok()?;
            new.metadata().ok().filter(|it| (it.dev(), it.ino()) == (old.dev(), old.ino()))?;
            let flags = fcntl_getfl(stream).ok()? | OFlags::APPEND;
            fcntl_setfl(stream, flags)
                .and_then(|()| fcntl_setfl(&new, flags))
                .and_then(|()| replace(new))
                .ok()
        };
        reopen();
    }
}

/// A descriptor's link in `/proc` has the permissions of the way that it is open.
fn has_both_ends(tree: &[Target], pipe: &Path) -> bool {
    let ends = descriptors(tree).filter(|link| link.to == pipe);
    let modes = ends
        .filter_map(|link| fs::symlink_metadata(link.path).ok())
        .map(|link| link.permissions().mode());
    modes.fold(0, |all, mode| all | mode) & 0o600 == 0o600
}
