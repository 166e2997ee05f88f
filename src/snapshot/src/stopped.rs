//! Ends or continues a tree that CRIU has left stopped.

use gpuckpt_host::Target;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    thread,
    time::{Duration, Instant},
};

/// How long a killed server may take to give its memory back.
const END_LIMIT: Duration = Duration::from_secs(30);

/// Kills a tree that a snapshot has left stopped, and waits until it has gone.
pub fn end(root: Target) {
    let (tree, start) = (Vec::from_iter(Target::with_descendants(&[root].into())), Instant::now());
    signal(&tree, Signal::SIGKILL);
    while tree.iter().any(|process| process.is_alive()) && start.elapsed() < END_LIMIT {
        thread::sleep(Duration::from_millis(2));
    }
}

/// Continues a tree that a snapshot has left stopped.
pub fn go_on(root: Target) {
    signal(&Vec::from_iter(Target::with_descendants(&[root].into())), Signal::SIGCONT);
}

fn signal(tree: &[Target], signal: Signal) {
    tree.iter().for_each(|process| _ = kill(Pid::from_raw(process.0.cast_signed()), signal));
}
