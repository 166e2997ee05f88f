//! Runs a program whose whole tree ends with the process that has asked for it, however that ends.
//!
//! A guardian stands between the two, with a socket to the asker as its standard input. It adopts the
//! program's orphans, so none leaves its sight. When the socket or the program ends, it ends the rest.

use crate::Target;
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{
        Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, set_child_subreaper,
        wait,
    },
};
use std::{
    collections::BTreeSet,
    env,
    ffi::OsString,
    io::{self, Read},
    net::Shutdown,
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

/// The hidden subcommand with which the running program must call [`be_guardian`].
pub const GUARDIAN_COMMAND: &str = "guardian";
/// How long a program has between `SIGTERM` and `SIGKILL`.
const GRACE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(20);

/// A program under its guardian. Dropping this ends its tree, and waits for that.
pub struct Guarded {
    guardian: Child,
    lifeline: UnixStream,
    /// The program's process.
    pub pid: u32,
}

impl Guarded {
    /// Runs this very program again with `words`. `prepare` may set its environment, user and output.
    pub fn spawn(words: &[OsString], prepare: impl FnOnce(&mut Command)) -> io::Result<Self> {
        let (mut lifeline, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        // A terminal's Ctrl-C is then for the asker alone, which decides what ends when.
        command
            .args([GUARDIAN_COMMAND, "--"])
            .args(words)
            .stdin(OwnedFd::from(theirs))
            .process_group(0);
        prepare(&mut command);
        let (mut guardian, mut pid) = (command.spawn()?, [0; 4]);
        drop(command);
        lifeline.read_exact(&mut pid).inspect_err(|_| _ = guardian.wait())?;
        Ok(Self { guardian, lifeline, pid: u32::from_ne_bytes(pid) })
    }

    /// Waits up to `patience` for the tree to have ended, and returns how the program did.
    pub fn wait_for(&mut self, patience: Duration) -> Option<ExitStatus> {
        if !is_ready(&self.lifeline, patience) {
            return None;
        }
        // If the guardian was killed, most of the tree is still in its group.
        let _ = kill_process_group(Pid::from_child(&self.guardian), Signal::KILL);
        self.guardian.wait().ok()
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let _ = (self.lifeline.shutdown(Shutdown::Write), self.guardian.wait());
    }
}

fn is_ready(socket: impl std::os::fd::AsFd, patience: Duration) -> bool {
    let mut watched = [PollFd::new(&socket, PollFlags::IN)];
    poll(&mut watched, patience.try_into().ok().as_ref()).is_ok_and(|ready| ready > 0)
}

/// Is the guardian, and returns the program's exit code as a shell would give it.
pub fn be_guardian(words: &[OsString]) -> io::Result<u8> {
    set_child_subreaper(Some(getpid()))?;
    let program = Command::new(env::current_exe()?).args(words).stdin(Stdio::null()).spawn()?;
    let (program, lifeline) = (Pid::from_child(&program), rustix::stdio::stdin());
    let _ = rustix::io::write(lifeline, &program.as_raw_pid().to_ne_bytes());
    let (mut code, mut kill_at) = (None, None);
    while code.is_none() && kill_at.is_none_or(|at| Instant::now() < at) {
        if kill_at.is_some() {
            thread::sleep(TICK);
        } else if is_ready(lifeline, 5 * TICK) {
            let _ = kill_process(program, Signal::TERM);
            kill_at = Some(Instant::now() + GRACE);
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let signal = status.terminating_signal().map(|signal| 128 + signal);
            code = code.or(status.exit_status().or(signal).filter(|_| pid == program));
        }
    }
    let own = Target(std::process::id());
    while wait(WaitOptions::NOHANG).is_ok() {
        let tree = Target::with_descendants(&BTreeSet::from([own]));
        for pid in
            tree.iter().filter(|it| **it != own).filter_map(|it| Pid::from_raw(it.0.cast_signed()))
        {
            let _ = kill_process(pid, Signal::KILL);
        }
        thread::sleep(TICK);
    }
    Ok(code.unwrap_or(128 + libc::SIGKILL) as u8)
}
