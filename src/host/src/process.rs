//! What `/proc` shows of a process, and of gpuckpt in it.

use rustix::process::geteuid;
use std::{collections::BTreeSet, fs, io, os::unix::fs::MetadataExt, path::PathBuf};

const SHIM: &str = "libgpuckpt";
/// The name of the thread that answers on the control socket.
pub const CONTROL_THREAD: &str = "gpuckpt-control";

/// A process, by its pid as the caller sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target(pub u32);

impl Target {
    /// One of its files in `/proc`.
    pub fn path(self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.0).into()
    }

    /// The value that follows `key` in its `status` file.
    pub fn status_field(self, key: &str) -> Option<String> {
        let status = fs::read(self.path("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
    }

    /// The id of its session in each pid namespace, from the caller's to its own.
    pub fn sessions(self) -> Vec<u32> {
        self.ids("NSsid:")
    }

    fn ids(self, key: &str) -> Vec<u32> {
        let ids = self.status_field(key).unwrap_or_default();
        ids.split_whitespace().filter_map(|id| id.parse().ok()).collect()
    }

    /// Its effective user.
    pub fn user(self) -> Option<u32> {
        self.ids("Uid:").get(1).copied()
    }

    /// Its supplementary groups.
    pub fn groups(self) -> Vec<u32> {
        self.ids("Groups:")
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(self) -> bool {
        self.status_field("State:").is_some_and(|state| state.starts_with(['t', 'T']))
    }

    /// The process that this id belongs to, if it is a thread's.
    pub fn process(self) -> Self {
        self.status_field("Tgid:").and_then(|pid| pid.parse().ok()).map_or(self, Self)
    }

    /// Whether the process exists and has not ended. A caller that has no descriptor left to find out
    /// with is told that it has not.
    pub fn is_alive(self) -> bool {
        let Some(state) = self.status_field("State:") else { return self.path("status").exists() };
        // A process whose main thread has ended shows as a zombie too.
        !state.starts_with(['Z', 'X'])
            || self.status_field("Threads:").is_some_and(|threads| threads != "1")
    }

    /// Where its stack starts, which tells one program from the next that it runs with `exec`. `None` if
    /// the caller may not know.
    pub fn stack_start(self) -> Option<u64> {
        self.stat_field(28).filter(|&start| start != 0)
    }

    /// When it started, which tells it from a later process with its pid.
    pub fn start_time(self) -> Option<u64> {
        self.stat_field(22)
    }

    /// One of the numbers in its `stat` file, as proc(5) counts them.
    fn stat_field(self, number: usize) -> Option<u64> {
        let stat = fs::read(self.path("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        stat.rsplit_once(')')?.1.split_whitespace().nth(number - 3)?.parse().ok()
    }

    /// Its parent, unless that is in an outer pid namespace.
    pub fn parent(self) -> Option<Self> {
        self.status_field("PPid:")?.parse().ok().filter(|&pid| pid != 0).map(Self)
    }

    /// Under a bare `LD_PRELOAD`: whether it is the first process with the library, or a shell's job.
    pub fn is_top_process(self) -> bool {
        self.ids("NSpgid:").last() == self.ids("NSpid:").last()
            || !self.parent().is_some_and(|parent| parent.is_preloaded().unwrap_or(false))
    }

    /// `roots`, and every process that descends from one.
    pub fn with_descendants(roots: &BTreeSet<Self>) -> BTreeSet<Self> {
        let parent = |child: Self| Some((child, child.parent()?));
        let mut others: Vec<_> = all_processes().into_iter().flatten().filter_map(parent).collect();
        let mut found = roots.clone();
        while let Some(index) = others.iter().position(|(_, parent)| found.contains(parent)) {
            found.insert(others.swap_remove(index).0);
        }
        found
    }

    /// Whether a debugger or CRIU holds the thread that answers on its socket, or it is stopped.
    pub fn is_frozen(self) -> bool {
        self.threads().into_iter().any(|thread| {
            thread.status_field("Name:").is_some_and(|name| name == CONTROL_THREAD)
                && thread.is_stopped()
        })
    }

    /// Its threads.
    pub fn threads(self) -> Vec<Self> {
        let tasks = fs::read_dir(self.path("task")).into_iter().flatten().flatten();
        tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).map(Self).collect()
    }

    /// The process's pid namespace, and its pid there.
    pub fn own_name(self) -> io::Result<(u64, u32)> {
        let pids = self.ids("NSpid:");
        let namespace = match fs::metadata(self.path("ns/pid")) {
            // A process that is not dumpable hides the link even from its own user.
            Err(_) if pids.len() == 1 => fs::metadata("/proc/self/ns/pid"),
            namespace => namespace,
        };
        Ok((namespace?.ino(), pids.last().copied().unwrap_or(self.0)))
    }

    /// The short name of its program. Unlike the command line, it holds no secret.
    pub fn name(self) -> String {
        let name = fs::read(self.path("comm")).unwrap_or_default();
        String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into()
    }

    /// The command line, with spaces between the words.
    pub fn command_line(self) -> String {
        let words = fs::read(self.path("cmdline")).unwrap_or_default();
        String::from_utf8_lossy(&words).trim_end_matches('\0').replace('\0', " ")
    }

    /// Whether it has the library loaded.
    pub fn is_preloaded(self) -> io::Result<bool> {
        self.maps(SHIM)
    }

    /// Whether it has a CUDA context, which maps this device where NVML alone does not. A process that
    /// hides its mappings from the caller still shows the names of the driver's threads, and of ours.
    pub fn has_context(self) -> bool {
        self.maps("/dev/nvidia-uvm").unwrap_or_else(|_| self.has_thread(&["cuda", CONTROL_THREAD]))
    }

    fn has_thread(self, name_starts: &[&str]) -> bool {
        let mut names = self.threads().into_iter().map(Self::name);
        names.any(|name| name_starts.iter().any(|start| name.starts_with(start)))
    }

    fn maps(self, name: &str) -> io::Result<bool> {
        Ok(String::from_utf8_lossy(&fs::read(self.path("maps"))?).contains(name))
    }

    /// Whether it is in the caller's network namespace.
    pub fn shares_network(self) -> bool {
        let network = |path: PathBuf| fs::metadata(path).map(|file| file.ino()).ok();
        network(self.path("ns/net")) == network("/proc/self/ns/net".into())
    }

    /// Whether gpuckpt serves its CUDA calls, whether or not the caller can reach it.
    pub fn is_served(self) -> bool {
        self.has_thread(&[CONTROL_THREAD, "gpuckpt-signals"])
    }

    /// Whether it was started with `GPUCKPT_DISABLE`.
    pub fn is_disabled(self) -> bool {
        let variables = fs::read(self.path("environ")).unwrap_or_default();
        String::from_utf8_lossy(&variables)
            .split('\0')
            .filter_map(|variable| variable.strip_prefix("GPUCKPT_DISABLE="))
            .any(|value| gpuckpt_protocol::units::switch(value) == Ok(true))
    }
}

/// The processes that have the library loaded and that the caller may control, in pid order.
pub fn preloaded_processes() -> io::Result<Vec<Target>> {
    let is_own = |it: &Target| it.user() == Some(geteuid().as_raw()) && it.is_served();
    let mut targets: Vec<_> =
        all_processes()?.filter(|it| it.is_preloaded().unwrap_or_else(|_| is_own(it))).collect();
    targets.sort();
    Ok(targets)
}

/// Every process that the caller can see.
pub fn all_processes() -> io::Result<impl Iterator<Item = Target>> {
    let entries = fs::read_dir("/proc")?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).map(Target))
}
