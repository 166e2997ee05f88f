//! Cuts a snapshot's files into chunks, such that the same bytes give the same chunks wherever they lie.
//!
//! A GPU image is cut between its tiles. Any other file is cut after a page whose checksum has a certain
//! form, so a page that comes or goes in CRIU's images changes only one chunk.

use crate::{
    record::{Chunk, Hash, MAX_CHUNK},
    repository::in_parallel,
};
use anyhow::{Context, Result};
use gpuckpt_host::OpenFolder;
use gpuckpt_image::{EXTENSION, PAGE, Reader};
use parking_lot::Mutex;
use rustix::fs::FileType;
use std::{
    collections::BTreeMap,
    fs::File,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::FileExt},
    path::Path,
};

const MIN_CHUNK: usize = 256 << 10;
/// One page in this many ends a chunk.
const PAGES_PER_CUT: u32 = 192;
/// Small tiles share a chunk with the others in such a range of device addresses.
const WINDOW: u64 = 2 << 20;
/// What one thread cuts. Each of these costs one cut that does not depend on the bytes.
const SECTION: u64 = 256 << 20;

/// The open files of a snapshot's folder, by their paths in it.
pub(crate) type Files = BTreeMap<String, File>;

/// It follows no link, with which the server's user could have root store another file.
pub(crate) fn open(folder: &Path) -> Result<Files> {
    let (top, mut files) = (OpenFolder::open_to_read(folder)?, Files::new());
    let kind = |folder: &OpenFolder, name: &Path| {
        folder.stat(name).map(|it| FileType::from_raw_mode(it.st_mode))
    };
    for name in top.names()? {
        if kind(&top, name.as_ref())?.is_file() {
            files.insert(name.display().to_string(), top.file(&name)?);
        } else if kind(&top, name.as_ref())?.is_dir() && name != "lost+found" {
            let part = top.folder(&name)?;
            for inner in part.names()? {
                if kind(&part, inner.as_ref())?.is_file() {
                    files.insert(
                        format!("{}/{}", name.display(), inner.display()),
                        part.file(&inner)?,
                    );
                }
            }
        }
    }
    Ok(files)
}

/// Reads every byte, and returns each file's chunks.
pub(crate) fn cut(files: &Files) -> Result<BTreeMap<String, Vec<Chunk>>> {
    let mut jobs = Vec::new();
    for (path, file) in files {
        let len = file.metadata()?.len();
        let is_image = Path::new(path).extension().is_some_and(|it| it == EXTENSION);
        let mut starts =
            if is_image { tile_starts(file).with_context(|| path.clone())? } else { Vec::new() };
        // What follows the last tile is the index.
        let rest = starts.pop().unwrap_or(0);
        let tiles = starts.len();
        starts.extend((rest..len).step_by(SECTION as usize).chain([len]));
        let ranges = starts.windows(2).enumerate();
        jobs.extend(ranges.map(|(place, ends)| (path, ends[0]..ends[1], place < tiles)));
    }
    let found = Mutex::new(BTreeMap::new());
    in_parallel(gpuckpt_host::cores(), jobs, |(path, range, is_one_chunk)| {
        let chunks =
            cut_range(&files[path], range.clone(), is_one_chunk).with_context(|| path.clone())?;
        found.lock().insert((path, range.start), chunks);
        Ok(())
    })?;
    let mut all = BTreeMap::from_iter(files.keys().map(|path| (path.clone(), Vec::new())));
    for ((path, _), chunks) in found.into_inner() {
        all.entry(path.clone()).or_default().extend(chunks);
    }
    Ok(all)
}

/// Where the header, each window's tiles and the index start.
fn tile_starts(file: &File) -> Result<Vec<u64>> {
    let index =
        Reader::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref())?.contents.index;
    let mut tiles = Vec::from_iter(index.stored());
    tiles.dedup_by_key(|tile| tile.address / WINDOW);
    let offsets = tiles.iter().map(|tile| tile.offset).chain([index.image_bytes()]);
    Ok([0].into_iter().chain(offsets.map(|offset| (PAGE + offset) as u64)).collect())
}

fn cut_range(file: &File, mut range: Range<u64>, is_one_chunk: bool) -> Result<Vec<Chunk>> {
    let (mut chunks, mut bytes) = (Vec::new(), Vec::new());
    while !range.is_empty() {
        let known = bytes.len();
        bytes.resize(MAX_CHUNK.min(range.end - range.start) as usize, 0);
        file.read_exact_at(&mut bytes[known..], range.start + known as u64)?;
        let len = if is_one_chunk { bytes.len() } else { first_cut(&bytes) };
        chunks.push((Hash::of(&bytes[..len]), len as u32));
        bytes.drain(..len);
        range.start += len as u64;
    }
    Ok(chunks)
}

fn first_cut(bytes: &[u8]) -> usize {
    let mut pages = bytes.chunks_exact(PAGE).zip(1..).skip(MIN_CHUNK / PAGE);
    let last = pages.find(|(page, _)| crc32fast::hash(page).is_multiple_of(PAGES_PER_CUT));
    last.map_or(bytes.len(), |(_, count)| count * PAGE)
}
