//! The terminal that stands in for the one on which a server was started. CRIU takes nothing else in
//! its place, so what the server writes there is passed on to its log.

use nix::{
    pty::{OpenptyResult, openpty},
    sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr},
};
use std::{
    fs::File,
    io,
    os::fd::OwnedFd,
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

/// How long the last lines may take once the server has ended.
const LAST_LINES: Duration = Duration::from_millis(500);

pub(crate) struct Terminal(OwnedFd);

/// Dropping it waits for the last lines.
pub(crate) struct Relay(Receiver<()>);

impl Terminal {
    /// Returns it and the server's end. A `shell_job` shares this process's session, and so it
    /// becomes that session's terminal.
    pub fn open(shell_job: bool) -> io::Result<(Self, OwnedFd)> {
        let OpenptyResult { master, slave } = openpty(None, None)?;
        if shell_job {
            rustix::process::ioctl_tiocsctty(&slave)?;
        }
        Ok((Self(master), slave))
    }

    /// Starts to pass its output on to stderr.
    pub fn relay(self) -> Relay {
        if let Ok(mut modes) = tcgetattr(&self.0) {
            modes.output_flags.remove(OutputFlags::OPOST);
            let _ = tcsetattr(&self.0, SetArg::TCSANOW, &modes);
        }
        let ((running, ended), mut output) = (mpsc::channel(), File::from(self.0));
        thread::spawn(move || {
            // A server must not block on a log that has failed, nor get a hang-up.
            let _ = io::copy(&mut output, &mut io::stderr())
                .or_else(|_| io::copy(&mut output, &mut io::sink()));
            std::mem::forget(output);
            drop::<mpsc::Sender<()>>(running);
        });
        Relay(ended)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.0.recv_timeout(LAST_LINES);
    }
}
