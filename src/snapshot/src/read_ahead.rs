//! Brings the GPU images into the page cache while CRIU works.

use gpuckpt_image::share_out;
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
pub(crate) fn until(files: &[PathBuf], is_done: &AtomicBool) {
    let files = Vec::from_iter(files.iter().filter_map(|path| File::open(path).ok()));
    let pieces = files.iter().flat_map(|file| {
        let len = file.metadata().map_or(0, |file| file.len());
        (0..len).step_by(PIECE).map(move |offset| (file, offset))
    });
    let pieces = pieces.take_while(|_| !is_done.load(Relaxed));
    let Ok(()) = share_out::<_, Infallible>(THREADS, pieces, |pieces| {
        let mut buffer = vec![0; PIECE];
        pieces.for_each(|(file, offset)| _ = file.read_at(&mut buffer, offset));
        Ok(())
    });
}
