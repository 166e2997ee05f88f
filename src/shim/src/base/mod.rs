//! What all parts need in order to live inside another program.

pub(crate) mod loaded_objects;
pub(crate) mod next;
pub(crate) mod ptr;
pub(crate) mod signal_name;
pub(crate) mod tally;

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

/// Keeps a panic from crossing into the application, which gets `fallback` instead.
pub fn contained<T>(fallback: T, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(fallback)
}

/// Prints one line for the user, whatever the log level.
pub fn say(line: impl std::fmt::Display) {
    let _ = rustix::io::write(rustix::stdio::stderr(), format!("gpuckpt: {line}\n").as_bytes());
}

/// Starts a thread that takes none of the application's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    gpuckpt_host::with_signals_blocked(|| thread::Builder::new().name(name.into()).spawn(work))
        .map(drop)
}
