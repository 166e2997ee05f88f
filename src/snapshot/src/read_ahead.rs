//! Brings the GPU images into the page cache while CRIU works.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

const THREADS: usize = 4;
const PIECE: usize = 8 << 20;

/// Reads `files` until `is_done`. What it does not get to, the resume reads directly.
pub(crate) fn until(files: &[PathBuf], is_done: &AtomicBool) {
    let files = Vec::from_iter(files.iter().filter_map(|path| File::open(path).ok()));
    let pieces = Mutex::new(files.iter().flat_map(|file| {
        let len = file.metadata().map_or(0, |file| file.len());
        (0..len).step_by(PIECE).map(move |offset| (file, offset))
    }));
    let read = || {
        let mut buffer = vec![0; PIECE];
        let next = || pieces.lock().ok()?.next().filter(|_| !is_done.load(Relaxed));
        std::iter::from_fn(next).for_each(|(file, offset)| _ = file.read_at(&mut buffer, offset));
    };
    thread::scope(|scope| {
        (0..THREADS).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, read));
    });
}
