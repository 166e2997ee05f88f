//! The check for host memory, and its reservation, for all members together.

use super::refusals::{OVERRIDE, no_room, timeout};
use crate::group::{Group, Takes};
use gpuckpt_protocol::{ErrorKind, Failure, HostRoom, Needs, Reserved, Step, units::Bytes};
use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    thread,
    time::{Duration, Instant},
};

/// Asks the members while their applications still run. Fails only if no image, however small, would fit.
pub(super) fn check_early(group: &mut Group<impl Takes>) -> Result<Vec<Needs>, Failure> {
    let needs = ask(group, 0, false)?;
    let least = |needs: &Needs| needs.host_bytes.saturating_sub(needs.unsurveyed_bytes);
    match shortfall(&needs, least, &[]).and(shortfall(&needs, |it| it.host_bytes, &[])) {
        Some((needed, room)) => Err(refusal(needed, needed, room)),
        None => Ok(needs),
    }
}

/// Asks the members again once they are at rest, and has the first hold the memory that all need.
///
/// Another command's reservation counts in full, although it may be half filled already. So a command
/// that fits only without the others waits for them to end, and looks again.
pub(super) fn reserve(
    group: &mut Group<impl Takes>,
    early: &[Needs],
) -> Result<Vec<Needs>, Failure> {
    let (start, mut reserved) = (Instant::now(), total(early));
    // What the members needed before a survey, once one has been called for.
    let mut unsurveyed: Option<Vec<Needs>> = None;
    loop {
        let needs = ask(group, reserved, unsurveyed.is_some())?;
        let others = Vec::from_iter(needs.iter().flat_map(|needs| needs.host_reserved.clone()));
        let is_reserved = total(&needs) <= reserved;
        reserved = total(&needs);
        let Some((_, tightest)) = shortfall(&needs, |it| it.host_bytes, &others) else {
            if is_reserved {
                return Ok(needs);
            }
            continue;
        };
        let Some(unsurveyed) = &unsurveyed else {
            unsurveyed = Some(needs);
            continue;
        };
        if let Some((needed, room)) = shortfall(&needs, |it| it.host_bytes, &[]) {
            let raw = shortfall(unsurveyed, |it| it.host_bytes, &[]).map_or(needed, |(raw, _)| raw);
            return Err(refusal(raw, needed, room));
        }
        let in_the_way = others.iter().find(|it| it.cgroup == tightest.cgroup);
        if let Some(others) = in_the_way.filter(|_| start.elapsed() >= timeout(&needs)) {
            return Err(waited_in_vain(timeout(&needs), others));
        }
        // Two commands that see each other both let go, and come back at different times.
        ask(group, 0, true)?;
        thread::sleep(Duration::from_millis(10 + RandomState::new().hash_one(0) % 40));
    }
}

fn ask(group: &mut Group<impl Takes>, bytes: u64, survey: bool) -> Result<Vec<Needs>, Failure> {
    let first = group.first();
    let step =
        |pid| Step::CheckDown { reserve_bytes: if Some(pid) == first { bytes } else { 0 }, survey };
    Ok(group.check(step)?.into_values().collect())
}

fn total(needs: &[Needs]) -> u64 {
    needs.iter().fold(0, |sum, needs| sum.saturating_add(needs.host_bytes))
}

/// The tightest limit that the members' `bytes` exceed beside what others have `reserved`, with their sum.
fn shortfall(
    needs: &[Needs],
    bytes: fn(&Needs) -> u64,
    reserved: &[Reserved],
) -> Option<(u64, HostRoom)> {
    let mut totals = BTreeMap::new();
    for member in needs {
        for room in &member.host_rooms {
            let reserved =
                reserved.iter().find(|it| it.cgroup == room.cgroup).map_or(0, |it| it.bytes);
            let room = HostRoom { available: room.available.saturating_sub(reserved), ..*room };
            let (total, _) = totals.entry(room.cgroup).or_insert((0u64, room));
            *total = total.saturating_add(bytes(member));
        }
    }
    let short = totals.into_values().filter(|(needed, room)| *needed > room.available);
    short.min_by_key(|(_, room)| room.available)
}

fn refusal(raw: u64, compressed: u64, room: HostRoom) -> Failure {
    let (place, remedy) = match room.cgroup {
        Some(_) => ("under the cgroup's limit of", "raise the container's memory limit"),
        None => ("of the host's", "free host memory"),
    };
    let at_least = if compressed < raw {
        format!(", or {} compressed", Bytes(compressed))
    } else {
        String::new()
    };
    no_room(format!(
        "the image needs {}{at_least}, and {} are available {place} {}; {remedy}; {OVERRIDE}",
        Bytes(raw),
        Bytes(room.available),
        Bytes(room.limit),
    ))
}

fn waited_in_vain(timeout: Duration, Reserved { bytes, by, .. }: &Reserved) -> Failure {
    let why = format!(
        "check failed: waited {timeout:?} for the {} of host memory that {by} has reserved; \
         try again, or raise --timeout; {OVERRIDE}",
        Bytes(*bytes),
    );
    Failure::with_kind(why, ErrorKind::NotReady)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_count_together_only_against_the_limits_that_they_share() {
        let member = |cgroup, gibibytes: u64| {
            let room =
                |cgroup, size: u64| HostRoom { cgroup, limit: size << 31, available: size << 30 };
            let host_rooms = vec![room(None, 10), room(Some(cgroup), 6)];
            Needs { host_bytes: gibibytes << 30, host_rooms, ..Needs::default() }
        };
        let message = |a, b| {
            let short = shortfall(&[a, b], |it| it.host_bytes, &[]);
            short.map(|(sum, room)| refusal(sum, sum, room).message).unwrap_or_default()
        };
        assert_eq!(message(member(1, 5), member(2, 5)), "");
        assert!(message(member(1, 5), member(1, 5)).contains(
            "needs 10.00 GiB, and 6.00 GiB are available under the cgroup's limit of 12.00 GiB"
        ));
        assert!(message(member(1, 6), member(2, 5)).contains("of the host's 20.00 GiB"));
    }
}
