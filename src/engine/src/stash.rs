//! The memory of one cycle: what is saved, where it is, and how to put it back.

use crate::{
    Cause, Config, Memory,
    block::Block,
    placement,
    transfer::{Buffers, Transfer},
    workers::{in_background, side_by_side},
};
use gpuckpt_cuda::{Device, Driver};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::atomic::AtomicU64,
};

/// One device's part of a cycle.
struct Part {
    /// In the order of their windows.
    blocks: Mutex<Vec<Block>>,
    transfer: Transfer,
}

#[derive(Default)]
pub(crate) struct Stash {
    parts: BTreeMap<Device, Part>,
    /// For each part, and between cycles for each part of the last.
    buffers: BTreeMap<Device, Buffers>,
    /// Devices that have memory and had no context, and whose primary one the copies retain.
    retained: Vec<Device>,
    streams: usize,
}

impl Stash {
    pub fn image_bytes(&self) -> u64 {
        self.buffers.values().map(Buffers::image_bytes).sum()
    }

    /// The streams of the latest cycle.
    pub fn streams(&self) -> usize {
        self.streams
    }

    /// Copies all tracked memory to the host. The application must be at rest.
    pub fn save(
        &mut self,
        memory: &Memory,
        config: &Config,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        let saved = self.plan(memory, config).and_then(|()| {
            self.each_device(|part, buffers| part.transfer.download(buffers, copied))
        });
        saved.inspect_err(|_| self.end_cycle(memory.driver))
    }

    /// Releases the saved memory that is still on the GPU, and keeps its addresses.
    pub fn unmap(&mut self, driver: &Driver) -> Result<(), Cause> {
        self.each_device(|part, _| {
            Ok(part.blocks.lock().iter_mut().try_for_each(|block| block.release(driver))?)
        })
    }

    /// Maps what is not mapped, and copies everything back. The image stays whole if this fails.
    pub fn restore(&mut self, driver: &Driver, copied: &AtomicU64) -> Result<(), Cause> {
        self.each_device(|part, buffers| {
            part.transfer.upload(buffers, copied, |mapped_up_to| {
                for block in part.blocks.lock().iter_mut() {
                    block.restore(driver)?;
                    mapped_up_to(block.window().end());
                }
                Ok(())
            })
        })?;
        self.end_cycle(driver);
        Ok(())
    }

    /// Keeps the image between cycles, but lets the kernel take its pages.
    pub fn make_reclaimable(&mut self) {
        self.buffers.values_mut().for_each(Buffers::make_reclaimable);
    }

    /// Gives the image back between cycles, on another thread.
    pub fn give_back(&mut self) {
        let buffers = std::mem::take(&mut self.buffers);
        in_background(move || buffers.into_values().for_each(Buffers::release));
    }

    fn plan(&mut self, memory: &Memory, config: &Config) -> Result<(), Cause> {
        let driver = memory.driver;
        let mut by_device: BTreeMap<Device, Vec<Block>> = BTreeMap::new();
        for block in memory.blocks() {
            by_device.entry(block.device()).or_default().push(block);
        }
        let contexts = memory.contexts.live()?;
        let streams = config.streams.unwrap_or_else(|| placement::default_streams(by_device.len()));
        self.buffers.retain(|device, _| by_device.contains_key(device));
        self.streams = 0;
        for (device, mut blocks) in by_device {
            // Any context on a device sees all of the memory that is mapped for the device.
            let context = match contexts.iter().find(|(_, of)| *of == device) {
                Some(&(context, _)) => context,
                None => driver.retain_primary(device).inspect(|_| self.retained.push(device))?,
            };
            if let Entry::Vacant(slot) = self.buffers.entry(device) {
                slot.insert(Buffers::new(driver, device)?);
            }
            if let Err(error) = blocks.iter_mut().try_for_each(|block| block.open_window(driver)) {
                close_windows(driver, blocks);
                return Err(error.into());
            }
            blocks.sort_by_key(Block::window);
            let windows = blocks.iter().map(Block::window);
            let transfer = Transfer::new(driver, context, windows, config.chunk_size, streams);
            self.streams += transfer.streams();
            self.parts.insert(device, Part { blocks: Mutex::new(blocks), transfer });
        }
        Ok(())
    }

    /// Drops what only the copies needed, once the device holds the memory.
    fn end_cycle(&mut self, driver: &Driver) {
        for part in std::mem::take(&mut self.parts).into_values() {
            close_windows(driver, part.blocks.into_inner());
        }
        for device in self.retained.drain(..) {
            let _ = driver.cuDevicePrimaryCtxRelease_v2(device);
        }
    }

    fn each_device(
        &mut self,
        work: impl Fn(&Part, &mut Buffers) -> Result<(), Cause> + Sync,
    ) -> Result<(), Cause> {
        let jobs = self.parts.values().zip(self.buffers.values_mut()).collect();
        side_by_side(jobs, |(part, buffers)| work(part, buffers))
    }
}

/// A window that stays open costs no byte of the application's, so that fails no command.
fn close_windows(driver: &Driver, blocks: Vec<Block>) {
    for error in blocks.into_iter().filter_map(|block| block.close_window(driver).err()) {
        tracing::warn!("a temporary mapping stays: {error}");
    }
}
