//! Who else could have changed a snapshot. Whoever can change CRIU's images decides what runs as root.

use crate::{Folder, Manifest};
use gpuckpt_host::{OpenFolder, Writer};
use std::path::PathBuf;

/// Says who, other than root and the caller, can change which part of a snapshot.
///
/// The server's own user has its GPU images, whose bytes only ever reach that user's processes.
pub fn other_writer(folder: &Folder, manifest: &Manifest) -> Option<String> {
    let top = OpenFolder::open_to_read(&folder.0).ok()?.changeable;
    let found = top.or_else(|| writer_of(folder.manifest())).or_else(|| {
        let is_other = |(writer, path): &(Writer, PathBuf)| {
            !path.starts_with(folder.gpu()) || *writer != Writer::User(manifest.owner.0)
        };
        let parts = Folder::PARTS.map(|part| folder.0.join(part));
        let files = parts.iter().flat_map(|part| part.read_dir().into_iter().flatten().flatten());
        parts
            .iter()
            .cloned()
            .chain(files.map(|file| file.path()))
            .filter_map(writer_of)
            .find(is_other)
    });
    found.map(|(writer, path)| writer.describe(&path))
}

/// That of a file, and if it is a link, of its target too.
fn writer_of(path: PathBuf) -> Option<(Writer, PathBuf)> {
    if let Some(writer) = Writer::of(&rustix::fs::lstat(&path).ok()?) {
        return Some((writer, path));
    }
    let target = path.is_symlink().then(|| path.canonicalize().ok())??;
    OpenFolder::open_to_read(target.parent()?).ok()?.changeable.or_else(|| writer_of(target))
}
