//! The length and the checksum of each file of a snapshot. CRIU checks none of its images, and can hang
//! on one that is cut short.

use crate::{Folder, Manifest, cannot};
use crc32fast::Hasher;
use gpuckpt_host::OpenFolder;
use gpuckpt_image::{PAGE, share_out};
use gpuckpt_protocol::Failure;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    thread,
};

/// What one thread reads at a time.
const PIECE: u64 = 16 << 20;
/// It stays in the core's cache between the read and the checksum.
const BUFFER: usize = 256 << 10;
/// An image's header, without the header's own checksum. It has that of the index, which has those of
/// the tiles, and the resume checks these as it reads.
const IMAGE_HEAD: u64 = PAGE as u64 - 4;

/// One file, as it was when the snapshot was sealed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// One of the snapshot's folders.
    pub folder: String,
    pub name: String,
    size: u64,
    /// The CRC-32 of the file, or of a GPU image's header.
    checksum: u32,
}

/// Reads the files of a snapshot that is being sealed.
pub(crate) fn list(top: &OpenFolder, manifest: &Manifest) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for part in Folder::PARTS {
        let folder = top.folder(part)?;
        let names = match part {
            Folder::GPU => manifest.images.clone(),
            _ => folder.names()?.iter().map(|name| name.display().to_string()).collect(),
        };
        for name in names {
            let file = folder.file(&name)?;
            let size = file.metadata()?.len();
            entries.push(Entry {
                folder: part.into(),
                checksum: checksum(&file, part, size)?,
                name,
                size,
            });
        }
    }
    Ok(entries)
}

/// Fails unless every file that the manifest lists is as it was written. Returns how many there are: a
/// manifest from before they were listed has none.
pub fn verify(folder: &Folder, manifest: &Manifest) -> Result<usize, Failure> {
    verify_some(folder, manifest, |_| true).map(|()| manifest.files.len())
}

/// The same for the files whose paths in the snapshot are `chosen`.
pub(crate) fn verify_some(
    folder: &Folder,
    manifest: &Manifest,
    chosen: fn(&str) -> bool,
) -> Result<(), Failure> {
    for entry in manifest.files.iter().filter(|it| chosen(&format!("{}/{}", it.folder, it.name))) {
        let path = folder.0.join(&entry.folder).join(&entry.name);
        let defect = || {
            // A named pipe would otherwise wait for a writer.
            let file = File::options()
                .read(true)
                .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
                .open(&path)?;
            let size = file.metadata()?.len();
            io::Result::Ok(if size != entry.size {
                let how = if size < entry.size { "is cut short" } else { "has grown" };
                Some(format!("it {how}, to {size} bytes from {}", entry.size))
            } else {
                (checksum(&file, &entry.folder, size)? != entry.checksum)
                    .then(|| "its checksum is wrong".to_owned())
            })
        };
        if let Some(defect) = defect().map_err(cannot("read", &path))? {
            let remedy = "copy or fetch the snapshot again, or take a new one";
            return Err(Failure::refusal(format!("{path:?} is damaged: {defect}; {remedy}")));
        }
    }
    Ok(())
}

/// Reads a large file on every core, which also fills the page cache quicker than CRIU does.
fn checksum(file: &File, folder: &str, size: u64) -> io::Result<u32> {
    let size = if folder == Folder::GPU { size.min(IMAGE_HEAD) } else { size };
    let mut pieces = vec![Hasher::new(); size.div_ceil(PIECE) as usize];
    let threads = thread::available_parallelism().map_or(1, usize::from).min(pieces.len());
    share_out(threads, (0..).step_by(PIECE as usize).zip(&mut pieces), |pieces| {
        let mut buffer = vec![0; BUFFER];
        for (start, hasher) in pieces {
            let end = size.min(start + PIECE);
            for offset in (start..end).step_by(BUFFER) {
                let bytes = &mut buffer[..BUFFER.min((end - offset) as usize)];
                file.read_exact_at(bytes, offset)?;
                hasher.update(bytes);
            }
        }
        io::Result::Ok(())
    })?;
    let mut whole = Hasher::new();
    pieces.iter().for_each(|piece| whole.combine(piece));
    Ok(whole.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_in_pieces_is_that_of_the_whole_file() {
        for len in [0, 1, PIECE, PIECE + BUFFER as u64 + 5] {
            let (file, bytes) =
                (tempfile::tempfile().unwrap(), Vec::from_iter((0..len).map(|n| (n % 251) as u8)));
            file.write_all_at(&bytes, 0).unwrap();
            assert_eq!(checksum(&file, "criu", len).unwrap(), crc32fast::hash(&bytes), "{len}");
        }
    }
}
