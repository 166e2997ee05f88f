//! What users can tune of the copies.

use crate::placement;
use std::path::PathBuf;

/// The settings of the copies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyConfig {
    /// Copy streams for each GPU, each with a thread. `None` follows the usable cores.
    pub streams: Option<usize>,
    /// The most that one transfer moves, in bytes.
    pub chunk_size: usize,
    /// Whether tiles that one value fills, or that the kept image holds, are not sent.
    pub skip: bool,
    /// Whether floating-point tiles are coded.
    pub compress: bool,
    /// Whether a resume pins the image and sends it without the ring. `None` follows the cores.
    pub direct: Option<bool>,
    /// Whether a resume compares digests.
    pub verify: bool,
    /// The folder that the image goes to. `None` keeps it in host memory.
    pub store: Option<PathBuf>,
}

impl CopyConfig {
    /// Whether any setting needs the codec kernels.
    pub fn uses_kernels(&self) -> bool {
        self.skip || self.compress || self.verify
    }

    /// The streams that each GPU gets, where so many `devices` copy at once.
    pub fn streams_for_each_of(&self, devices: usize) -> usize {
        self.streams.unwrap_or_else(|| placement::default_streams(devices))
    }
}

impl Default for CopyConfig {
    fn default() -> Self {
        Self {
            streams: None,
            chunk_size: 4 << 20,
            skip: true,
            compress: true,
            direct: None,
            verify: false,
            store: None,
        }
    }
}
