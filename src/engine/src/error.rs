//! Why a command failed, and where that left the process.

use crate::{Obstacle, Phase, State};
use gpuckpt_cuda::{CallError, Code};
use std::{fmt, io, time::Duration};

/// What went wrong.
#[derive(Debug, thiserror::Error)]
pub enum Cause {
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] CallError),
    /// The host refused memory or a thread.
    #[error("the host refused {what}: {source}")]
    Host {
        /// What was asked for.
        what: String,
        /// The kernel's answer.
        source: io::Error,
    },
    /// The application did not come to rest.
    #[error("waited {timeout:?} for {what}; try again, or raise --timeout or GPUCKPT_TIMEOUT")]
    Timeout {
        /// What was still going on.
        what: &'static str,
        /// How long the wait was.
        timeout: Duration,
    },
    /// The driver has no checkpoint API.
    #[error(
        "this driver is older than 570 and cannot checkpoint a context; \
         use `suspend --keep-context` or GPUCKPT_KEEP_CONTEXT=1"
    )]
    OldDriver,
    /// The process has state that a suspend would break.
    #[error(transparent)]
    Obstacle(#[from] Obstacle),
    /// A driver-style action came out of order.
    #[error("the action does not apply in this state")]
    WrongState,
    /// A bug in gpuckpt.
    #[error("gpuckpt panicked, which is a bug")]
    Panic,
}

impl Cause {
    /// The code that the driver's checkpoint API gives for such a failure.
    pub fn code(&self) -> Code {
        match self {
            Self::Driver(error) => error.code,
            Self::Host { .. } => Code::OUT_OF_MEMORY,
            Self::Timeout { .. } => Code::NOT_READY,
            Self::OldDriver | Self::Obstacle(_) => Code::NOT_SUPPORTED,
            Self::WrongState => Code::ILLEGAL_STATE,
            Self::Panic => Code::UNKNOWN,
        }
    }
}

/// Where a failed command left the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// In this state, with every byte.
    Unharmed(State),
    /// The driver could not restore it, which is usually final.
    Harmed,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unharmed(State::Running) => "The process runs on",
            Self::Unharmed(State::Locked) => "The process is locked, with its memory on the GPU",
            Self::Unharmed(_) => "The process is suspended, and can be resumed",
            Self::Harmed => "The driver could not restore the process, which may need a restart",
        })
    }
}

/// A failed command.
#[derive(Debug, thiserror::Error)]
#[error("{phase} failed: {cause}. {outcome}")]
pub struct Error {
    /// The step that failed.
    pub phase: Phase,
    /// Why.
    pub cause: Cause,
    /// Where that left the process.
    pub outcome: Outcome,
}
