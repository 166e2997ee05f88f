//! A server's standard streams lead out of its tree: to a terminal, a log or a supervisor. A restored
//! copy gets new ones in their place.

use crate::{Manifest, links::descriptors};
use gpuckpt_host::Target;
use serde::{Deserialize, Serialize};
use std::{
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    path::Path,
};

const TERMINALS: [&str; 3] = ["/dev/pts/", "/dev/tty", "/dev/console"];

/// One standard stream that leads out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outlet {
    descriptor: u8,
    /// CRIU's name for the open file.
    name: String,
}

/// Notes the root's outlets, and returns CRIU's options for the dump.
pub(crate) fn find(root: Target, tree: &[Target], manifest: &mut Manifest) -> Vec<String> {
    let mut options = Vec::new();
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
        } else if kind.is_file() && file.nlink() > 0 && descriptor > 0 {
            (text.trim_start_matches('/').into(), None)
        } else {
            continue;
        };
        if manifest.outlets.iter().all(|known| known.name != name) {
            options.extend(external.map(|name| format!("--external={name}")));
            manifest.outlets.push(Outlet { descriptor, name });
        }
    }
    options
}

/// CRIU's options for a restore, which then hands on its own standard streams.
pub(crate) fn inherit(outlets: &[Outlet]) -> impl Iterator<Item = String> {
    outlets.iter().map(|outlet| format!("--inherit-fd=fd[{}]:{}", outlet.descriptor, outlet.name))
}

/// A descriptor's link in `/proc` has the permissions of the way that it is open.
fn has_both_ends(tree: &[Target], pipe: &Path) -> bool {
    let ends = descriptors(tree).filter(|link| link.to == pipe);
    let modes = ends
        .filter_map(|link| fs::symlink_metadata(link.path).ok())
        .map(|link| link.permissions().mode());
    modes.fold(0, |all, mode| all | mode) & 0o600 == 0o600
}
