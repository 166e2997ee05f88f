//! Ends a server whose `gpuckpt run` has been killed, as would happen without `--repo`, where the two are one
//! process. The same line would otherwise start a second copy beside it.

use gpuckpt_host::Target;
use gpuckpt_snapshot::this_program;
use std::{
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

/// The hidden subcommand that calls [`be_reaper`].
pub const COMMAND: &str = "reaper";

/// A process that watches this one. Dropping this dismisses it.
pub struct Reaper(Child);

impl Reaper {
    pub fn start(root: u32) -> io::Result<Self> {
        let mut command = Command::new(this_program());
        command.arg0("gpuckpt").args([COMMAND, &root.to_string()]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let _ = (self.0.stdin.take().map(|mut line| writeln!(line)), self.0.wait());
    }
}

pub fn be_reaper(root: Target) {
    let identity = || root.start_time().filter(|_| root.is_alive());
    let before = identity();
    // Where every process gets SIGTERM, as under systemd, this one must stay.
    let _ = nix::sys::signal::SigSet::all().thread_block();
    if io::stdin().read(&mut [0]).is_ok_and(|count| count == 0)
        && before.is_some()
        && identity() == before
    {
        gpuckpt_snapshot::end(root);
    }
}
