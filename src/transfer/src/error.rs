//! Why a copy failed.

use gpuckpt_cuda::{CallError, Code};
use gpuckpt_image::StoreError;

/// A failure of a download or an upload.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] CallError),
    /// The image could not be written or read.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The kernels are not to be had for a GPU.
    #[error("the kernels need compute capability 7.5, and a driver that can compile them")]
    NoKernels,
    /// Memory has not come back as it left.
    #[error(
        "the memory at {address:#x} is not what was saved ({tiles} of the tiles differ); \
         if that repeats, the image is damaged and the process needs a restart"
    )]
    Differs {
        /// The first tile that differs.
        address: u64,
        /// How many do.
        tiles: usize,
    },
}

impl TransferError {
    /// The code that the driver's checkpoint API gives for such a failure.
    pub fn code(&self) -> Code {
        match self {
            Self::Driver(error) => error.code,
            Self::Store(StoreError::Host { .. }) => Code::OUT_OF_MEMORY,
            Self::Store(StoreError::Pinned) => Code::NOT_READY,
            Self::Store(StoreError::Write { .. } | StoreError::Read { .. }) => {
                Code::OPERATING_SYSTEM
            }
            Self::NoKernels => Code::NOT_SUPPORTED,
            Self::Differs { .. } => Code::UNKNOWN,
        }
    }
}
