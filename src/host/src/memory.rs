//! How much host memory the process may still use.

use gpuckpt_protocol::HostRoom;
use std::{fs, os::unix::fs::MetadataExt, path::Path};

/// Where a cgroup version keeps its figures.
struct Controller {
    mount: &'static str,
    /// The lowest counts. Past `memory.high` the kernel stalls a process that has nothing to reclaim.
    limits: &'static [&'static str],
    usage: &'static str,
    caches: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    caches: ["total_active_file", "total_inactive_file"],
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    caches: ["active_file", "inactive_file"],
};

/// Reads the machine's limit and the cgroups', as far as `/proc` tells.
pub fn memory_limits() -> Vec<HostRoom> {
    limits_under(Path::new("/"))
}

fn limits_under(root: &Path) -> Vec<HostRoom> {
    let meminfo = fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let machine = field(&meminfo, "MemTotal:").zip(field(&meminfo, "MemAvailable:"));
    let mut rooms = Vec::from_iter(machine.map(|(total, available)| HostRoom {
        cgroup: None,
        limit: total << 10,
        available: available << 10,
    }));
    for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (controller, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (V2, group),
            [_, names, group] if names.split(',').any(|name| name == "memory") => (V1, group),
            _ => continue,
        };
        let mount = root.join(controller.mount);
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        rooms.extend(groups.filter_map(|group| controller.room(&mount.join(group))));
    }
    rooms
}

/// Whether the files in `folder`, which need not exist yet, take host memory: on tmpfs and on ramfs.
pub fn is_in_memory(folder: &Path) -> bool {
    const RAMFS_MAGIC: libc::c_long = 0x8584_58f6;
    let nearest = folder.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok());
    nearest.is_some_and(|it| [libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&it.f_type))
}

impl Controller {
    fn room(&self, group: &Path) -> Option<HostRoom> {
        let number = |file| fs::read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
        let (limit, usage) =
            (self.limits.iter().copied().filter_map(number).min()?, number(self.usage)?);
        let stat = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let caches = self.caches.iter().filter_map(|key| field(&stat, key)).sum();
        let available = limit.saturating_sub(usage.saturating_sub(caches));
        Some(HostRoom { cgroup: Some(fs::metadata(group).ok()?.ino()), limit, available })
    }
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether each room is a cgroup's, its limit, and what is available.
    fn rooms(files: &[(&str, &str)]) -> Vec<(bool, u64, u64)> {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemTotal:  100 kB\nMemAvailable:  50 kB\n");
        for (path, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        limits_under(root.path())
            .iter()
            .map(|r| (r.cgroup.is_some(), r.limit, r.available))
            .collect()
    }

    const MACHINE: (bool, u64, u64) = (false, 102_400, 51_200);

    #[test]
    fn without_a_cgroup_limit_the_machine_counts() {
        let files = [("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(rooms(&files), [MACHINE]);
    }

    #[test]
    fn a_parent_groups_limit_counts_and_its_page_cache_is_available() {
        let files = [
            ("proc/self/cgroup", "0::/pod/container\n"),
            ("sys/fs/cgroup/pod/container/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/memory.current", "8000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 7\ninactive_file 300\nactive_file 200\n"),
        ];
        assert_eq!(rooms(&files), [MACHINE, (true, 9000, 1500)]);
    }

    #[test]
    fn the_limit_at_which_the_kernel_throttles_counts_too() {
        let files = [
            ("proc/self/cgroup", "0::/\n"),
            ("sys/fs/cgroup/memory.max", "max\n"),
            ("sys/fs/cgroup/memory.high", "5000\n"),
            ("sys/fs/cgroup/memory.current", "1000\n"),
        ];
        assert_eq!(rooms(&files), [MACHINE, (true, 5000, 4000)]);
    }

    #[test]
    fn version_1_is_read_where_a_container_mounts_only_its_own_group() {
        let files = [
            ("proc/self/cgroup", "4:memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(rooms(&files), [MACHINE, (true, 4000, 3000)]);
    }
}
