//! The links in `/proc` that show what a process has open or mapped.

use gpuckpt_host::Target;
use std::{fs, path::PathBuf};

/// One such link.
pub(crate) struct Link {
    /// Where it is. A descriptor's is named after its number.
    pub path: PathBuf,
    /// A file's path, or a name such as `socket:[12]`.
    pub to: PathBuf,
}

/// Those in one of the process's folders, `fd` or `map_files`. An ended process has none.
pub(crate) fn links(process: Target, folder: &str) -> impl Iterator<Item = Link> + use<> {
    let entries = fs::read_dir(process.path(folder)).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path());
    paths.filter_map(|path| Some(Link { to: fs::read_link(&path).ok()?, path }))
}

/// The open descriptors of these processes.
pub(crate) fn descriptors(processes: &[Target]) -> impl Iterator<Item = Link> {
    processes.iter().flat_map(|&process| links(process, "fd"))
}
