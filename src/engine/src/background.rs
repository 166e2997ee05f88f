//! Work that no command waits for.

use std::thread;

/// Takes tidying off the critical path. Without a thread, `work` is only dropped.
pub(crate) fn in_background(work: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().name("gpuckpt-tidy".into()).spawn(work);
}
