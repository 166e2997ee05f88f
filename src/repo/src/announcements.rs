//! Says that a snapshot of a name is being taken, so that a job's replacement does not start from an older one.
//!
//! An announcement is a claim on no chunks, with the name's hash in its key. It is renewed often, since a
//! machine that is taken away in mid-snapshot leaves its announcement behind.

use crate::{
    Repository,
    claims::{CLAIMS, Claim, Purpose, Text},
    record::{MAX_RECORD, short_hash},
};
use anyhow::{Result, ensure};
use std::{
    collections::{BTreeMap, BTreeSet},
    thread,
    time::{Duration, Instant},
};

const RENEWAL: Duration = Duration::from_secs(5);
/// One that is not renewed for this long has ended.
const SILENCE: Duration = Duration::from_secs(20);
/// A job's last snapshot can follow a periodic one at once, so a wait goes on for this long after each.
const BETWEEN_TWO: Duration = Duration::from_secs(3);
const LIMIT: Duration = Duration::from_secs(3600);
const POLL: Duration = Duration::from_millis(250);

fn label(name: &str) -> String {
    format!("{}-", short_hash(name))
}

impl Repository {
    /// The announcement stands until the result is dropped.
    pub fn announce(&self, name: &str) -> Result<Claim> {
        Claim::labelled(&self.store, (&label(name), RENEWAL), Purpose::Use, BTreeSet::new())
    }

    /// Waits until no snapshot with this name is being taken. It calls `on_wait` first, if one is.
    pub fn await_announced(&self, name: &str, on_wait: impl FnOnce()) -> Result<()> {
        let (prefix, start) = (format!("{CLAIMS}/{}", label(name)), Instant::now());
        let (mut first_seen, mut on_wait) = (BTreeMap::new(), Some(on_wait));
        let mut wait_until = start;
        loop {
            for object in self.store.list(CLAIMS)?.iter().filter(|it| it.key.starts_with(&prefix)) {
                let seen = first_seen.entry((object.key.clone(), object.modified));
                let text = self.store.get(&object.key, MAX_RECORD)?;
                let text = text.and_then(|it| serde_json::from_slice::<Text>(&it).ok());
                if seen.or_insert_with(Instant::now).elapsed() < SILENCE
                    && text.is_some_and(|it| !it.has_lost_its_holder())
                {
                    wait_until = Instant::now() + BETWEEN_TWO;
                } else {
                    let _ = self.store.delete(&object.key);
                }
            }
            if Instant::now() >= wait_until {
                return Ok(());
            }
            ensure!(
                start.elapsed() < LIMIT,
                "a snapshot of {name:?} is still being taken after {LIMIT:?}"
            );
            on_wait.take().into_iter().for_each(|tell| tell());
            thread::sleep(POLL);
        }
    }
}
