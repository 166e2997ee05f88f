//! What the kernels take and give. `kernels.cu` declares the same.

use bytemuck::{Pod, Zeroable};
use gpuckpt_cuda::Address;
use serde::{Deserialize, Serialize};

/// The smallest tile. A tile's size is a power of two.
pub const MIN_TILE: usize = 64 << 10;
/// The largest tile, which is the driver's unit of mapping.
pub const MAX_TILE: usize = 2 << 20;
/// A tile's code is a whole number of these.
pub const PAGE: usize = 4096;
/// How much longer than a tile the digest's key is.
pub const KEY_OVERHANG: usize = 32;
/// The jobs that fit in a kernel's 4 KiB of parameters.
pub const BATCH_JOBS: usize = 248;

/// A tile's keyed digest.
pub type Digest = [u64; 4];

/// How a tile is coded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Coding {
    /// The code's length.
    pub pages: u16,
    /// An index into [`FORMATS`](crate::reference::FORMATS).
    pub format: u8,
    /// The lowest exponent that needs no escape.
    pub base: u8,
}

impl Coding {
    /// The code's length in bytes.
    pub fn bytes(self) -> usize {
        usize::from(self.pages) * PAGE
    }
}

/// What a survey finds in a tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Finding {
    /// The digest.
    pub digest: Digest,
    pub(crate) first_word: u32,
    /// The best coding, which may be longer than the tile.
    pub coding: Coding,
    /// The bits in which any word differs from the first.
    pub(crate) differences: u32,
    pub(crate) unused: u32,
}

impl Finding {
    /// The word that fills the tile, if one does.
    pub fn fill(&self) -> Option<u32> {
        (self.differences == 0).then_some(self.first_word)
    }
}

/// One tile's work.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    /// Where the tile is.
    pub tile: Address,
    /// Where in the output `encode` puts its code.
    pub offset: u32,
    /// For `encode` and `decode`.
    pub coding: Coding,
}

/// The one parameter of `survey`, `encode` and `decode`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Batch {
    /// Where `survey` and `encode` write, and unless it is 0 where `decode` reads.
    pub output: Address,
    /// The key for `survey`. For `encode`, a word that it sets if a job's length is wrong.
    pub key: Address,
    /// The size of each tile.
    pub tile_size: u32,
    /// How many of the jobs there are.
    pub count: u32,
    /// One for each block of threads.
    pub jobs: [Job; BATCH_JOBS],
}

/// The one parameter of `pull`. All three are multiples of 16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Pull {
    /// Device memory.
    pub to: Address,
    /// Pinned host memory, as the device sees it.
    pub from: Address,
    /// How many bytes are copied.
    pub len: u64,
}
