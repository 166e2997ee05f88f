//! Why a step failed.

use crate::Obstacle;
use gpuckpt_cuda::{CallError, Code};
use gpuckpt_protocol::Phase;
use gpuckpt_transfer::TransferError;
use std::{io, time::Duration};

/// What went wrong.
#[derive(Debug, thiserror::Error)]
pub enum Cause {
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] CallError),
    /// The driver has failed between releasing the keeper's memory and mapping its copy.
    #[error(
        "{0}; every byte is kept, and the program's CUDA calls wait until the driver maps them"
    )]
    HalfMoved(CallError),
    /// The host refused memory or a thread.
    #[error("the host refused {what}: {source}")]
    Host {
        /// What was asked for.
        what: String,
        /// The kernel's answer.
        source: io::Error,
    },
    /// Another command has the process.
    #[error("waited {0:?} for another command to end; try again, or raise --timeout")]
    Busy(Duration),
    /// An outside caller of the driver's checkpoint API has the process.
    #[error(
        "cuda-checkpoint or another caller of the driver has locked or checkpointed it; \
         restore and unlock it that way first"
    )]
    HeldByDriver,
    /// The owner of borrowed memory could not be reached, or did not lend it again.
    #[error("it borrows GPU memory from process {owner}: {why}")]
    Owner {
        /// Its pid.
        owner: u32,
        /// What is wrong with it.
        why: String,
    },
    /// A borrower has not let go of the memory.
    #[error("process {0} still has some of its GPU memory mapped; resume both, then suspend both")]
    StillBorrowed(u32),
    /// Memory could not be exported again.
    #[error("exporting its memory again returned {0}")]
    Export(Code),
    /// The driver has no checkpoint API.
    #[error(
        "this driver is older than 570 and cannot checkpoint a context; \
         use `suspend --keep-context` or GPUCKPT_KEEP_CONTEXT=1"
    )]
    OldDriver,
    /// The driver would ignore a device map.
    #[error(
        "this driver is older than 580, and can restore a process only on the GPUs that it has left"
    )]
    NoDeviceMaps,
    /// The process has state that a suspend would break.
    #[error(transparent)]
    Obstacle(#[from] Obstacle),
    /// A copy between the GPU and the image failed.
    #[error(transparent)]
    Transfer(#[from] TransferError),
    /// An upload by the keeper failed.
    #[error("{0}")]
    Keeper(String),
    /// One of the application's callbacks has failed, or has not returned.
    #[error("{0}")]
    Callback(String),
    /// The application did not come to rest.
    #[error("waited too long for {0}; raise GPUCKPT_TIMEOUT")]
    Restless(&'static str),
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
            Self::Driver(error) | Self::HalfMoved(error) => error.code,
            Self::Host { .. } => Code::OUT_OF_MEMORY,
            Self::Transfer(error) => error.code(),
            Self::Export(code) => *code,
            Self::Busy(_) | Self::Owner { .. } | Self::StillBorrowed(_) | Self::Restless(_) => {
                Code::NOT_READY
            }
            Self::OldDriver | Self::NoDeviceMaps | Self::Obstacle(_) => Code::NOT_SUPPORTED,
            Self::WrongState | Self::HeldByDriver => Code::ILLEGAL_STATE,
            Self::Keeper(_) | Self::Callback(_) | Self::Panic => Code::UNKNOWN,
        }
    }
}

/// A failed step.
#[derive(Debug, thiserror::Error)]
#[error("{phase} failed: {cause}")]
pub struct Error {
    /// The step.
    pub phase: Phase,
    /// Why.
    pub cause: Cause,
}
