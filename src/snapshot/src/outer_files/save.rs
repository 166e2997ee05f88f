//! Notes the outer files while the tree is frozen, and copies those that a restore may have to put back.

use super::{OuterFile, Use, as_owner, fingerprint, noted, open, used_files};
use crate::{Folder, Manifest, criu_images::UsedFile};
use gpuckpt_host::OpenFolder;
use gpuckpt_protocol::units::Bytes;
use std::io::{self, Read};

/// The largest written file that is copied. The server waits meanwhile.
const MAX_COPY: u64 = 64 << 20;
/// How many files a warning names.
const NAMED: usize = 5;

/// A file that the server's user can no longer read is left to CRIU's own check.
pub(crate) fn save(
    folder: &Folder,
    manifest: &Manifest,
    copies: &OpenFolder,
) -> io::Result<Vec<OuterFile>> {
    let mut saved = Vec::new();
    for (used, usage) in
        used_files(folder, manifest)?.iter().filter(|(used, _)| used.kind().is_file())
    {
        let (Some(path), Ok(file)) = (used.path.to_str(), as_owner(manifest, || open(&used.path)))
        else {
            continue;
        };
        let size = used.size.map_or_else(|| file.metadata().map(|it| it.len()), Ok)?;
        let Ok(fingerprint) = fingerprint(&file, size) else { continue };
        let is_copied = *usage == Use::Library || (*usage != Use::Read && size <= MAX_COPY);
        let copy = is_copied.then(|| saved.len().to_string());
        if let Some(name) = &copy {
            let mut copy = copies.create_file(name)?;
            io::copy(&mut file.take(size), &mut copy)?;
            copy.sync_all()?;
        }
        saved.push(OuterFile { path: path.into(), size, fingerprint, copy });
    }
    Ok(saved)
}

/// Names the files whose later changes a restore cannot undo.
pub(crate) fn warnings(folder: &Folder, manifest: &Manifest) -> io::Result<Vec<String>> {
    let files = used_files(folder, manifest)?;
    let named = |is_meant: &dyn Fn(&UsedFile, Use) -> bool| {
        let mut paths = Vec::from_iter(
            files
                .iter()
                .filter(|(it, usage)| is_meant(it, *usage))
                .map(|(it, _)| format!("{:?}", it.path)),
        );
        if paths.len() > NAMED {
            let more = paths.split_off(NAMED).len();
            paths.push(format!("{more} more"));
        }
        Some(paths.join(", ")).filter(|text| !text.is_empty())
    };
    // An empty file is most likely only there to be locked.
    let updated = named(&|file, usage| usage == Use::Update && file.size != Some(0)).map(|paths| {
        format!("the server reads and writes {paths}; a restore does not undo later changes there, and is refused if a size differs")
    });
    let is_uncopied = |file: &UsedFile| noted(manifest, file).is_none_or(|it| it.copy.is_none());
    let large = named(&|file, usage| matches!(usage, Use::Write | Use::Append) && is_uncopied(file)).map(|paths| {
        format!("the snapshot has no copy of {paths}, which the server writes and which is over {} or unreadable; keep that for the restore", Bytes(MAX_COPY))
    });
    Ok(updated.into_iter().chain(large).collect())
}
