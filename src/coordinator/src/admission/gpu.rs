//! The check for room on the GPUs, for all members together.

use super::refusals::{OVERRIDE, failed, no_room};
use crate::{
    ListGpus, device_map,
    group::{Group, Takes},
};
use gpuckpt_protocol::{ErrorKind, Failure, GpuNeed, Needs, Step, units::Bytes};
use std::collections::BTreeMap;

/// Locks each GPU that the members come back to. With `looks_first` it does so only if they
/// seem to fit, since other processes' allocations wait during each check under the lock.
///
/// Returns the device map that the driver wants for the one that the user gave.
pub(super) fn claim(
    group: &mut Group<impl Takes>,
    requested_map: &[[String; 2]],
    list_gpus: ListGpus,
    looks_first: bool,
) -> Result<Vec<[String; 2]>, Failure> {
    let needs = group.check(|_| Step::CheckUp)?;
    let map = match requested_map {
        [] => Ok(Vec::new()),
        _ => list_gpus(&[])
            .map_err(|why| format!("a device map needs the list of GPUs, but {why}"))
            .and_then(|gpus| device_map::complete(requested_map, &gpus, &totals(&needs, &[]))),
    };
    let map = map.map_err(|why| failed(why, ErrorKind::InvalidValue))?;
    if looks_first {
        Fit::measure(group, map.clone(), list_gpus)?.check()?;
    }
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
    /// The members must hold the locks: what was free before that does not count.
    pub(super) fn measure(
        group: &mut Group<impl Takes>,
        device_map: Vec<[String; 2]>,
        list_gpus: ListGpus,
    ) -> Result<Self, Failure> {
        let members = group.check(|_| Step::CheckUp)?;
        let mut needs = totals(&members, &device_map);
        needs.retain(|need| need.bytes > 0);
        let unknown = needs.iter().filter(|need| need.free.or(need.keeper_free).is_none());
        let unknown: Vec<_> = unknown.map(|need| need.uuid.clone()).collect();
        let gpus = if unknown.is_empty() { Ok(Vec::new()) } else { list_gpus(&unknown) };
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
                failed(why, ErrorKind::NotSupported)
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

    /// Fails unless everything fits. It asks for no margin, so that what has fitted comes back: the
    /// stacks and the memory, which come after the driver's restore, are the margin for that.
    pub fn check(&self) -> Result<(), Failure> {
        let Some((need, free)) = self.gpus.iter().find(|(need, free)| need.bytes > *free) else {
            return Ok(());
        };
        Err(no_room(format!(
            "coming back needs {} on {}, and {} are free; \
             free that GPU and try again, or use `resume --wait`",
            Bytes(need.bytes),
            need.uuid,
            Bytes(*free),
        )))
    }

    /// Whether the driver's restores are known to fit with a margin, so that other work can overlap them.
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

#[cfg(test)]
mod tests {
    use super::*;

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
}
