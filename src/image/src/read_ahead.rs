//! Brings image files into the page cache ahead of a resume.

use crate::{disk::Disk, share_out};
use std::{
    convert::Infallible,
    fs::File,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

const THREADS: usize = 4;
const PIECE: usize = 8 << 20;

/// Reads `files` until `is_done`. What it does not get to, the resume reads directly.
pub fn read_ahead(files: &[PathBuf], is_done: &AtomicBool) {
    let open = |path| Some(Disk::new(File::open(path).ok()?, File::options().read(true)));
    let disks = Vec::from_iter(files.iter().filter_map(open));
    let pieces = disks.iter().flat_map(|disk| {
        let len = disk.cached.metadata().map_or(0, |file| file.len() as usize);
        (0..len).step_by(PIECE).map(move |start| (disk, start..len.min(start + PIECE)))
    });
    let pieces = pieces.take_while(|_| !is_done.load(Relaxed));
    let Ok(()) = share_out::<_, Infallible>(THREADS, pieces, |pieces| {
        let mut buffer = vec![0; PIECE];
        // Copying what is cached would take cores and bandwidth from the work that this runs beside.
        for (disk, range) in pieces.filter(|(disk, range)| !disk.is_cached(range.clone())) {
            let _ = disk.cached.read_at(&mut buffer, range.start as u64);
        }
        Ok(())
    });
}
