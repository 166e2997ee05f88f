//! The cores that a thread may use.

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use std::fs;

/// Lets the calling thread run wherever any thread of the process may.
///
/// A thread inherits its creator's affinity, and OpenMP often binds the main thread to one core.
pub fn use_all_cores_of_the_process() {
    let mut cores = CpuSet::new();
    for task in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
        let id = task.file_name().to_str().and_then(|id| Pid::from_raw(id.parse().ok()?));
        if let Ok(allowed) = sched_getaffinity(id) {
            (0..CpuSet::MAX_CPU)
                .filter(|&core| allowed.is_set(core))
                .for_each(|core| cores.set(core));
        }
    }
    let _ = sched_setaffinity(None, &cores);
}

/// How many cores the thread's affinity and the cgroup's quota allow.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The calling thread's cores on `node`, if there are enough for `threads` threads.
pub fn cores_on(node: usize, threads: usize) -> Option<CpuSet> {
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
    let allowed = sched_getaffinity(None).ok()?;
    let mut cores = CpuSet::new();
    let usable = |core: &usize| *core < CpuSet::MAX_CPU && allowed.is_set(*core);
    parse_list(&list).filter(usable).for_each(|core| cores.set(core));
    (cores.count() as usize >= threads).then_some(cores)
}

/// Whether the calling thread may run on `node` at all.
pub fn has_cores_on(node: usize) -> bool {
    cores_on(node, 1).is_some()
}

fn parse_list(list: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
}

#[cfg(test)]
mod tests {
    #[test]
    fn core_lists_are_read_as_sysfs_writes_them() {
        assert!(super::parse_list("0-2,8,10-11\n").eq([0, 1, 2, 8, 10, 11]));
        assert_eq!(super::parse_list("\n").count(), 0);
    }
}
