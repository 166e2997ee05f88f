//! Tells other commands how much host memory this one is about to fill.
//!
//! A reservation is a lock of as many bytes as it stands for, at a place of its own in one file. The file
//! has a region for the machine, and others for the cgroups, by their ids. Cgroups that happen to share a
//! region only wait for each other needlessly.

use super::{
    Holder,
    ranges::{self, Kind},
    runtime_folder::{make_runtime_folder, open_lock},
};
use std::{
    hash::{BuildHasher, RandomState},
    io,
    ops::Range,
    os::fd::OwnedFd,
    path::Path,
};

/// The most that one process can reserve.
const PLACE: i64 = 1 << 43;
const REGION: i64 = PLACE << 10;
/// More reservations than any machine has at once.
const MAX_RESERVATIONS: usize = 4096;

/// A reservation, until it is dropped. A process can have only one at a time.
pub struct HostReservation(OwnedFd);

impl HostReservation {
    /// Reserves `bytes` under each of the `cgroups`, whether they are available or not. `None` stands for
    /// the machine.
    pub fn new(folder: &Path, cgroups: &[Option<u64>], bytes: u64) -> io::Result<Self> {
        make_runtime_folder(folder)?;
        let file = open_lock(folder, "host.lock")?;
        let place = RandomState::new().hash_one(std::process::id()) % (REGION / PLACE) as u64;
        for &cgroup in cgroups.iter().filter(|_| bytes > 0) {
            let start = region(cgroup).start + place as i64 * PLACE;
            ranges::set(&file, &(start..start + bytes.min(PLACE as u64) as i64), Kind::Shared)?;
        }
        Ok(Self(file))
    }

    /// What other processes have reserved under one limit. Of two that reserve and then look, at least one
    /// sees the other.
    pub fn others(&self, cgroup: Option<u64>) -> io::Result<Vec<(Holder, u64)>> {
        let (mut found, mut unsearched) = (Vec::new(), Vec::from_iter(Some(region(cgroup))));
        while let Some(range) = unsearched.pop().filter(|_| found.len() < MAX_RESERVATIONS) {
            if let Some((holder, held)) = ranges::find(&self.0, &range)? {
                found.push((holder, held.start.abs_diff(held.end)));
                let around = [range.start..held.start, held.end..range.end];
                unsearched.extend(around.into_iter().filter(|rest| !rest.is_empty()));
            }
        }
        Ok(found)
    }
}

fn region(cgroup: Option<u64>) -> Range<i64> {
    let number = cgroup.map_or(0, |id| 1 + (id % (i64::MAX / REGION - 1) as u64) as i64);
    number * REGION..(number + 1) * REGION
}
