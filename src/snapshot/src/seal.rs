//! Finishes a snapshot while CRIU still holds the tree, so that a server ends only once its snapshot
//! is whole and on the disk. CRIU runs the command itself for that, as its action script.

use crate::{Folder, Manifest, checksums, outer_files, shared_files};
use gpuckpt_host::{OpenFolder, Target};
use std::{env, io, path::Path, process::Command};

/// Tells the script the tree's root. CRIU's own variable has the pid inside its namespace.
const ROOT: &str = "CRTOOLS_GPUCKPT_ROOT";
const FOLDER: &str = "CRTOOLS_GPUCKPT_FOLDER";

/// Has CRIU's `dump` run this program again for each of its actions.
pub(crate) fn arrange(dump: &mut Command, root: Target, folder: &Folder) {
    dump.arg("--action-script").arg(crate::this_program());
    dump.env(ROOT, root.0.to_string()).env(FOLDER, &folder.0);
}

/// Does the script's work, if that is what this process has been started for.
pub(crate) fn as_action_script() -> Option<io::Result<()>> {
    let (root, folder) = (env::var(ROOT).ok()?.parse().ok()?, env::var_os(FOLDER)?);
    let is_due = env::var_os("CRTOOLS_SCRIPT_ACTION")? == "post-dump";
    Some(if is_due { seal(Target(root), folder.as_ref()) } else { Ok(()) })
}

/// Notes and copies the files that a dumped `tree` uses, while that stands still.
pub(crate) fn save_files(
    tree: &[Target],
    top: &OpenFolder,
    manifest: &mut Manifest,
) -> io::Result<()> {
    manifest.shared_files = shared_files::find(tree);
    shared_files::save(&manifest.shared_files, &top.folder(Folder::SHM)?)?;
    // In a container that ends with the server, the command does not outlive the dump.
    shared_files::remove_links(&manifest.shared_files);
    manifest.outer_files =
        outer_files::save(&Folder(top.pinned_path()), manifest, &top.folder(Folder::FILES)?)?;
    Ok(())
}

fn seal(root: Target, path: &Path) -> io::Result<()> {
    let top = OpenFolder::open(path)?;
    let mut manifest = Manifest::read(top.file(Folder::DRAFT)?)?;
    let tree = Vec::from_iter(Target::with_descendants(&[root].into()));
    if root.own_name()?.0 == Target(std::process::id()).own_name()?.0 {
        manifest.ids = tree.iter().flat_map(|process| process.threads()).map(|id| id.0).collect();
    }
    save_files(&tree, &top, &mut manifest)?;
    manifest.files = checksums::list(&top, &manifest)?;
    manifest.write_draft(&top)?;
    let criu = top.folder(Folder::CRIU)?;
    criu.names()?.iter().try_for_each(|name| criu.file(name)?.sync_all())?;
    [criu, top.folder(Folder::SHM)?, top.folder(Folder::FILES)?]
        .iter()
        .try_for_each(|part| part.as_file()?.sync_all())?;
    top.rename(Folder::DRAFT, Folder::MANIFEST)?;
    [&top, &top.folder("..")?].iter().try_for_each(|folder| folder.as_file()?.sync_all())
}
