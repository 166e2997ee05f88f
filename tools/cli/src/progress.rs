//! The progress bar, which shows only on a terminal.

use gpuckpt_control::Client;
use gpuckpt_protocol::Status;
use indicatif::{ProgressBar, ProgressStyle};
use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

const TEMPLATE: &str = "{msg:18} {wide_bar} {binary_bytes}/{binary_total_bytes}";
const TICK: Duration = Duration::from_millis(100);

fn new_bar() -> ProgressBar {
    let style =
        ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(0).with_style(style)
}

/// Runs `work`, which says how many bytes it has done and how many there are.
pub fn show_bytes<T>(label: &'static str, work: impl FnOnce(gpuckpt_objects::Progress) -> T) -> T {
    let bar = new_bar().with_message(label);
    let result = work(&|done, all| {
        bar.set_length(all);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    result
}

/// Runs `work`, and shows how far the processes `pids` have come.
pub fn show<T>(pids: &[u32], work: impl FnOnce() -> T) -> T {
    let bar = &new_bar();
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while !bar.is_hidden() && ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                let all: Vec<Status> =
                    pids.iter().flat_map(|&pid| Client::new(pid).status()).collect();
                if let Some(phase) = all.iter().find_map(|status| status.phase.clone()) {
                    bar.set_length(all.iter().map(|status| status.tracked_bytes).sum());
                    bar.set_position(all.iter().map(|status| status.copied_bytes).sum());
                    bar.set_message(phase);
                }
            }
            bar.finish_and_clear();
        });
        let _working = working;
        work()
    })
}
