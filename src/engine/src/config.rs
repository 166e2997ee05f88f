//! What users can tune.

use gpuckpt_transfer::CopyConfig;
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
    /// Those of the copies.
    pub copy: CopyConfig,
    /// How long a suspend waits for the application's GPU work to end.
    pub timeout: Duration,
    /// What becomes of the host image after a resume.
    pub keep_image: KeepImage,
    /// Whether a suspend goes ahead although an RDMA device is open.
    pub ignore_rdma: bool,
    /// Whether a suspend drops the marked memory. Only a command sets it.
    pub discard: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            copy: CopyConfig::default(),
            timeout: Duration::from_secs(30),
            keep_image: KeepImage::Auto,
            ignore_rdma: false,
            discard: false,
        }
    }
}
