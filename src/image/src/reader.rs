//! Reads an image file from many threads, and checks every byte.

use crate::{Contents, Defect, HostBuffer, disk::Disk, format::HEADER_BYTES, share_out};
use std::{
    fs::File,
    io::{BufReader, Seek, SeekFrom},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

/// How an image file's name ends.
pub const EXTENSION: &str = "gpuckpt";
/// Enough reads in flight to keep a disk busy.
const THREADS: usize = 8;

/// An open file whose header and index are whole.
pub struct Reader {
    disk: Disk,
    /// What it holds.
    pub contents: Contents,
}

impl Reader {
    /// Opens it, and reads its header and its index.
    pub fn open(path: &Path) -> Result<Self, Defect> {
        // A named pipe would otherwise wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let metadata = Some(file.metadata()?).filter(|file| file.is_file());
        let contents = Contents::decode(metadata.ok_or(Defect::NotAnImage)?.len(), |offset| {
            (&file).seek(SeekFrom::Start(offset)).map(|_| BufReader::new(&file))
        })?;
        Ok(Self { disk: Disk::new(file, File::options().read(true)), contents })
    }

    /// Fills `bytes` with whole tiles, from `offset` in the image on.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Defect> {
        let (start, len) = (HEADER_BYTES + offset, bytes.len());
        let mut read = |file: &File| file.read_exact_at(bytes, start as u64);
        match self.disk.is_cached(start..start + len) {
            true => read(&self.disk.cached)?,
            false => self.disk.directly(read)?,
        }
        let Contents { index, checksums, .. } = &self.contents;
        let mut tiles = index.within(offset..offset + len);
        let wrong =
            tiles.find(|(place, part)| crc32fast::hash(&bytes[part.clone()]) != checksums[*place]);
        wrong.map_or(Ok(()), |(place, _)| Err(Defect::Checksum(index.tiles[place].address)))
    }

    /// Reads every tile.
    pub fn verify(&self) -> Result<(), Defect> {
        let index = &self.contents.index;
        let ranges = index.stored().map(|tile| tile.range(index.tile_size));
        share_out(THREADS, ranges, |mut ranges| {
            let mut buffer = HostBuffer::new(index.tile_size, None)?;
            (&mut ranges).try_for_each(|range| self.read(range.start, &mut buffer[..range.len()]))
        })
    }

    /// Reads the whole image into memory on the NUMA node `node`.
    pub fn load(&self, node: Option<usize>) -> Result<HostBuffer, Defect> {
        let index = &self.contents.index;
        let mut image = HostBuffer::new(index.image_bytes(), node)?;
        let parts = index.stored().scan(&mut image[..], |rest, tile| {
            Some((tile.offset, rest.split_off_mut(..tile.range(index.tile_size).len())?))
        });
        share_out(THREADS, parts, |mut parts| {
            (&mut parts).try_for_each(|(offset, part)| self.read(offset, part))
        })?;
        Ok(image)
    }
}
