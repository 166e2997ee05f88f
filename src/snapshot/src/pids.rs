//! Keeps a container's other processes off a server's pids, which a restore there must get back. Only a privileged
//! process could move the kernel's counter, so this uses pids up.

use rustix::thread::gettid;
use std::thread;

/// More pids than a container needs from its start to its restore.
const GAP: u32 = 1024;

fn take_one() -> Option<u32> {
    thread::Builder::new().spawn(|| gettid().as_raw_pid().cast_unsigned()).ok()?.join().ok()
}

/// Comes before a server is started.
pub fn leave_a_gap() {
    (0..GAP).for_each(|_| _ = take_one());
}

/// Comes before a tree with these `ids` is restored. Probes may have brought the counter near them.
pub(crate) fn pass_over(ids: &[u32]) {
    let Some((first, last)) = ids.iter().min().zip(ids.iter().max()) else { return };
    let near = first.saturating_sub(GAP / 4)..*last;
    let _ = near.clone().find(|_| !take_one().is_some_and(|id| near.contains(&id)));
}
