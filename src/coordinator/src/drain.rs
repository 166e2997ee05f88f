//! Brings all members to rest at once.
//!
//! A member's work may wait for a call that is parked. If the call is another member's, as with
//! ranks in a collective, opening all gates would only move the skew along. So the members that are
//! at rest launch once more, one launch at a time, while the stalled ones stay closed. If the call
//! is the member's own, that member is nudged on in the same way: an open gate would let it run past the
//! moment of rest. Between attempts all gates open briefly, for what needs more, such as a capture.

use crate::group::{Group, Takes};
use gpuckpt_protocol::{ErrorKind, Failure, Reply, Step};
use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

/// How long the gates first stay closed. Each further attempt is twice as long.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
/// How long the applications run between two attempts.
const PAUSE: Duration = Duration::from_millis(10);
/// How long a member is first stalled before others launch for it. It doubles whenever such a stall
/// ends, so that members that are merely busy do not keep each other going.
const FIRST_GRACE: Duration = Duration::from_millis(10);
/// How long a stalled member gets to come to rest after each nudge, in one attempt and in the next.
const NUDGE_STEPS_MS: [u32; 2] = [2, 20];
/// Nudges feed a member that is merely busy, so they end after this long at the latest.
const MAX_NUDGING: Duration = Duration::from_secs(1);
const ROUND: Duration = Duration::from_millis(1);

pub(crate) fn drain(group: &mut Group<impl Takes>, timeout: Duration) -> Result<(), Failure> {
    let deadline = Instant::now() + timeout;
    let (mut patience, mut grace) = (FIRST_PATIENCE, FIRST_GRACE);
    // Since when each member has not been seen at rest.
    let mut restless = BTreeMap::new();
    let mut steps = NUDGE_STEPS_MS;
    loop {
        let give_up = deadline.min(Instant::now() + patience);
        let Some((pid, what)) = attempt(group, give_up, &mut grace, &mut restless)? else {
            return Ok(());
        };
        if nudge(group, steps[0], deadline.min(Instant::now() + patience.min(MAX_NUDGING)))? {
            return Ok(());
        }
        steps.rotate_left(1);
        if Instant::now() + PAUSE >= deadline {
            let message = format!(
                "drain failed: waited {timeout:?} for {what}; \
                 try again, or raise --timeout or GPUCKPT_TIMEOUT"
            );
            return Err(Failure::with_kind(message, ErrorKind::NotReady).of(pid));
        }
        group.all(&Step::Reopen)?;
        thread::sleep(PAUSE);
        patience *= 2;
    }
}

/// Lets the stalled members launch, one call at a time. Returns whether all are at rest by `give_up`.
fn nudge(
    group: &mut Group<impl Takes>,
    patience_ms: u32,
    give_up: Instant,
) -> Result<bool, Failure> {
    while Instant::now() < give_up {
        let replies = group.each(|_| Step::Drain { patience_ms, admit: false, nudge: true })?;
        if !replies.iter().any(|(_, reply)| matches!(reply, Reply::WaitingFor(Some(_)))) {
            return Ok(true);
        }
    }
    Ok(false)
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
        for (pid, reply) in group.each(|_| Step::Drain { patience_ms, admit, nudge: false })? {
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
