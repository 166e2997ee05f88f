//! An image in host memory.

use crate::{HostBuffer, SharedBuffer, each_in_parallel};
use gpuckpt_cuda::HostMemory;
use std::{
    io,
    ops::{Deref, DerefMut},
};

/// Anonymous memory, or a memfd.
pub enum HostImage {
    /// The quicker one to fill.
    Private(HostBuffer),
    /// One that a keeper can map.
    Shared(SharedBuffer),
}

impl HostImage {
    /// An empty one. With a limit to its size, it is shared unless the host refuses that.
    pub(crate) fn new(limit: Option<usize>, node: Option<usize>) -> io::Result<Self> {
        match limit.and_then(|limit| SharedBuffer::new(limit, node).ok()) {
            Some(shared) => Ok(Self::Shared(shared)),
            None => HostBuffer::new(0, node).map(Self::Private),
        }
    }

    pub(crate) fn shared(&self) -> Option<&SharedBuffer> {
        if let Self::Shared(shared) = self { Some(shared) } else { None }
    }

    /// Changes the length, and keeps the bytes.
    pub(crate) fn resize(&mut self, len: usize) -> io::Result<()> {
        match self {
            Self::Private(image) => image.resize(len),
            Self::Shared(image) => {
                image.resize(len).map(|new| each_in_parallel(new, |piece| image.make_huge(piece)))
            }
        }
    }
}

// SAFETY: in both kinds, only a method that borrows the buffer for writing changes its mapping.
unsafe impl HostMemory for HostImage {
    fn as_raw(&self) -> *const [u8] {
        &raw const **self
    }
}

impl Deref for HostImage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Private(image) => image,
            Self::Shared(image) => image,
        }
    }
}

impl DerefMut for HostImage {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Private(image) => image,
            Self::Shared(image) => image,
        }
    }
}
