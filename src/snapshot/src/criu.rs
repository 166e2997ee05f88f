//! Runs CRIU, and passes its reasons on.

use crate::{cannot, shared_files::SHM, watchdog};
use gpuckpt_host::{OpenFolder, locks::lock_folder};
use gpuckpt_protocol::{ErrorKind, Failure, broker::Dump, units};
use serde::{Deserialize, Serialize};
use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

const OLDEST: u32 = 4;
/// Debian puts it where only root's `PATH` looks.
const PROGRAMS: [&str; 3] = ["criu", "/usr/sbin/criu", "/usr/local/sbin/criu"];
const LOG: &str = "criu.log";
/// What it says in most failures, or without any.
const NOISE: [&str; 5] = [
    "Dumping FAILED",
    "Restoring FAILED",
    "RLIMIT_NOFILE for self",
    "Unable to detach",
    "Pre-dumping",
];
/// Long enough for another command's CRIU to save a large server.
const LOCK_LIMIT: Duration = Duration::from_secs(120);
/// How long CRIU may go without moving a byte.
const STALL: Duration = Duration::from_secs(120);
const MAX_REASONS: usize = 4;
const OLD_LINK: &str = "an earlier run of CRIU has left link_remap.* files in that folder; remove \
                        them, unless another tool's checkpoint needs them";

/// A CRIU that is new enough.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Criu(PathBuf);

/// Keeps dumps and restores apart, since CRIU's links in `/dev/shm` have the same names in each.
pub(crate) fn take_lock() -> Result<Option<File>, Failure> {
    lock_folder(Path::new(SHM), LOCK_LIMIT)
}

/// What every dump gets. CRIU keeps a deleted file that is still open, up to the ghost limit.
pub(crate) fn dump_options(order: &Dump) -> impl Iterator<Item = String> {
    let fixed = ["--link-remap", "--skip-in-flight", "--ghost-limit=1G"].map(String::from);
    let externals = order.externals.iter().map(|name| format!("--external={name}"));
    fixed.into_iter().chain([format!("--tree={}", order.root)]).chain(externals)
}

/// The option with which a restore takes one of its own descriptors for the file that it knows by this `name`.
pub(crate) fn inherit(descriptor: i32, name: &str) -> String {
    format!("--inherit-fd=fd[{descriptor}]:{name}")
}

/// Fails unless a CRIU that is new enough is there, and finds the kernel and its rights sufficient.
pub fn check_criu() -> Result<PathBuf, String> {
    let Criu(program) = Criu::find().map_err(|failure| failure.message)?;
    let checked = Command::new(&program).arg("check").env_remove("LD_PRELOAD").output();
    let output = checked.map_err(|error| format!("cannot run {program:?}: {error}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let reason = said.lines().next().unwrap_or_default().trim();
    output.status.success().then_some(program).ok_or(format!(
        "`criu check` says {reason:?}; run as root, and in a container with --privileged"
    ))
}

impl Criu {
    pub fn find() -> Result<Self, Failure> {
        let chosen = env::var("GPUCKPT_CRIU").map(|path| units::unquote(&path).to_owned());
        let programs = match chosen.as_deref() {
            Ok(path) if !path.is_empty() => vec![path],
            _ => PROGRAMS.to_vec(),
        };
        let ask = |program: &&str| {
            let output = Command::new(program).arg("--version").env_remove("LD_PRELOAD").output();
            Some((PathBuf::from(program), output.ok()?.stdout))
        };
        let advice = format!("install CRIU {OLDEST} or newer, or set GPUCKPT_CRIU to its path");
        let Some((program, output)) = programs.iter().find_map(ask) else {
            return Err(Failure::refusal(format!("cannot run {:?}; {advice}", programs[0])));
        };
        let text = String::from_utf8_lossy(&output);
        let version = text.split_whitespace().nth(1).unwrap_or("unknown");
        match version.split('.').next().and_then(|major| major.parse().ok()) {
            Some(OLDEST..) => Ok(Self(program)),
            _ => Err(Failure::refusal(format!("{program:?} has version {version}; {advice}"))),
        }
    }

    /// `work` is an empty folder for its log.
    pub fn command(&self, action: &str, images: &Path, saves_tcp: bool, work: &Path) -> Command {
        let mut command = Command::new(&self.0);
        let option = |name: &str, path: &Path| [OsString::from(name), path.into()];
        command
            .args([action, "--log-file", LOG, "--ext-unix-sk", "--file-locks"])
            .args(option("--images-dir", images))
            .args(option("--work-dir", work))
            // It finds no plugin there. The GPUs are our part.
            .args(option("--libdir", work))
            // A copy belongs to whoever restores it, and not to the original's service.
            .arg("--manage-cgroups=ignore")
            // No packet comes from outside to a connection whose two ends are frozen.
            .args(if saves_tcp {
                &["--tcp-established", "--network-lock=skip"][..]
            } else {
                &["--tcp-close"]
            })
            .env_remove("LD_PRELOAD")
            .stdin(Stdio::null());
        command
    }

    /// Runs a [`Self::command`]. A failure has the errors in its log, and those on any piped stderr.
    pub fn run(&self, command: &mut Command, images: &Path, work: &Path) -> Result<(), Failure> {
        self.finish(command.spawn(), images, work, None)
    }

    /// The same for one that has been started, and whose `stderr` may be a file in `work`.
    pub fn finish(
        &self,
        child: io::Result<Child>,
        images: &Path,
        work: &Path,
        stderr: Option<&str>,
    ) -> Result<(), Failure> {
        let output = child.and_then(|child| watchdog::wait(child, images, STALL));
        let Some(output) = output.map_err(cannot("run", &self.0))? else {
            let why = format!("CRIU was ended, since it had made no progress for {STALL:?}");
            return Err(Failure::with_kind(why, ErrorKind::NotReady));
        };
        if output.status.success() {
            return Ok(());
        }
        let [log, stderr] =
            [read_log(work, LOG), stderr.map_or(output.stderr, |name| read_log(work, name))]
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let reasons = reasons(&log, &stderr).unwrap_or_else(|| output.status.to_string());
        Err(Failure::refusal(format!("CRIU failed: {reasons}")))
    }
}

/// A confined CRIU's user owns the folder, and could put a link there.
fn read_log(work: &Path, name: &str) -> Vec<u8> {
    let (file, mut bytes) =
        (OpenFolder::open_to_read(work).and_then(|it| it.file(name)), Vec::new());
    let _ = file.map(|mut it| it.read_to_end(&mut bytes));
    bytes
}

fn reasons(log: &str, stderr: &str) -> Option<String> {
    let errors = log.lines().filter_map(|line| line.find("Error (").map(|start| &line[start..]));
    let lines =
        stderr.lines().filter(|line| !line.is_empty() && !line.contains("Warn  (")).chain(errors);
    let lines = lines.filter(|line| !NOISE.iter().any(|noise| line.contains(noise)));
    let mut lines = Vec::from_iter(lines.take(MAX_REASONS));
    if lines.iter().any(|line| line.contains("Can't link remap") && line.ends_with("File exists")) {
        lines.push(OLD_LINK);
    }
    Some(lines.join("; ")).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_causes_are_taken_from_a_log() {
        let log = "Warn  (criu/kerndat.c:1): old\n  42: Error (criu/sk-unix.c:2): unix: External\n\
                   Error (criu/cr-dump.c:3): Dumping FAILED.\n";
        let expected = "it needs root; Error (criu/sk-unix.c:2): unix: External";
        assert_eq!(super::reasons(log, "it needs root\n").unwrap(), expected);
        assert_eq!(super::reasons("", ""), None);
    }

    #[test]
    fn a_link_that_is_in_the_way_comes_with_its_remedy() {
        let error = "Error (criu/files-reg.c:1159): Can't link remap to /dev/shm/sem.aczS5F";
        let reasons = |cause| super::reasons(&format!("{error}: {cause}\n"), "").unwrap();
        assert!(reasons("File exists").ends_with(super::OLD_LINK));
        assert!(reasons("Permission denied").ends_with("denied"));
    }
}
