//! Keeps a keeper running for the daemon's user, and for each other user whose processes want one.
//!
//! Each is a process of that user's. So no user's bytes pass through another's context, and a fault on the
//! GPU does not end the daemon.

use crate::Config;
use gpuckpt_host::Guarded;
use gpuckpt_keeper::KeeperEndpoint;
use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    os::unix::process::CommandExt,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread,
    time::{Duration, Instant},
};

const TICK: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// All that another user's keeper gets of the daemon's environment.
const PASSED_ON: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"];

/// Each lasts while its sender does.
pub struct Keepers {
    config: &'static Config,
    running: BTreeMap<u32, Sender<()>>,
}

impl Keepers {
    pub fn new(config: &'static Config) -> Self {
        let mut keepers = Self { config, running: BTreeMap::new() };
        keepers.want(BTreeMap::new());
        keepers
    }

    /// `users` has each user's group.
    pub fn want(&mut self, mut users: BTreeMap<u32, u32>) {
        let config = self.config;
        let Some(words) = &config.keeper else { return };
        users.entry(config.user).or_default();
        self.running.retain(|user, _| users.contains_key(user));
        for (user, group) in users {
            self.running.entry(user).or_insert_with(|| {
                let (wanted, unwanted) = mpsc::channel();
                thread::spawn(move || keep_running(config, words, (user, group), &unwanted));
                wanted
            });
        }
    }
}

fn keep_running(
    config: &Config,
    words: &[OsString],
    (user, group): (u32, u32),
    unwanted: &Receiver<()>,
) {
    let is_wanted_after = |time| unwanted.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    let (endpoint, mut pause) = (KeeperEndpoint { folder: config.folder.clone(), user }, TICK);
    loop {
        let start = Instant::now();
        // The user may run one by hand.
        if endpoint.status().is_err() {
            let spawned = Guarded::spawn(words, |command| {
                if user != config.user {
                    let kept =
                        PASSED_ON.into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
                    command.env_clear().envs(kept).current_dir("/").uid(user).gid(group);
                }
                command.env("GPUCKPT_RUNTIME_DIR", &config.folder);
            });
            match spawned {
                Ok(mut keeper) => {
                    while keeper.wait_for(TICK).is_none() {
                        if !is_wanted_after(Duration::ZERO) {
                            return;
                        }
                    }
                    tracing::warn!(
                        "the keeper of user {user} has ended, and resumes go without it for now"
                    );
                }
                Err(error) => tracing::warn!("cannot start a keeper for user {user}: {error}"),
            }
        }
        pause = if start.elapsed() > LONGEST_PAUSE { TICK } else { (2 * pause).min(LONGEST_PAUSE) };
        if !is_wanted_after(pause) {
            return;
        }
    }
}
