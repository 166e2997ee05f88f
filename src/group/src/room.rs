//! The checks for room, on the host and on the GPUs, for all members together.

use crate::{
    Survey, device_map,
    group::{Group, Takes},
};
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

/// Takes the turn on each GPU that the members come back to.
///
/// Returns the device map that the driver wants for the one that the user gave.
pub(crate) fn claim_gpus(
    group: &mut Group<impl Takes>,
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
    Ok(map)
}

/// What the members need of their GPUs, and what is free there.
pub(crate) struct Fit {
    pub device_map: Vec<[String; 2]>,
    members: BTreeMap<u32, Needs>,
    /// The total for each GPU that is checked, with its free memory.
    gpus: Vec<(GpuNeed, u64)>,
}

impl Fit {
    /// The members must have the turn: what was free before it came does not count.
    pub fn measure(
        group: &mut Group<impl Takes>,
        device_map: Vec<[String; 2]>,
        survey: Survey,
    ) -> Result<Self, Failure> {
        let members = group.check(&Step::CheckUp)?;
        let mut needs = totals(&members, &device_map);
        needs.retain(|need| need.bytes > 0);
        let unknown = needs.iter().filter(|need| need.free.or(need.keeper_free).is_none());
        let unknown: Vec<_> = unknown.map(|need| need.uuid.clone()).collect();
        let gpus = if unknown.is_empty() { Ok(Vec::new()) } else { survey(&unknown) };
        let with_free = |need: GpuNeed| {
            let uuid = &need.uuid;
            let listed = || match &gpus {
                Ok(gpus) => gpus
                    .iter()
                    .find(|gpu| gpu.uuid == *uuid)
                    .map(|gpu| gpu.free)
                    .ok_or("NVML does not list it"),
                Err(why) => Err(why.as_str()),
            };
            let free = need.free.or(need.keeper_free).map_or_else(listed, Ok).map_err(|why| {
                let risk = "a restore without room loses the process";
                let why =
                    format!("cannot tell whether {uuid} has room, since {why}; {risk}; {OVERRIDE}");
                failed(why, Failure::NOT_SUPPORTED)
            })?;
            Ok((need, free))
        };
        let gpus = needs.into_iter().map(with_free).collect::<Result<_, Failure>>()?;
        Ok(Self { device_map, members, gpus })
    }

    /// The same, with `bytes` less free on each GPU.
    pub fn without(mut self, bytes: u64) -> Self {
        self.gpus.iter_mut().for_each(|(_, free)| *free = free.saturating_sub(bytes));
        self
    }

    /// Fails unless everything fits.
    pub fn check(&self) -> Result<(), Failure> {
        let bytes = |need: &GpuNeed| need.bytes.max(need.restore_bytes);
        let Some((need, free)) = self.gpus.iter().find(|(need, free)| bytes(need) > *free) else {
            return Ok(());
        };
        Err(no_room(format!(
            "coming back needs {} on {}, and {} are free; \
             free that GPU and try again, or use `resume --wait`",
            Bytes(bytes(need)),
            need.uuid,
            Bytes(*free),
        )))
    }

    /// Whether the driver's restores are known to fit.
    pub fn has_room_to_restore(&self) -> bool {
        let is_unchecked = |need: &GpuNeed| need.bytes == 0 && need.free.is_none();
        self.gpus.iter().all(|(need, free)| need.restore_bytes <= *free)
            && !self.members.values().flat_map(|needs| &needs.gpus).any(is_unchecked)
    }

    /// Shares out what the driver's restores leave of each GPU, by pid.
    pub fn spare(&self) -> BTreeMap<u32, BTreeMap<String, u64>> {
        let mut spare = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (total, free) in self.gpus.iter().filter(|_| self.has_room_to_restore()) {
            let mut left = free - total.restore_bytes;
            for (&pid, needs) in &self.members {
                let here =
                    needs.gpus.iter().filter(|need| *target(need, &self.device_map) == total.uuid);
                let share = left.min(here.map(|need| need.bytes).sum());
                left -= share;
                spare.entry(pid).or_default().insert(total.uuid.clone(), share);
            }
        }
        spare
    }
}

/// The GPU that it comes back to.
fn target<'a>(need: &'a GpuNeed, map: &'a [[String; 2]]) -> &'a String {
    let moved = map.iter().find(|[old, _]| *old == need.uuid && need.free.is_none());
    moved.map_or(&need.uuid, |[_, new]| new)
}

/// What all members need of each GPU that they come back to, in the order of the UUIDs.
fn totals(needs: &BTreeMap<u32, Needs>, map: &[[String; 2]]) -> Vec<GpuNeed> {
    let mut totals = BTreeMap::new();
    for need in needs.values().flat_map(|needs| &needs.gpus) {
        let uuid = target(need, map);
        let none = || GpuNeed { uuid: uuid.clone(), ..GpuNeed::default() };
        let total = totals.entry(uuid).or_insert_with(none);
        total.bytes = total.bytes.saturating_add(need.bytes);
        total.restore_bytes = total.restore_bytes.saturating_add(need.restore_bytes);
        total.free = total.free.or(need.free);
        let seen = need.keeper_free.filter(|_| *uuid == need.uuid);
        total.keeper_free = total.keeper_free.into_iter().chain(seen).min();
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
    fn the_spare_room_leaves_every_restore_its_own() {
        let spare = |free, second_bytes| {
            let member = |bytes| {
                let need = GpuNeed {
                    uuid: "A".into(),
                    bytes,
                    restore_bytes: bytes.min(10),
                    ..GpuNeed::default()
                };
                Needs { gpus: vec![need], ..Needs::default() }
            };
            let members = BTreeMap::from([(1, member(50)), (2, member(second_bytes))]);
            let gpus = totals(&members, &[]).into_iter().map(|need| (need, free)).collect();
            let spare = Fit { device_map: Vec::new(), members, gpus }.spare();
            Vec::from_iter(spare.values().map(|gpus| gpus["A"]))
        };
        assert_eq!(spare(200, 50), [50, 50]);
        assert_eq!(spare(100, 50), [50, 30]);
        assert_eq!(spare(19, 50), [0u64; 0]);
        assert_eq!(spare(200, 0), [0u64; 0], "one member's restore is not checked");
    }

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
