//! The marked memory that a cycle drops, which comes back as zeros.

use crate::{Marked, Memory};
use gpuckpt_cuda::{Address, CallError};
use rangemap::RangeSet;

#[derive(Default)]
pub(crate) struct Discards {
    /// The bytes that the latest suspend has dropped.
    dropped: RangeSet<Address>,
    /// The ranges that are in the image, since the process was suspended before they were to be dropped.
    late: Vec<Marked>,
}

impl Discards {
    pub fn bytes(&self) -> u64 {
        self.dropped.iter().map(|range| range.end - range.start).sum()
    }

    /// Fills the marked memory with zeros if the cycle `discards`, and returns the ranges that it has filled.
    pub fn begin_cycle(
        &mut self,
        memory: &Memory,
        discards: bool,
    ) -> Result<RangeSet<Address>, CallError> {
        let marks = if discards { memory.marks() } else { Vec::new() };
        self.dropped = memory.zero(&marks)?;
        Ok(self.dropped.clone())
    }

    /// Has the marked bytes of an image that is already saved come back as zeros.
    pub fn add_late_ones(&mut self, memory: &Memory) {
        self.late.extend(memory.marks());
    }

    /// Fills those with zeros, once the memory is back.
    pub fn zero_late_ones(&mut self, memory: &Memory) -> Result<(), CallError> {
        self.dropped.extend(memory.zero(&self.late)?);
        Ok(())
    }

    pub fn forget_late_ones(&mut self) {
        self.late.clear();
    }
}
