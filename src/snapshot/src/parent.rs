//! The process under which a tree is restored. It runs CRIU, passes signals on to the tree's root, and
//! ends as that does.
//!
//! CRIU gives each process its old pid. Where those are taken, this is the first process of a new pid
//! namespace, with a `/proc` and a `/dev/shm` of its own.

use crate::{
    Folder, Manifest, SignalForwarder, cannot, criu::Criu, driver_sockets::DriverSocket,
    shared_files, stdio, terminal::Terminal,
};
use gpuckpt_host::Target;
use gpuckpt_protocol::Failure;
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        prctl::set_child_subreaper,
        signal::{Signal, kill},
        wait::wait,
    },
    unistd::{Pid, setsid},
};
use serde::{Deserialize, Serialize};
use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    os::fd::{AsFd, AsRawFd},
    process::{Child, Command, Stdio},
    thread,
};

/// The subcommand that calls [`be_parent`].
pub const PARENT_COMMAND: &str = "parent";

/// What it is told on its stdin. It answers on its stdout, and its stderr is the tree's output.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders {
    pub criu: Criu,
    pub folder: Folder,
    pub has_namespace: bool,
}

impl Orders {
    /// Starts the parent, and waits for CRIU.
    pub fn carry_out(&self, output: &File) -> Result<Child, Failure> {
        let spawn = || {
            // Only this thread's children are then in the namespace.
            if self.has_namespace {
                unshare(CloneFlags::CLONE_NEWPID)?;
            }
            let mut command = Command::new(env::current_exe()?);
            command.arg(PARENT_COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped());
            command.stderr(output.try_clone()?).spawn()
        };
        let spawned: io::Result<_> =
            thread::scope(|scope| scope.spawn(spawn).join()).expect("it does not panic");
        let mut parent = spawned.map_err(|error| {
            Failure::refusal(format!(
                "cannot start the server's parent: {error}; a restore needs root"
            ))
        })?;
        let (orders, answers) =
            parent.stdin.as_mut().zip(parent.stdout.take()).expect("both are piped");
        let _ = writeln!(orders, "{}", serde_json::to_string(self).unwrap_or_default());
        let answer =
            BufReader::new(answers).lines().next().and_then(Result::ok).unwrap_or_default();
        let answer = serde_json::from_str(&answer)
            .unwrap_or(Err(Failure::refusal("the server's parent has ended")));
        answer.inspect_err(|_| _ = parent.wait()).map(|()| parent)
    }

    /// Returns the root's pid in this namespace, and its terminal.
    fn follow(&self) -> Result<(u32, Option<Terminal>), Failure> {
        let manifest = self.folder.read()?;
        let _ = (setsid(), set_child_subreaper(true));
        if self.has_namespace {
            isolate(&self.folder, !manifest.shared_files.is_empty())
                .map_err(cannot("mount over", "/proc"))?;
            // CRIU's own processes must not take the pids that it is about to need.
            let last = manifest.ids.iter().max().unwrap_or(&1);
            let _ = fs::write("/proc/sys/kernel/ns_last_pid", last.to_string());
        }
        let root = shared_files::restore(&manifest.shared_files, &self.folder)
            .map_err(cannot("fill", shared_files::SHM))
            .and_then(|()| self.run_criu(&manifest));
        shared_files::remove_links(&manifest.shared_files);
        root
    }

    fn run_criu(&self, manifest: &Manifest) -> Result<(u32, Option<Terminal>), Failure> {
        let work = tempfile::tempdir().map_err(cannot("make a folder in", env::temp_dir()))?;
        let (mut command, pid_file) = (
            self.criu.command("restore", &self.folder.criu(), manifest, work.path()),
            work.path().join("pid"),
        );
        let output =
            io::stderr().as_fd().try_clone_to_owned().map_err(cannot("use", "/dev/stderr"))?;
        command
            .args(["--restore-detached", "--pidfile"])
            .arg(&pid_file)
            .args(stdio::inherit(&manifest.outlets));
        let terminal = manifest.terminal.then(|| Terminal::open(manifest.shell_job)).transpose();
        let terminal = terminal.map_err(cannot("open", "/dev/ptmx"))?.map(|(ours, theirs)| {
            command.stdin(theirs);
            ours
        });
        let sockets = manifest.driver_sockets.iter().filter(|_| self.has_namespace);
        let sockets = sockets.map(DriverSocket::renew).collect::<io::Result<Vec<_>>>();
        let sockets = sockets.map_err(|error| {
            Failure::refusal(format!("cannot make the driver's socket: {error}"))
        })?;
        command.args(sockets.iter().map(|(_, option)| option));
        self.criu.run(command.stdout(output), &self.folder.criu(), work.path())?;
        let pid = fs::read_to_string(&pid_file).map_err(cannot("read", &pid_file))?;
        Ok((pid.trim().parse().map_err(cannot("read", &pid_file))?, terminal))
    }
}

/// Tells the parent whether the tree has been resumed. If not, or without a word, it ends the tree.
pub(crate) fn conclude(parent: &mut Child, is_resumed: bool) {
    let orders = parent.stdin.take().filter(|_| is_resumed);
    match orders {
        Some(mut orders) => _ = writeln!(orders),
        None => _ = parent.wait(),
    }
}

fn end_tree() {
    let own = Target(std::process::id());
    for process in Target::with_descendants(&[own].into()).into_iter().filter(|&other| other != own)
    {
        let _ = kill(Pid::from_raw(process.0.cast_signed()), Signal::SIGKILL);
    }
    while wait().is_ok() {}
}

fn isolate(folder: &Folder, with_shm: bool) -> io::Result<()> {
    let new = |kind: &str, at: &str| {
        mount(Some(kind), at, Some(kind), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, None::<&str>)
    };
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    new("proc", "/proc")?;
    if !with_shm {
        return Ok(());
    }
    let (place, snapshot) = (folder.0.canonicalize()?, File::open(&folder.0)?);
    new("tmpfs", shared_files::SHM)?;
    if place.starts_with(shared_files::SHM) {
        fs::create_dir_all(&place)?;
        let hidden = format!("/proc/self/fd/{}", snapshot.as_raw_fd());
        mount(Some(&*hidden), &place, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    Ok(())
}

/// Is the parent of a restored tree, and returns the exit code of its root.
pub fn be_parent() -> u8 {
    let mut lines = io::stdin().lines().map_while(Result::ok);
    let orders = serde_json::from_str(&lines.next().unwrap_or_default())
        .map_err(cannot("read", "/dev/stdin"));
    let root = orders.and_then(|orders: Orders| orders.follow());
    let root = root.map(|(root, terminal)| (SignalForwarder::new(Target(root)), terminal));
    let answer = serde_json::to_string(&root.as_ref().map(drop)).unwrap_or_default();
    let _ = (writeln!(io::stdout(), "{answer}"), env::set_current_dir("/"));
    let Ok((forwarder, terminal)) = root else { return 1 };
    let _relay = terminal.map(Terminal::relay);
    if lines.next().is_none() {
        end_tree();
    }
    forwarder.forward_until_exit()
}
