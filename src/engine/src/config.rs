//! What users can tune.

use std::{path::PathBuf, time::Duration};

/// What becomes of the host image after a resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepImage {
    /// Kept while the host and the cgroup have room to spare.
    Auto,
    /// Kept for the next cycle.
    Always,
    /// Given back.
    Never,
}

/// The engine's settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// Copy streams for each GPU, each with a thread. `None` follows the usable cores.
    pub streams: Option<usize>,
    /// The most that one transfer moves, in bytes.
    pub chunk_size: usize,
    /// How long a suspend waits for the application's GPU work to end.
    pub timeout: Duration,
    /// What becomes of the host image after a resume.
    pub keep_image: KeepImage,
    /// Whether a suspend goes ahead although an RDMA device is open.
    pub ignore_rdma: bool,
    /// Whether tiles that one value fills, or that the kept image holds, are not sent.
    pub skip: bool,
    /// Whether floating-point tiles are coded.
    pub compress: bool,
    /// Whether a resume pins the image and sends it without the ring. `None` follows the cores.
    pub direct: Option<bool>,
    /// Whether a resume compares digests.
    pub verify: bool,
    /// Whether a suspend drops the marked memory. Only a command sets it.
    pub discard: bool,
    /// The folder that the image goes to. `None` keeps it in host memory.
    pub store: Option<PathBuf>,
}

impl Config {
    pub(crate) fn uses_kernels(&self) -> bool {
        self.skip || self.compress || self.verify
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            streams: None,
            chunk_size: 4 << 20,
            timeout: Duration::from_secs(30),
            keep_image: KeepImage::Auto,
            ignore_rdma: false,
            skip: true,
            compress: true,
            direct: None,
            verify: false,
            discard: false,
            store: None,
        }
    }
}
