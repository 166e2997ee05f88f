//! Starts a broker for each connection that asks for snapshots. It is a process of its own, since it makes
//! mounts, and parses what a container has written.

use crate::{Config, tally::Tally};
use gpuckpt_control::daemon::Channel;
use std::{
    io,
    os::{fd::AsFd, unix::process::CommandExt},
    process::Command,
};

/// The most brokers that one container may have.
const MAX_BROKERS: usize = 8;

/// How many each pid namespace has.
#[derive(Default)]
pub struct Brokers(Tally<u64>);

impl Brokers {
    /// Returns once the broker has ended.
    pub fn serve(&self, config: &Config, namespace: u64, channel: &Channel) -> io::Result<()> {
        let words = config.broker.as_ref().ok_or(io::Error::other(
            "the daemon keeps no snapshots; start it as root, with --repo",
        ))?;
        let run = || {
            let connection = channel.as_fd().try_clone_to_owned()?;
            Command::new("/proc/self/exe").arg0("gpuckpt").args(words).stdin(connection).status()
        };
        self.0.during(namespace, |count| match count {
            ..=MAX_BROKERS => run().map(drop),
            _ => Err(io::Error::other(format!(
                "a container may have {MAX_BROKERS} snapshots and restores under way"
            ))),
        })
    }
}
