//! Stays with a child for as long as it lives.

use gpuckpt_host::Target;
use nix::{
    libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use signal_hook::iterator::Signals;

/// Collects the signals that are meant for a child.
pub struct SignalForwarder {
    child: Pid,
    signals: Signals,
}

impl SignalForwarder {
    /// From here on, those signals no longer end this process.
    pub fn new(child: Target) -> Self {
        let signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]);
        Self {
            child: Pid::from_raw(child.0.cast_signed()),
            signals: signals.expect("they can be handled"),
        }
    }

    /// Passes them on, reaps every child, and returns that one's exit code as a shell would.
    pub fn forward_until_exit(mut self) -> u8 {
        loop {
            match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) if pid == self.child => return code as u8,
                Ok(WaitStatus::Signaled(pid, signal, _)) if pid == self.child => {
                    return 128 + signal as u8;
                }
                Ok(WaitStatus::StillAlive) => {
                    for signal in self.signals.wait().filter(|&signal| signal != SIGCHLD) {
                        let _ = kill(self.child, Signal::try_from(signal).ok());
                    }
                }
                Ok(_) => {}
                Err(_) => return 1,
            }
        }
    }
}
