//! Brings all members to rest at once.
//!
//! A member's work may wait for a call that is parked. If the call is another member's, as with
//! ranks in a collective, opening all gates would only move the skew along. So the members that are
//! at rest launch once more, one launch at a time, while the stalled ones stay closed. If the call
//! is the member's own, only an open gate helps, so all gates open briefly now and then.

use crate::group::{Group, Takes};
use gpuckpt_control::{Failure, Reply, Step};
use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

/// How long the gates first stay closed. Each further attempt is twice as long.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
/// How long the applications run between two attempts.
const BREATHER: Duration = Duration::from_millis(10);
/// How long a member is first stalled before others launch for it. It doubles whenever such a stall
/// ends, so that members that are merely busy do not keep each other going.
const FIRST_GRACE: Duration = Duration::from_millis(10);
const ROUND: Duration = Duration::from_millis(1);

pub(crate) fn drain(group: &mut Group<impl Takes>, timeout: Duration) -> Result<(), Failure> {
    let deadline = Instant::now() + timeout;
    let (mut patience, mut grace) = (FIRST_PATIENCE, FIRST_GRACE);
    // Since when each member has not been seen at rest.
    let mut restless = BTreeMap::new();
    loop {
        let give_up = deadline.min(Instant::now() + patience);
        let Some((pid, what)) = attempt(group, give_up, &mut grace, &mut restless)? else {
            return Ok(());
        };
        if Instant::now() + BREATHER >= deadline {
            let message = format!(
                "drain failed: waited {timeout:?} for {what}; \
                 try again, or raise --timeout or GPUCKPT_TIMEOUT"
            );
            return Err(Failure::with_code(message, Failure::NOT_READY).of(pid));
        }
        group.all(&Step::Reopen)?;
        thread::sleep(BREATHER);
        patience *= 2;
    }
}

/// Returns the member that has been `restless` longest by `give_up`, and what it waits for.
fn attempt(
    group: &mut Group<impl Takes>,
    give_up: Instant,
    grace: &mut Duration,
    restless: &mut BTreeMap<u32, Instant>,
) -> Result<Option<(u32, String)>, Failure> {
    let (mut stalled, mut admit) = (BTreeMap::<u32, (Instant, String)>::new(), false);
    loop {
        let left = give_up.saturating_duration_since(Instant::now());
        let patience_ms = if group.len() == 1 { left.max(ROUND) } else { ROUND }.as_millis() as u32;
        for (pid, reply) in group.each(|_| Step::Drain { patience_ms, admit })? {
            match reply {
                Reply::WaitingFor(Some(what)) => {
                    let since = stalled.get(&pid).map_or_else(Instant::now, |(since, _)| *since);
                    stalled.insert(pid, (since, what));
                }
                _ if stalled.remove(&pid).is_some_and(|(since, _)| since.elapsed() > *grace) => {
                    *grace = (*grace * 2).min(left.max(*grace));
                }
                _ => {}
            }
        }
        *restless = (stalled.iter())
            .map(|(pid, (since, _))| (*pid, *restless.get(pid).unwrap_or(since)))
            .collect();
        let Some(since) = stalled.values().map(|(since, _)| since).min() else { return Ok(None) };
        if Instant::now() >= give_up {
            return Ok(stalled
                .into_iter()
                .min_by_key(|(pid, _)| restless[pid])
                .map(|(pid, stall)| (pid, stall.1)));
        }
        // After each launch, a round of plain waiting shows whether it was the one.
        admit = !admit && since.elapsed() > *grace;
    }
}
