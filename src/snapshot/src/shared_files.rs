//! The files in `/dev/shm` that a tree uses, such as the semaphores of Python's multiprocessing.
//!
//! CRIU expects to find them at the restore. It also needs the extra links that it has made at the
//! dump, and removes those as it goes, so by itself it could restore such a tree only once.

use crate::{Folder, links::links};
use gpuckpt_host::{OpenFolder, Target};
use rustix::fs::{AtFlags, linkat, makedev};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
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

/// A file's device and inode. A process may see another `/dev/shm`, whose inodes have the same numbers.
type FileId = (u64, u64);

/// The files in `/dev/shm` that a process has open or mapped.
fn used_by(process: Target) -> impl Iterator<Item = FileId> {
    let open = links(process, "fd").filter(|link| link.to.starts_with(SHM));
    let open = open.filter_map(|link| fs::metadata(link.path).ok()).map(|it| (it.dev(), it.ino()));
    // To follow a link in `map_files` takes a capability.
    let maps = fs::read(process.path("maps")).unwrap_or_default();
    open.chain(Vec::from_iter(String::from_utf8_lossy(&maps).lines().filter_map(mapped_file)))
}

/// A line of `maps` reads `RANGE MODE OFFSET MAJOR:MINOR INODE PATH`.
fn mapped_file(line: &str) -> Option<FileId> {
    let mut words = line.split_whitespace().skip(3);
    let ((major, minor), inode) = (words.next()?.split_once(':')?, words.next()?.parse().ok()?);
    let [major, minor] = [major, minor].map(|number| u32::from_str_radix(number, 16).ok());
    words.next()?.starts_with(SHM).then_some((makedev(major?, minor?), inode))
}

/// Those that the `tree` uses.
pub(crate) fn find(tree: &[Target]) -> Vec<SharedFile> {
    find_in(Path::new(SHM), &tree.iter().copied().flat_map(used_by).collect())
}

fn find_in(folder: &Path, used: &BTreeSet<FileId>) -> Vec<SharedFile> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if let (Ok(file), Ok(name)) = (entry.metadata(), entry.file_name().into_string())
            && file.is_file()
            && used.contains(&(file.dev(), file.ino()))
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
pub(crate) fn save(files: &[SharedFile], copies: &OpenFolder) -> io::Result<()> {
    for (place, file) in files.iter().enumerate() {
        let mut copy = copies.create_file(place.to_string())?;
        io::copy(&mut OpenFolder::open(SHM.as_ref())?.file(&file.names[0])?, &mut copy)?;
        copy.sync_all()?;
    }
    Ok(())
}

/// Puts them back, in the place of any with the same names.
pub(crate) fn restore(files: &[SharedFile], folder: &Folder) -> io::Result<()> {
    for (place, file) in files.iter().enumerate() {
        let Some((first, links)) = file.names.split_first() else { continue };
        let (shm, copies) =
            (OpenFolder::open(SHM.as_ref())?, OpenFolder::open_to_read(&folder.shm())?);
        let mut copy = shm.create_file(first)?;
        io::copy(&mut copies.file(place.to_string())?, &mut copy)?;
        // Until the file is its user's, nobody else can put another in its place.
        for link in links {
            let _ = shm.remove(link);
            linkat(&shm, first, &shm, link, AtFlags::empty())?;
        }
        fchown(&copy, Some(file.owner.0), Some(file.owner.1))?;
        copy.set_permissions(Permissions::from_mode(file.mode & 0o777))?;
    }
    Ok(())
}

/// Removes CRIU's links. One that stays makes later dumps on this host fail.
pub(crate) fn remove_links(files: &[SharedFile]) {
    let links =
        files.iter().flat_map(|file| &file.names).filter(|name| name.starts_with(CRIUS_LINK));
    links.for_each(|name| _ = fs::remove_file(Path::new(SHM).join(name)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs::File;

    #[test]
    fn an_inode_of_another_file_system_names_no_file_here() {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create(folder.path().join("live")).unwrap().metadata().unwrap();
        let found = |device| find_in(folder.path(), &[(device, file.ino())].into());
        assert_eq!(found(file.dev())[0].names, ["live"]);
        assert!(found(file.dev() + 1).is_empty());
    }
}
