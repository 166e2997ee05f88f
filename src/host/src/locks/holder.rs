//! Who holds a lock, and how long they are waited for.

use crate::Target;
use gpuckpt_protocol::units::plain;
use rustix::process::geteuid;
use std::{
    fmt, io, thread,
    time::{Duration, Instant},
};

/// How long a lock counts whose holder [is a squatter](Holder::is_squatter).
pub const SQUATTER_LIMIT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(2);

/// The holder of a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// A process in the caller's pid namespace.
    Process(Target),
    /// A process outside of it, as in another container.
    Unseen,
    /// An open file description, which gpuckpt never locks with.
    OpenFile,
}

impl Holder {
    /// From the pid that the kernel reports for a lock.
    pub fn of(pid: i32) -> Self {
        match pid {
            1.. => Self::Process(Target(pid.cast_unsigned())),
            0 => Self::Unseen,
            _ => Self::OpenFile,
        }
    }

    /// Whether it is neither root's nor the caller's.
    fn is_stranger(self) -> bool {
        match self {
            Self::Process(process) => {
                !process.user().is_some_and(|user| [0, geteuid().as_raw()].contains(&user))
            }
            Self::Unseen => false,
            Self::OpenFile => true,
        }
    }

    /// Whether it is another user's, and is not a process under gpuckpt that gets on with a command.
    pub fn is_squatter(self) -> bool {
        let is_at_work = || matches!(self, Self::Process(it) if it.is_served() && !it.is_stopped());
        self.is_stranger() && !is_at_work()
    }

    /// Whether a signal or a debugger has stopped it.
    pub fn is_stopped(self) -> bool {
        matches!(self, Self::Process(process) if process.is_stopped())
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let process = match self {
            Self::Process(process) => process,
            Self::Unseen => return f.write_str("a process in another pid namespace"),
            Self::OpenFile => return f.write_str("another program"),
        };
        write!(f, "process {} ({}", process.0, plain(&process.name()))?;
        if let Some(user) = process.user().filter(|_| self.is_stranger()) {
            write!(f, ", of user {user}")?;
        }
        f.write_str(if self.is_stopped() { ", stopped)" } else { ")" })
    }
}

/// How a wait for a lock has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waited {
    /// Nobody is in the way.
    Free,
    /// The caller should go on, although the lock is held.
    PassedOver(Holder),
    /// It is still held at the limit.
    Held(Holder),
}

/// Calls `attempt` until it finds nobody in the way, for up to `limit`.
///
/// A squatter is passed over after [`SQUATTER_LIMIT`]. With `force`, so is a stopped process
/// at once, and any other at the limit.
pub fn wait(
    limit: Duration,
    force: bool,
    mut attempt: impl FnMut() -> io::Result<Option<Holder>>,
) -> io::Result<Waited> {
    let start = Instant::now();
    while let Some(holder) = attempt()? {
        let is_over = start.elapsed() >= limit;
        if (force && (is_over || holder.is_stopped()))
            || (start.elapsed() >= SQUATTER_LIMIT && holder.is_squatter())
        {
            return Ok(Waited::PassedOver(holder));
        }
        if is_over {
            return Ok(Waited::Held(holder));
        }
        thread::sleep(POLL);
    }
    Ok(Waited::Free)
}
