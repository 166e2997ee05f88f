//! Why an image could not be stored or read.

use crate::Defect;
use std::{io, path::PathBuf};

/// A failure of an [`ImageStore`](crate::ImageStore).
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The host refused memory, or something else that the image needs.
    #[error("the host refused {what}: {source}")]
    Host {
        /// What was asked for.
        what: String,
        /// The kernel's answer.
        source: io::Error,
    },
    /// The host memory cannot change, since the driver has not unpinned it.
    #[error("the image in host memory is still pinned; try again")]
    Pinned,
    /// An image file could not be written.
    #[error(
        "cannot write {path:?}: {source}; it needs a folder with room that its user may write to"
    )]
    Write {
        /// The file.
        path: PathBuf,
        /// The kernel's answer.
        source: io::Error,
    },
    /// An image file is not what was written.
    #[error(
        "cannot use {path:?}: {source}; put the right file back, or name its folder with --from"
    )]
    Read {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        source: Defect,
    },
}

impl StoreError {
    /// Turns the kernel's answer into the refusal of `what`.
    pub fn refused<E: Into<io::Error>>(what: &str) -> impl Fn(E) -> Self {
        move |source| Self::Host { what: what.into(), source: source.into() }
    }

    /// The same, for `len` bytes of memory.
    pub fn refused_bytes(len: usize) -> impl Fn(io::Error) -> Self {
        move |source| Self::Host { what: format!("{} MiB of memory", len >> 20), source }
    }
}
