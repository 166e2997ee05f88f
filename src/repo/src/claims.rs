//! Keeps a collection away from the chunks that other commands use, without a lock.
//!
//! Each side first writes a claim that lists its chunks, and then reads the others' claims. So of a writer
//! and a collection, at least one sees the other. A collection spares what is claimed, and a writer waits
//! only for a collection that has claimed one of its very chunks.
//!
//! A claim ends with its process if that can be seen, and otherwise once it has not been renewed for a while.

use crate::{
    record::{Hash, MAX_RECORD},
    store::Store,
};
use anyhow::{Context, Result, ensure};
use gpuckpt_host::{Target, random_id};
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeSet,
    fs,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

pub(crate) const CLAIMS: &str = "claims";
const RENEWAL: Duration = Duration::from_secs(60);
/// A holder that has not renewed its claim for this long stops relying on it.
const LAPSE: Duration = Duration::from_secs(300);
/// Others disregard it after this long.
pub(crate) const EXPIRY: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    Use,
    Delete,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Text {
    purpose: Purpose,
    /// The boot and the pid namespace in which `pid` means the holder.
    machine: String,
    pid: u32,
    chunks: BTreeSet<Hash>,
}

impl Text {
    /// Whether its holder is seen to be dead.
    pub fn has_lost_its_holder(&self) -> bool {
        self.machine == this_machine() && !Target(self.pid).is_alive()
    }
}

/// It is withdrawn when it is dropped.
pub struct Claim {
    store: Arc<dyn Store>,
    key: String,
    renewed_at: Arc<Mutex<Duration>>,
    renewer: Option<(Sender<()>, JoinHandle<()>)>,
}

/// What other commands have claimed.
#[derive(Default)]
pub(crate) struct Others {
    pub used: BTreeSet<Hash>,
    pub deleted: BTreeSet<Hash>,
    /// The keys of the claims that have ended.
    pub expired: Vec<String>,
    /// When the caller's own claim was written, by the store's clock.
    pub now: Option<SystemTime>,
}

fn this_machine() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{}/{}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}

/// It goes on while the machine sleeps.
fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

impl Claim {
    pub(crate) fn new(
        store: &Arc<dyn Store>,
        purpose: Purpose,
        chunks: BTreeSet<Hash>,
    ) -> Result<Self> {
        Self::labelled(store, ("", RENEWAL), purpose, chunks)
    }

    /// One whose name starts with the `label`, and that is written again after each `renewal`.
    pub(crate) fn labelled(
        store: &Arc<dyn Store>,
        (label, renewal): (&str, Duration),
        purpose: Purpose,
        chunks: BTreeSet<Hash>,
    ) -> Result<Self> {
        let key = format!("{CLAIMS}/{label}{}.json", random_id()?);
        let text = Text { purpose, machine: this_machine(), pid: std::process::id(), chunks };
        let (bytes, renewed_at) = (serde_json::to_vec(&text)?, Arc::new(Mutex::new(uptime())));
        store.put(&key, &bytes)?;
        let mut claim = Self {
            store: store.clone(),
            key: key.clone(),
            renewed_at: renewed_at.clone(),
            renewer: None,
        };
        let (store, (held, dropped)) = (store.clone(), mpsc::channel());
        let renew = move || {
            while dropped.recv_timeout(renewal) == Err(RecvTimeoutError::Timeout) {
                let start = uptime();
                if store.put(&key, &bytes).is_ok() && uptime() - *renewed_at.lock() < LAPSE {
                    *renewed_at.lock() = start;
                }
            }
        };
        claim.renewer = Some((held, gpuckpt_host::with_signals_blocked(|| thread::spawn(renew))));
        Ok(claim)
    }

    /// Fails if others may have taken the claim to have ended.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            uptime().saturating_sub(*self.renewed_at.lock()) < LAPSE,
            "this command was stopped, or cut off from the repository, for {LAPSE:?}; run it again"
        );
        Ok(())
    }

    pub(crate) fn others(&self) -> Result<Others> {
        let listed = self.store.list(CLAIMS)?;
        let own = listed.iter().find(|it| it.key == self.key);
        let now = own.context("the store does not list what has just been written")?.modified;
        let mut others = Others { now: Some(now), ..Others::default() };
        for object in listed.iter().filter(|it| it.key != self.key) {
            if object.modified + EXPIRY < now {
                others.expired.push(object.key.clone());
                continue;
            }
            let Some(bytes) = self.store.get(&object.key, MAX_RECORD)? else { continue };
            let text: Text = serde_json::from_slice(&bytes).with_context(|| {
                format!("{} is damaged; remove it once no command uses the repository", object.key)
            })?;
            if text.has_lost_its_holder() {
                others.expired.push(object.key.clone());
                continue;
            }
            match text.purpose {
                Purpose::Use => others.used.extend(text.chunks),
                Purpose::Delete => others.deleted.extend(text.chunks),
            }
        }
        Ok(others)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((held, renewer)) = self.renewer.take() {
            drop(held);
            let _ = renewer.join();
        }
        // One that stays ends by itself.
        let _ = self.store.delete(&self.key);
    }
}
