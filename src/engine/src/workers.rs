//! Runs jobs side by side.

use crate::placement;
use parking_lot::Mutex;
use std::{convert::Infallible, thread};

/// Runs each job on a thread of its own, the caller's included, and returns an error if any did.
///
/// Jobs start in order, and where the host refuses threads the others take over. So a job may wait
/// for an earlier one, and a resume does not depend on getting a thread.
pub(crate) fn side_by_side<J: Send, E: Send>(
    jobs: Vec<J>,
    run: impl Fn(J) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let helpers = jobs.len().saturating_sub(1);
    let jobs = Mutex::new(jobs.into_iter());
    let failure = Mutex::new(None);
    let work = || {
        for job in std::iter::from_fn(|| jobs.lock().next()) {
            if let Err(error) = run(job) {
                failure.lock().get_or_insert(error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..helpers {
            let _ = thread::Builder::new().name("gpuckpt-copy".into()).spawn_scoped(scope, work);
        }
        work();
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Runs `work` on each item, on as many threads as the copies would use.
pub(crate) fn each_in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) + Sync) {
    let threads = vec![(); placement::default_streams(1).min(items.len())];
    let items = Mutex::new(items.into_iter());
    let Ok(()) = side_by_side::<(), Infallible>(threads, |()| {
        std::iter::from_fn(|| items.lock().next()).for_each(&work);
        Ok(())
    });
}

/// Takes tidying off the critical path. Without a thread, `work` is only dropped.
pub(crate) fn in_background(work: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().name("gpuckpt-tidy".into()).spawn(work);
}
