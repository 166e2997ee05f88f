//! What users can tune.

use std::time::Duration;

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
    /// The size of one transfer, in bytes.
    pub chunk_size: usize,
    /// How long a suspend waits for the application's GPU work to end.
    pub timeout: Duration,
    /// What becomes of the host image after a resume.
    pub keep_image: KeepImage,
    /// Whether a suspend goes ahead although an RDMA device is open.
    pub ignore_rdma: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            streams: None,
            chunk_size: 4 << 20,
            timeout: Duration::from_secs(30),
            keep_image: KeepImage::Auto,
            ignore_rdma: false,
        }
    }
}
