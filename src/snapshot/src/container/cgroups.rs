//! Finds the files through which CRIU joins the caller's cgroups.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

const MOUNTS: &str = "/sys/fs/cgroup";

/// Opens `cgroup.procs` in each cgroup of the `theirs` that the broker is not in already.
pub fn open_procs(theirs: &str) -> io::Result<Vec<File>> {
    let (own, is_hybrid) =
        (fs::read_to_string("/proc/self/cgroup")?, Path::new(MOUNTS).join("unified").is_dir());
    let open = |line: &str| {
        let folder = folder_of(line, is_hybrid).ok_or(io::ErrorKind::NotFound.into());
        folder.and_then(|it| File::options().write(true).open(it.join("cgroup.procs"))).map_err(|error| {
            io::Error::other(format!(
                "cannot join the container's cgroup {line:?}: {error}; the daemon needs the machine's cgroup namespace, and {MOUNTS} writable"
            ))
        })
    };
    theirs.lines().filter(|line| !own.lines().any(|own| own == *line)).map(open).collect()
}

/// A line of `/proc/PID/cgroup` reads `4:cpu,cpuacct:/path`, or `0::/path` for version 2.
fn folder_of(line: &str, is_hybrid: bool) -> Option<PathBuf> {
    let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
    let hierarchy = match controllers {
        "" if is_hybrid => "unified",
        _ => controllers.trim_start_matches("name="),
    };
    let is_in_sight = path.split('/').all(|name| name != "..");
    is_in_sight.then(|| Path::new(MOUNTS).join(hierarchy).join(path))
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_version_of_cgroups_has_its_folder_and_one_out_of_sight_has_none() {
        for (line, is_hybrid, folder) in [
            ("0::/kubepods/pod1/a:b", false, Some("/sys/fs/cgroup/kubepods/pod1/a:b")),
            ("0::/a", true, Some("/sys/fs/cgroup/unified/a")),
            ("4:cpu,cpuacct:/a", true, Some("/sys/fs/cgroup/cpu,cpuacct/a")),
            ("1:name=systemd:/a", true, Some("/sys/fs/cgroup/systemd/a")),
            ("0::/../../pod2/b", false, None),
        ] {
            assert_eq!(super::folder_of(line, is_hybrid), folder.map(Into::into));
        }
    }
}
