//! Host memory from `cuMemCreate`, as NCCL makes it and shares it between its ranks.
//!
//! The driver's restore fails for good on a process that has any. So it is released too, and its
//! bytes wait in the process's heap. The CPU can write to it at any time, so it is read only once
//! every mapping of it is gone, and filled before any comes back.

use crate::{Cause, Memory, block::Block};
use gpuckpt_cuda::{
    Access, Address, CallError, Driver, Stream, View, unmap_for_good, with_reservation,
};
use std::io;

struct HostBlock {
    block: Block,
    /// Its bytes, while the block may lack them.
    saved: Option<Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct HostBlocks(Vec<HostBlock>);

impl HostBlocks {
    pub fn new(blocks: Vec<Block>) -> Self {
        Self(blocks.into_iter().map(|block| HostBlock { block, saved: None }).collect())
    }

    /// Saves and releases those that are shared. Every borrower must have detached.
    pub fn release_shared(&mut self, memory: &Memory) -> Result<(), Cause> {
        let mut shared = self.0.iter_mut().filter(|it| it.block.is_shared);
        shared.try_for_each(|it| memory.in_any_context(|| it.release(memory.driver)))
    }

    /// The same for the rest, which a suspend that keeps the context leaves alone.
    pub fn release_all(&mut self, memory: &Memory) -> Result<(), Cause> {
        self.0.iter_mut().try_for_each(|it| memory.in_any_context(|| it.release(memory.driver)))
    }

    /// Makes, fills and maps those that are released. After a failure, any of the three can follow.
    pub fn restore(&mut self, memory: &Memory) -> Result<(), Cause> {
        self.0.iter_mut().try_for_each(|it| memory.in_any_context(|| it.restore(memory.driver)))
    }
}

impl HostBlock {
    fn release(&mut self, driver: &Driver) -> Result<(), Cause> {
        self.block.unmap(driver)?;
        if self.saved.is_none() {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(self.block.size()).map_err(|error| Cause::Host {
                what: "memory".into(),
                source: io::Error::other(error),
            })?;
            bytes.resize(self.block.size(), 0);
            self.through_window(driver, |address| driver.read(&mut bytes, address))?;
            self.saved = Some(bytes);
        }
        Ok(self.block.release(driver)?)
    }

    fn restore(&mut self, driver: &Driver) -> Result<(), Cause> {
        if let Some(bytes) = &self.saved {
            self.block.create_handle(driver)?;
            self.through_window(driver, |address| {
                let written = driver.write(address, bytes);
                driver.finish(Stream::LEGACY).and(written)
            })?;
            self.saved = None;
        }
        Ok(self.block.restore(driver)?)
    }

    /// Maps the block at addresses that the application does not know, for `copy`.
    fn through_window(
        &self,
        driver: &Driver,
        copy: impl FnOnce(Address) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        let host = Access { location: self.block.location(), flags: Access::READ_WRITE };
        let access = [host, Access::read_write(driver.current()?.1)];
        let window = with_reservation(driver, self.block.size(), |span| {
            View::uniform(span, access).map(driver, self.block.handle()).map(|()| span)
        })?;
        let copied = copy(window.address);
        unmap_for_good(driver, window).and(copied)
    }
}
