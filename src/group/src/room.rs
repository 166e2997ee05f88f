//! The checks for room, on the host and on the GPUs, for all members together.

use crate::{Survey, device_map, group::Group};
use gpuckpt_control::{Failure, GpuNeed, Needs, Step, units::Bytes};
use std::{collections::BTreeMap, time::Duration};

const OVERRIDE: &str = "--force or GPUCKPT_CHECK_ROOM=0 skips this check";

/// The longest timeout of any member.
pub(crate) fn timeout(needs: &[Needs]) -> Duration {
    Duration::from_millis(needs.iter().map(|needs| needs.timeout_ms).max().unwrap_or(0))
}

pub(crate) fn check_host(needs: &[Needs]) -> Result<(), Failure> {
    let mut totals = BTreeMap::new();
    for member in needs {
        for room in &member.host_rooms {
            let (total, _) = totals.entry(room.cgroup).or_insert((0u64, *room));
            *total = total.saturating_add(member.host_bytes);
        }
    }
    let short = totals.into_values().filter(|(needed, room)| *needed > room.available);
    let Some((needed, room)) = short.min_by_key(|(_, room)| room.available) else { return Ok(()) };
    let (place, remedy) = match room.cgroup {
        Some(_) => ("under the cgroup's limit of", "raise the container's memory limit"),
        None => ("of the host's", "free host memory"),
    };
    Err(no_room(format!(
        "the image needs {}, and {} are available {place} {}; {remedy}; {OVERRIDE}",
        Bytes(needed),
        Bytes(room.available),
        Bytes(room.limit),
    )))
}

/// Takes the turn on each GPU that the members come back to, and checks that they fit.
///
/// Returns the device map that the driver wants for the one that the user gave.
pub(crate) fn claim_gpus(
    group: &mut Group,
    wishes: &[[String; 2]],
    survey: Survey,
) -> Result<Vec<[String; 2]>, Failure> {
    let needs = group.check(&Step::CheckUp)?;
    let map = match wishes {
        [] => Ok(Vec::new()),
        _ => survey(&[])
            .map_err(|why| format!("a device map needs the list of GPUs, but {why}"))
            .and_then(|gpus| device_map::complete(wishes, &gpus, &totals(&needs, &[]))),
    };
    let map = map.map_err(|why| failed(why, Failure::INVALID_VALUE))?;

    group.claim(totals(&needs, &map).into_iter().map(|need| need.uuid).collect())?;
    // What was free before the turn came no longer counts.
    let mut needs = totals(&group.check(&Step::CheckUp)?, &map);
    needs.retain(|need| need.bytes > 0);
    let unknown = needs.iter().filter(|need| need.free.is_none());
    let unknown: Vec<_> = unknown.map(|need| need.uuid.clone()).collect();
    let gpus = if unknown.is_empty() { Ok(Vec::new()) } else { survey(&unknown) };
    for GpuNeed { uuid, bytes, restore_bytes, free } in needs {
        let bytes = bytes.max(restore_bytes);
        let listed = || match &gpus {
            Ok(gpus) => gpus
                .iter()
                .find(|gpu| gpu.uuid == uuid)
                .map(|gpu| gpu.free)
                .ok_or("NVML does not list it"),
            Err(why) => Err(why.as_str()),
        };
        let free = free.map_or_else(listed, Ok).map_err(|why| {
            let risk = "a restore without room loses the process";
            let why =
                format!("cannot tell whether {uuid} has room, since {why}; {risk}; {OVERRIDE}");
            failed(why, Failure::NOT_SUPPORTED)
        })?;
        if bytes > free {
            return Err(no_room(format!(
                "coming back needs {} on {uuid}, and {} are free; \
                 free that GPU and try again, or use `resume --wait`",
                Bytes(bytes),
                Bytes(free),
            )));
        }
    }
    Ok(map)
}

/// What all members need of each GPU that they come back to, in the order of the UUIDs.
fn totals(needs: &[Needs], map: &[[String; 2]]) -> Vec<GpuNeed> {
    let mut totals = BTreeMap::new();
    for need in needs.iter().flat_map(|needs| &needs.gpus) {
        let moved = map.iter().find(|[old, _]| *old == need.uuid && need.free.is_none());
        let uuid = moved.map_or(&need.uuid, |[_, new]| new);
        let none = || GpuNeed { uuid: uuid.clone(), ..GpuNeed::default() };
        let total = totals.entry(uuid).or_insert_with(none);
        total.bytes = total.bytes.saturating_add(need.bytes);
        total.restore_bytes = total.restore_bytes.saturating_add(need.restore_bytes);
        total.free = total.free.or(need.free);
    }
    totals.into_values().collect()
}

fn no_room(why: String) -> Failure {
    failed(why, Failure::OUT_OF_MEMORY)
}

fn failed(why: String, code: u32) -> Failure {
    Failure::with_code(format!("check failed: {why}"), code)
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuckpt_control::HostRoom;

    #[test]
    fn members_count_together_only_against_the_limits_that_they_share() {
        let member = |cgroup, gibibytes: u64| {
            let room =
                |cgroup, size: u64| HostRoom { cgroup, limit: size << 31, available: size << 30 };
            let host_rooms = vec![room(None, 10), room(Some(cgroup), 6)];
            Needs { host_bytes: gibibytes << 30, host_rooms, ..Needs::default() }
        };
        let message = |a, b| check_host(&[a, b]).err().map(|f| f.message).unwrap_or_default();
        assert_eq!(message(member(1, 5), member(2, 5)), "");
        assert!(message(member(1, 5), member(1, 5)).contains(
            "needs 10.00 GiB, and 6.00 GiB are available under the cgroup's limit of 12.00 GiB"
        ));
        assert!(message(member(1, 6), member(2, 5)).contains("of the host's 20.00 GiB"));
    }
}
