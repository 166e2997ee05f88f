//! Writes an image file from many threads. It takes its name only once it is whole and on the disk.

use crate::{Contents, Index, Origin, disk::Disk, format::HEADER_BYTES};
use gpuckpt_host::is_in_memory;
use memmap2::MmapRaw;
use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};
use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

/// A file that is being written. If it is dropped unfinished, it is removed.
pub struct Writer {
    disk: Disk,
    /// The file, if it is in memory. There the kernel lets only one thread `write` at a time.
    /// With it comes, for each tile, whether that has been copied there.
    map: Option<(MmapRaw, Vec<AtomicBool>)>,
    path: PathBuf,
    partial: Partial,
    contents: Contents,
    checksums: Vec<AtomicU32>,
}

struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Writer {
    /// Takes the room for the tiles of `index`, which must lie end to end.
    pub fn create(path: &Path, origin: Origin, index: &Index) -> io::Result<Self> {
        create_folder(folder_of(path))?;
        let partial = Partial(path.with_added_extension("partial"));
        let _ = fs::remove_file(&partial.0);
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&partial.0)?;
        let contents = Contents { origin, index: index.clone(), checksums: Vec::new() };
        let is_reserved = match fallocate(&file, FallocateFlags::empty(), 0, contents.file_bytes())
        {
            Err(Errno::OPNOTSUPP | Errno::INVAL) => {
                file.set_len(contents.file_bytes()).map(|()| false)?
            }
            reserved => reserved.map(|()| true)?,
        };
        let map =
            (is_reserved && is_in_memory(path)).then(|| MmapRaw::map_raw(&file).ok()).flatten();
        let map =
            map.map(|map| (map, index.tiles.iter().map(|_| AtomicBool::new(false)).collect()));
        let checksums = index.tiles.iter().map(|_| AtomicU32::new(0)).collect();
        let disk = Disk::new(file, File::options().write(true));
        Ok(Self { disk, map, path: path.into(), partial, contents, checksums })
    }

    /// Writes whole tiles, from `offset` in the image on.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let (start, mut copied) = (HEADER_BYTES + offset, 0);
        for (place, part) in self.contents.index.within(offset..offset + bytes.len()) {
            let (at, tile) = (start + part.start, &bytes[part]);
            self.checksums[place].store(crc32fast::hash(tile), Relaxed);
            if let Some((map, is_taken)) = &self.map
                && at + tile.len() <= map.len()
                && !is_taken[place].swap(true, Relaxed)
            {
                // SAFETY: the tile's range is mapped and has its pages, and no other call gets it.
                unsafe {
                    map.as_mut_ptr().add(at).copy_from_nonoverlapping(tile.as_ptr(), tile.len())
                };
                copied += tile.len();
            }
        }
        if copied == bytes.len() {
            return Ok(());
        }
        self.disk.directly(|file| file.write_all_at(bytes, start as u64))
    }

    /// Once every tile is written: syncs the file, and puts it in the place of any earlier one.
    pub fn finish(mut self) -> io::Result<()> {
        self.contents.checksums = self.checksums.into_iter().map(AtomicU32::into_inner).collect();
        let ((header, index), file) = (self.contents.encode(), &self.disk.cached);
        file.write_all_at(&index, self.contents.file_bytes() - index.len() as u64)?;
        file.write_all_at(&header, 0)?;
        file.sync_all()?;
        fs::rename(&self.partial.0, &self.path)?;
        sync_folder(folder_of(&self.path))
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("/"))
}

/// Makes a folder and its parents, for their owner alone and so that they outlast a power cut.
fn create_folder(folder: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(folder.ancestors().take_while(|folder| !folder.exists()));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    missing.into_iter().try_for_each(|folder| sync_folder(folder_of(folder)))
}

/// Some file systems cannot sync a folder, and a folder that may not be listed cannot be opened.
fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied) => Ok(()),
        synced => synced,
    }
}
