//! Work on other threads, beside that of the copies.

use crate::placement;
use gpuckpt_image::share_out;
use std::{convert::Infallible, thread};

/// Runs `work` on each item, on as many threads as the copies would use.
pub(crate) fn each_in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) + Sync) {
    let threads = placement::default_streams(1).min(items.len());
    let Ok(()) = share_out::<T, Infallible>(threads, items.into_iter(), |items| {
        items.for_each(&work);
        Ok(())
    });
}

/// Takes tidying off the critical path. Without a thread, `work` is only dropped.
pub(crate) fn in_background(work: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().name("gpuckpt-tidy".into()).spawn(work);
}
