//! Runs jobs side by side.

use parking_lot::Mutex;
use std::{convert::Infallible, thread};

/// So many copying threads keep a PCIe 5 link busy. The way out needs more of them than the way back.
pub const MAX_THREADS: usize = 15;

/// Runs each job on a thread of its own, the caller's included, and returns an error if any did.
///
/// Jobs start in order, and where the host refuses threads the others take over. So a job may wait
/// for an earlier one, and a resume does not depend on getting a thread.
pub fn side_by_side<J: Send, E: Send>(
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

/// Runs `work` on so many threads, each of which gets those of the `items` that it comes to first.
pub fn share_out<T, E: Send>(
    threads: usize,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut dyn Iterator<Item = T>) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let items = Mutex::new(items);
    side_by_side(vec![(); threads], |()| work(&mut std::iter::from_fn(|| items.lock().next())))
}

/// Runs `work` on each item, on as many threads as the copies would use.
pub fn each_in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) + Sync) {
    let threads = gpuckpt_host::cores().min(MAX_THREADS).min(items.len());
    let Ok(()) = share_out::<T, Infallible>(threads, items.into_iter(), |items| {
        items.for_each(&work);
        Ok(())
    });
}
