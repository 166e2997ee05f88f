//! The files in `/dev/shm` that a tree uses, such as the semaphores of Python's multiprocessing.
//!
//! CRIU expects to find them at the restore. It also needs the extra links that it has made at the
//! dump, and removes those as it goes, so by itself it could restore such a tree only once.

use crate::{Folder, links::links};
use gpuckpt_control::Target;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::Path,
};

pub(crate) const SHM: &str = "/dev/shm";
const CRIUS_LINK: &str = "link_remap.";

/// One such file. Its bytes are in the snapshot, under its place in the list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SharedFile {
    pub names: Vec<String>,
    mode: u32,
    owner: (u32, u32),
}

/// Waits for other dumps and restores, since CRIU's links have the same names in each.
pub(crate) fn take_turn() -> Option<File> {
    File::open(SHM).and_then(|folder| folder.lock().map(|()| folder)).ok()
}

/// The inodes in `/dev/shm` that a process has open or mapped.
fn used_by(process: Target) -> impl Iterator<Item = u64> {
    let all = links(process, "fd").chain(links(process, "map_files"));
    let shared = all.filter(|link| link.to.starts_with(SHM));
    shared.filter_map(|link| fs::metadata(link.path).ok()).map(|file| file.ino())
}

/// Those that the `tree` uses.
pub(crate) fn find(tree: &[Target]) -> Vec<SharedFile> {
    let used = BTreeSet::from_iter(tree.iter().copied().flat_map(used_by));
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(SHM).into_iter().flatten().flatten() {
        if let (Ok(file), Ok(name)) = (entry.metadata(), entry.file_name().into_string())
            && file.is_file()
            && used.contains(&file.ino())
        {
            let new = SharedFile {
                names: Vec::new(),
                mode: file.mode() & 0o777,
                owner: (file.uid(), file.gid()),
            };
            files.entry(file.ino()).or_insert(new).names.push(name);
        }
    }
    files.into_values().collect()
}

/// Copies them into the snapshot, while their tree is frozen.
pub(crate) fn save(files: &[SharedFile], folder: &Folder) -> io::Result<()> {
    for (place, file) in files.iter().enumerate() {
        copy(&Path::new(SHM).join(&file.names[0]), &folder.shm().join(place.to_string()))?
            .sync_all()?;
    }
    Ok(())
}

/// Puts them back, in the place of any with the same names.
pub(crate) fn restore(files: &[SharedFile], folder: &Folder) -> io::Result<()> {
    for (place, file) in files.iter().enumerate() {
        let paths = Vec::from_iter(file.names.iter().map(|name| Path::new(SHM).join(name)));
        paths.iter().for_each(|path| _ = fs::remove_file(path));
        let Some((first, links)) = paths.split_first() else { continue };
        let copy = copy(&folder.shm().join(place.to_string()), first)?;
        fchown(&copy, Some(file.owner.0), Some(file.owner.1))?;
        copy.set_permissions(Permissions::from_mode(file.mode & 0o777))?;
        links.iter().try_for_each(|link| fs::hard_link(first, link))?;
    }
    Ok(())
}

/// Removes CRIU's links. One that stays makes later dumps on this host fail.
pub(crate) fn remove_links(files: &[SharedFile]) {
    let links =
        files.iter().flat_map(|file| &file.names).filter(|name| name.starts_with(CRIUS_LINK));
    links.for_each(|name| _ = fs::remove_file(Path::new(SHM).join(name)));
}

fn copy(from: &Path, to: &Path) -> io::Result<File> {
    let mut copy = File::options().write(true).create_new(true).mode(0o600).open(to)?;
    let no_link = rustix::fs::OFlags::NOFOLLOW.bits().cast_signed();
    io::copy(&mut File::options().read(true).custom_flags(no_link).open(from)?, &mut copy)
        .map(|_| copy)
}
