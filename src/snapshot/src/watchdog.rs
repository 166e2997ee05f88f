//! Ends a CRIU that hangs. How long one that works may take depends on the server and on the disk.

use gpuckpt_host::Target;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    fs, io,
    path::Path,
    process::{Child, Output},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

/// How often within the limit it looks for progress.
const LOOKS: u32 = 30;

/// Waits for `child`. `None` if it and its descendants were killed, since for `limit` they had moved no
/// byte and `images` had not grown.
pub(crate) fn wait(child: Child, images: &Path, limit: Duration) -> io::Result<Option<Output>> {
    let (root, (running, ended)) = (Target(child.id()), mpsc::channel::<()>());
    let watch = move || {
        let (mut seen, mut since) = (0, Instant::now());
        while ended.recv_timeout(limit / LOOKS) == Err(RecvTimeoutError::Timeout) {
            let tree = Target::with_descendants(&[root].into());
            let now = tree.iter().copied().map(bytes_moved).sum::<u64>() + size_of(images);
            if now != seen || tree.iter().copied().any(waits_for_a_disk) {
                (seen, since) = (now, Instant::now());
            } else if since.elapsed() >= limit {
                tree.iter()
                    .for_each(|it| _ = kill(Pid::from_raw(it.0.cast_signed()), Signal::SIGKILL));
                return true;
            }
        }
        false
    };
    thread::scope(|scope| {
        let watcher = scope.spawn(watch);
        let output = child.wait_with_output();
        drop(running);
        let has_killed = watcher.join().expect("it does not panic");
        Ok(Some(output?).filter(|_| !has_killed))
    })
}

fn bytes_moved(process: Target) -> u64 {
    let counters = fs::read_to_string(process.path("io")).unwrap_or_default();
    let bytes = |line: &str| {
        line.strip_prefix("rchar: ").or(line.strip_prefix("wchar: "))?.parse::<u64>().ok()
    };
    counters.lines().filter_map(bytes).sum()
}

/// CRIU splices pages into its images, which the counters miss.
fn size_of(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
}

/// As in a long `fsync`.
fn waits_for_a_disk(process: Target) -> bool {
    process.status_field("State:").is_some_and(|state| state.starts_with('D'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::{Command, Stdio};

    fn outcome(script: &str) -> Option<Output> {
        let child = Command::new("sh").args(["-c", script]).stdout(Stdio::piped()).spawn().unwrap();
        wait(child, "/nowhere".as_ref(), Duration::from_secs(1)).unwrap()
    }

    #[test]
    fn a_tree_that_sleeps_or_spins_is_ended_and_one_that_writes_is_not() {
        assert!(outcome("sleep 1000 & while :; do :; done").is_none());
        assert!(outcome("for n in $(seq 30); do echo; sleep 0.05; done").unwrap().status.success());
    }
}
