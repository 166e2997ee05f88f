//! A restored copy whose old pids were taken has a pid namespace and a `/proc` of its own. CRIU must save it
//! from in there.

use gpuckpt_host::Target;
use gpuckpt_protocol::Failure;
use gpuckpt_snapshot::PARENT_COMMAND;
use nix::sched::{CloneFlags, setns, unshare};
use std::{
    env,
    fs::File,
    io,
    os::{
        fd::AsRawFd,
        unix::{fs::MetadataExt, process::CommandExt},
    },
    path::Path,
    process::{Command, ExitStatus},
    thread,
};

/// The process's pid in such a namespace, unless it is in none, or the caller is in there too.
pub fn pid_inside(process: Target) -> Option<u32> {
    let ((namespace, pid), own) =
        (process.own_name().ok()?, Target(std::process::id()).own_name().ok()?.0);
    let mut above = std::iter::successors(process.parent(), |it| it.parent());
    let first = above.find(|it| it.own_name().is_ok_and(|name| name == (namespace, 1)))?;
    let is_ours = first.command_line().ends_with(&format!("gpuckpt {PARENT_COMMAND}"));
    (namespace != own && is_ours).then_some(pid)
}

/// Fails if `folder` is another one for `process`, as in its own `/dev/shm`. That would end with the process.
pub fn must_share(process: Target, folder: &Path) -> Result<(), Failure> {
    let id = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    let existing = folder.ancestors().find_map(|it| it.canonicalize().ok()).unwrap_or_default();
    let inside = process.path("root").join(existing.strip_prefix("/").unwrap_or(&existing));
    if id(&existing) == id(&inside) {
        return Ok(());
    }
    let why = format!(
        "it is a restored copy with mounts of its own, and sees another {existing:?}; choose a folder elsewhere"
    );
    Err(Failure::refusal(why).of(process.0))
}

/// Runs this very command again, in the namespaces of `process`, where that has the pid `inside`.
pub fn run_again(process: Target, inside: u32) -> Result<ExitStatus, Failure> {
    let run = || {
        let (program, folder) = (File::open("/proc/self/exe")?, env::current_dir()?);
        let (pids, mounts) =
            (File::open(process.path("ns/pid"))?, File::open(process.path("ns/mnt"))?);
        unshare(CloneFlags::CLONE_FS)?;
        setns(pids, CloneFlags::CLONE_NEWPID)
            .and_then(|()| setns(mounts, CloneFlags::CLONE_NEWNS))?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        let mut words = Vec::from_iter(env::args_os().skip(1));
        let after_the_name =
            words.iter().position(|word| word == "snapshot").map_or(0, |place| place + 1);
        words.insert(after_the_name, format!("--inside={inside}").into());
        command.arg0("gpuckpt").args(words).current_dir(folder).status()
    };
    let status: io::Result<_> =
        thread::scope(|scope| scope.spawn(run).join()).expect("it does not panic");
    status.map_err(|error| {
        Failure::refusal(format!("cannot enter its pid namespace: {error}; a snapshot needs root"))
            .of(process.0)
    })
}
