//! One upload by the keeper, as the process receives it: first the blocks, and then the end of the copies.

use crate::{Cause, block::Block};
use gpuckpt_cuda::Driver;
use gpuckpt_transfer::{Delivery, Traffic, timeline::Running};
use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

pub(super) struct Incoming {
    /// Those of its blocks, in the order in which they come.
    pub places: Vec<usize>,
    pub delivery: Box<dyn Delivery>,
    pub event: Running,
    pub began: Instant,
    /// How much of it counts in the command's progress.
    pub counted: u64,
    imported: usize,
    done: Option<Traffic>,
}

impl Incoming {
    pub fn new(
        places: Vec<usize>,
        delivery: Box<dyn Delivery>,
        event: Running,
        began: Instant,
    ) -> Self {
        Self { places, delivery, event, began, counted: 0, imported: 0, done: None }
    }

    /// Maps each of its blocks, in the current context. The keeper may still be filling them.
    pub fn import(
        &mut self,
        driver: &Driver,
        blocks: &mut [Block],
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        while self.imported < self.places.len() {
            if self.done.is_some() {
                return Err(Cause::Keeper("it has left blocks out".into()));
            }
            for (descriptor, &place) in self.next(copied)?.iter().zip(&self.places[self.imported..])
            {
                blocks[place].import(driver, descriptor.as_fd())?;
                self.imported += 1;
            }
        }
        Ok(())
    }

    /// Waits for the end of the copies, once the blocks are imported.
    pub fn await_copies(&mut self, copied: &AtomicU64) -> Result<Traffic, Cause> {
        loop {
            match self.done {
                Some(traffic) => return Ok(traffic),
                None => drop(self.next(copied)?),
            }
        }
    }

    fn next(&mut self, copied: &AtomicU64) -> Result<Vec<OwnedFd>, Cause> {
        let batch = self.delivery.next().map_err(Cause::Keeper)?;
        copied.fetch_add(batch.copied.saturating_sub(self.counted), Relaxed);
        (self.counted, self.done) = (self.counted.max(batch.copied), batch.done);
        Ok(batch.descriptors)
    }
}

/// Ends the uploads, and waits until the keeper holds none of their memory. One that is silent is waited for once.
pub(super) fn end_all(mut deliveries: impl Iterator<Item = Box<dyn Delivery>>) {
    deliveries.all(Delivery::end);
}
