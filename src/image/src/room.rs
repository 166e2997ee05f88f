//! How much host memory the process may still use.

use std::{fs, path::Path};

/// The tightest of the machine's and the cgroups' memory limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// The limit, in bytes.
    pub limit: u64,
    /// What is free under it or can be reclaimed, in bytes.
    pub available: u64,
}

/// Where a cgroup version keeps its figures.
struct Controller {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    caches: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    caches: ["total_active_file", "total_inactive_file"],
};
const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    caches: ["active_file", "inactive_file"],
};

impl Room {
    /// Reads the limits, or returns `None` where `/proc` does not tell.
    pub fn measure() -> Option<Self> {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Option<Self> {
        let meminfo = fs::read_to_string(root.join("proc/meminfo")).ok()?;
        let mut rooms = vec![Self {
            limit: field(&meminfo, "MemTotal:")? << 10,
            available: field(&meminfo, "MemAvailable:")? << 10,
        }];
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
        rooms.into_iter().min_by_key(|room| room.available)
    }
}

impl Controller {
    fn room(&self, group: &Path) -> Option<Room> {
        let number = |file| fs::read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
        let (limit, usage) = (number(self.limit)?, number(self.usage)?);
        let stat = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let caches = self.caches.iter().filter_map(|key| field(&stat, key)).sum();
        Some(Room { limit, available: limit.saturating_sub(usage.saturating_sub(caches)) })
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

    fn room(files: &[(&str, &str)]) -> Option<Room> {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemTotal:  100 kB\nMemAvailable:  50 kB\n");
        for (path, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Room::under(root.path())
    }

    #[test]
    fn without_a_cgroup_limit_the_machine_counts() {
        let files = [("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(room(&files), Some(Room { limit: 102_400, available: 51_200 }));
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
        assert_eq!(room(&files), Some(Room { limit: 9000, available: 1500 }));
    }

    #[test]
    fn version_1_is_read_where_a_container_mounts_only_its_own_group() {
        let files = [
            ("proc/self/cgroup", "4:memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(room(&files), Some(Room { limit: 4000, available: 3000 }));
    }
}
