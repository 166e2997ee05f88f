//! What a copy has moved and skipped.

use std::time::Duration;

/// The bytes of one copy.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Traffic {
    /// The device memory.
    pub raw: u64,
    /// The part of it that one value fills.
    pub filled: u64,
    /// The part that the kept image held already.
    pub unchanged: u64,
    /// The marked bytes that came back as zeros, in it or in the driver's allocations.
    pub discarded: u64,
    /// The part whose digests were compared.
    pub verified: u64,
    /// What crossed the link for the rest.
    pub sent: u64,
    /// The part of that which went without the ring.
    pub direct: u64,
    /// The streams that sent it.
    pub streams: usize,
    /// The device memory that the keeper made and filled.
    pub by_keeper: u64,
    /// How long that took the keeper.
    pub keeper_time: Duration,
}

impl Traffic {
    /// The device memory for which nothing crossed the link.
    pub fn skipped(self) -> u64 {
        self.filled + self.unchanged
    }

    /// Counts another copy in.
    pub fn add(&mut self, other: Self) {
        self.raw += other.raw;
        self.filled += other.filled;
        self.unchanged += other.unchanged;
        self.verified += other.verified;
        self.sent += other.sent;
        self.direct += other.direct;
        self.streams += other.streams;
        self.by_keeper += other.by_keeper;
        self.keeper_time += other.keeper_time;
    }
}
