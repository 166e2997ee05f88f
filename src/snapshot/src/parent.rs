//! The process under which a tree is restored. It runs CRIU, passes signals on to the tree's root, and
//! ends as that does.
//!
//! CRIU gives each process its old pid. Where those are taken, this is the first process of a new pid
//! namespace, with a `/proc` and a `/dev/shm` of its own.

use crate::{
    Folder, Manifest, SignalForwarder, cannot,
    criu::{Criu, inherit},
    criu_images::Images,
    driver_sockets::DriverSocket,
    memory_fill::{Filler, fill_failed},
    outer_files::StandIn,
    shared_files, stdio,
    terminal::Terminal,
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
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    thread,
};

/// The subcommand that calls [`be_parent`].
pub const PARENT_COMMAND: &str = "parent";

/// What it is told on its stdin, a socket, on which it answers. Its stdout and stderr are the tree's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders {
    pub criu: Criu,
    pub folder: Folder,
    pub has_namespace: bool,
    /// Whether the memory may be filled from many threads.
    pub fills: bool,
    pub stand_ins: Vec<StandIn>,
}

/// The parent of a tree that CRIU has restored.
pub(crate) struct Parent {
    pub process: Child,
    line: UnixStream,
}

impl Orders {
    /// Starts the parent, and waits for CRIU.
    pub fn carry_out(&self, [stdout, stderr]: &[File; 2]) -> Result<Parent, Failure> {
        let spawn = || {
            // Only this thread's children are then in the namespace.
            if self.has_namespace {
                unshare(CloneFlags::CLONE_NEWPID)?;
            }
            let ((line, theirs), mut command) =
                (UnixStream::pair()?, Command::new(crate::this_program()));
            command.arg0("gpuckpt").arg(PARENT_COMMAND).stdin(OwnedFd::from(theirs));
            let process =
                command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
            Ok(Parent { process, line })
        };
        let spawned: io::Result<_> =
            thread::scope(|scope| scope.spawn(spawn).join()).expect("it does not panic");
        let mut parent = spawned.map_err(|error| {
            Failure::refusal(format!(
                "cannot start the server's parent: {error}; a restore needs root"
            ))
        })?;
        let _ = writeln!(parent.line, "{}", serde_json::to_string(self).unwrap_or_default());
        let answer =
            BufReader::new(&parent.line).lines().next().and_then(Result::ok).unwrap_or_default();
        let answer = serde_json::from_str(&answer)
            .unwrap_or(Err(Failure::refusal("the server's parent has ended")));
        answer.inspect_err(|_| _ = parent.process.wait()).map(|()| parent)
    }

    /// Returns the root's pid in this namespace, and its terminal.
    fn follow(&self) -> Result<(u32, Option<Terminal>), Failure> {
        let manifest = self.folder.read()?;
        let _ = (setsid(), set_child_subreaper(true));
        if self.has_namespace {
            isolate(&self.folder, !manifest.shared_files.is_empty())
                .map_err(cannot("mount over", "/proc"))?;
            stdio::reopen_output();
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
            self.criu.command("restore", &self.folder.criu(), manifest.saves_tcp, work.path()),
            work.path().join("pid"),
        );
        command
            .args(["--restore-detached", "--pidfile"])
            .arg(&pid_file)
            .args(manifest.shell_job.then_some("--shell-job"))
            .args(
                manifest
                    .outlets
                    .iter()
                    .flat_map(|it| it.names().map(|name| inherit(it.descriptor.into(), name))),
            );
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
        let stand_ins =
            self.stand_ins.iter().map(|it| it.open(manifest)).collect::<io::Result<Vec<_>>>();
        let stand_ins =
            stand_ins.map_err(cannot("open a file in the place of one of", &self.folder.0))?;
        let others = sockets.iter().chain(&stand_ins);
        command.args(others.map(|(name, file)| inherit(file.as_raw_fd(), name)));
        let images = Images(self.folder.criu());
        let filler = self.fills.then(|| Filler::new(&mut command, &images, work.path()));
        let filler = filler.transpose().map_err(fill_failed)?.flatten();
        filler.iter().for_each(|_| Filler::add_script(&mut command, work.path()));
        let run = || {
            self.criu.run(
                command.stdout(Stdio::inherit()).stderr(Stdio::inherit()),
                &images.0,
                work.path(),
            )
        };
        Filler::run_beside(filler, run)?;
        let pid = fs::read_to_string(&pid_file).map_err(cannot("read", &pid_file))?;
        Ok((pid.trim().parse().map_err(cannot("read", &pid_file))?, terminal))
    }
}

impl Parent {
    /// Tells it whether the tree has been resumed. If not, or without a word, it ends the tree.
    pub fn conclude<T>(mut self, resumed: Result<T, Failure>) -> Result<(Child, T), Failure> {
        if resumed.is_ok() {
            let _ = writeln!(self.line);
        } else {
            drop(self.line);
            let _ = self.process.wait();
        }
        resumed.map(|it| (self.process, it))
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
    // It is started by its path in /proc.
    let _ = nix::sys::prctl::set_name(c"gpuckpt");
    let mut lines = io::stdin().lines().map_while(Result::ok);
    let orders = serde_json::from_str(&lines.next().unwrap_or_default())
        .map_err(cannot("read", "/dev/stdin"));
    let root = orders.and_then(|orders: Orders| orders.follow());
    let root = root.map(|(root, terminal)| (SignalForwarder::new(Target(root)), terminal));
    let answer = serde_json::to_string(&root.as_ref().map(drop)).unwrap_or_default();
    let _ = (
        rustix::io::write(rustix::stdio::stdin(), format!("{answer}\n").as_bytes()),
        env::set_current_dir("/"),
    );
    let Ok((forwarder, terminal)) = root.inspect_err(|_| end_tree()) else { return 1 };
    let _relay = terminal.map(Terminal::relay);
    if lines.next().is_none() {
        end_tree();
    }
    forwarder.forward_until_exit()
}
