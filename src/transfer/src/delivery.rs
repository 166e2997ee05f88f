//! A keeper is a second process with a live context, which uploads an image while the driver restores
//! the image's process. This module has what the two exchange.
//!
//! The keeper makes new memory and fills it, and the process imports that. The process trusts none
//! of it before the keeper has reported the end of its copies, so it can always go on without one.

use crate::Traffic;
use gpuckpt_cuda::{Address, Span};
use gpuckpt_image::{ImageId, Index, SharedBuffer};
use serde::{Deserialize, Serialize};
use std::{os::fd::OwnedFd, path::Path};

/// One physical allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// Where the image's index has it.
    pub address: Address,
    /// Its size.
    pub len: usize,
    /// As in `CUmemAllocationProp`.
    pub rdma_capable: u8,
    /// Likewise.
    pub usage: u16,
}

impl Shape {
    /// Its addresses in the process.
    pub fn span(&self) -> Span {
        Span { address: self.address, len: self.len }
    }
}

/// The memory that a keeper is to make and fill.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UploadRequest {
    /// What to fill it from.
    pub image: ImageId,
    /// The UUID of the GPU.
    pub gpu: String,
    /// In the order in which they are to be made.
    pub blocks: Vec<Shape>,
    /// Whether one of the streams uploads by a kernel. The driver scrubs released memory with a copy
    /// engine, and copies run at half of their speed meanwhile.
    #[serde(default)]
    pub by_kernel: bool,
}

impl UploadRequest {
    /// The device memory that it takes.
    pub fn bytes(&self) -> u64 {
        self.blocks.iter().map(|block| block.len as u64).sum()
    }
}

/// The next part of an upload.
pub struct BlockBatch {
    /// One for each of the next blocks, which may not be filled yet.
    pub descriptors: Vec<OwnedFd>,
    /// How much of the request is filled.
    pub copied: u64,
    /// Set in the last batch, once every copy has ended.
    pub done: Option<Traffic>,
}

/// An upload that is under way.
pub trait Delivery: Send {
    /// The UUID of the GPU that the memory is on.
    fn gpu(&self) -> &str;
    /// Waits for the next batch, and fails if the keeper does not get on.
    fn next(&mut self) -> Result<BlockBatch, String>;
    /// Ends it, and waits until the keeper holds none of the memory. Returns false if the keeper is silent.
    fn end(self: Box<Self>) -> bool;
}

/// Reaches the keeper. An error's text says why it does not help.
pub trait Keeper: Sync {
    /// Has it pin an image, for as long as the buffer lives.
    fn hold(
        &self,
        request: &UploadRequest,
        image: &SharedBuffer,
        index: &Index,
    ) -> Result<(), String>;
    /// Notes beside an image file what a resume will request, and what the driver's restore needs.
    fn book(&self, request: &UploadRequest, file: &Path, restore_bytes: u64) -> Result<(), String>;
    /// A GPU's free memory, if it has a context there. NVML takes 20 ms to say the same.
    fn free_bytes(&self, gpu: &str) -> Result<Option<u64>, String>;
    /// Takes over an upload of these blocks that has begun ahead of the process, on whichever GPU.
    fn claim(&self, request: &UploadRequest) -> Result<Box<dyn Delivery>, String>;
    /// Starts an upload.
    fn request(&self, request: &UploadRequest) -> Result<Box<dyn Delivery>, String>;
}
