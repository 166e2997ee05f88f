//! The memory of one cycle: what is saved, where it is, and how to put it back.

use crate::{
    Cause, Config, KeepImage, Memory, placement,
    transfer::{Buffers, Transfer},
    workers::side_by_side,
};
use gpuckpt_cuda::{CallError, Code, Device, Span};
use gpuckpt_image::Room;
use parking_lot::Mutex;
use std::{collections::BTreeMap, sync::atomic::AtomicU64, thread};

/// An image is kept only if this share of the memory limit is still available beside it.
const SPARE_SHARE: u64 = 4;

struct Block {
    span: Span,
    mapped: bool,
}

/// One device's part of a cycle.
struct Part {
    transfer: Transfer,
    blocks: Mutex<Vec<Block>>,
}

#[derive(Default)]
pub(crate) struct Stash {
    parts: BTreeMap<Device, Part>,
    /// For each part, and between cycles for each part of the last.
    buffers: BTreeMap<Device, Buffers>,
}

impl Stash {
    pub fn image_bytes(&self) -> u64 {
        self.buffers.values().map(Buffers::image_bytes).sum()
    }

    /// Whether a cycle has begun and is not finished.
    pub fn in_use(&self) -> bool {
        !self.parts.is_empty()
    }

    pub fn streams(&self) -> usize {
        self.parts.values().map(|part| part.transfer.streams()).sum()
    }

    /// Copies all tracked memory to the host. The application must be at rest.
    pub fn save(
        &mut self,
        memory: &Memory,
        config: &Config,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        memory.release_deferred_held();
        let mut spans: BTreeMap<Device, Vec<Span>> = BTreeMap::new();
        for allocation in memory.layout().tracked() {
            spans.entry(allocation.device).or_default().push(allocation.span);
        }
        let contexts = memory.contexts.live()?;
        let streams = config.streams.unwrap_or_else(|| placement::default_streams(spans.len()));
        self.parts.clear();
        self.buffers.retain(|device, _| spans.contains_key(device));
        for (device, spans) in spans {
            // Any context on a device sees all of the memory that is mapped for the device.
            let context = contexts.iter().find(|(_, of)| *of == device);
            let &(context, _) = context
                .ok_or(CallError { call: "cuCtxGetCurrent", code: Code::INVALID_CONTEXT })?;
            if !self.buffers.contains_key(&device) {
                self.buffers.insert(device, Buffers::new(memory.driver, device)?);
            }
            let blocks =
                Mutex::new(spans.iter().map(|&span| Block { span, mapped: true }).collect());
            let transfer = Transfer::new(memory.driver, context, spans, config.chunk_size, streams);
            self.parts.insert(device, Part { transfer, blocks });
        }
        self.each_device(|_, part, buffers| part.transfer.download(buffers, copied))
    }

    /// Releases the saved memory that is still mapped, and keeps its addresses.
    pub fn unmap(&mut self, memory: &Memory) -> Result<(), Cause> {
        self.each_device(|_, part, _| {
            for block in part.blocks.lock().iter_mut().filter(|block| block.mapped) {
                memory.driver.cuMemUnmap(block.span.address, block.span.len)?;
                block.mapped = false;
            }
            Ok(())
        })
    }

    /// Maps what is not mapped, and copies everything back. The image stays whole if this fails.
    pub fn restore(&mut self, memory: &Memory, copied: &AtomicU64) -> Result<(), Cause> {
        self.each_device(|device, part, buffers| {
            part.transfer.upload(buffers, copied, |mapped_up_to| {
                for block in part.blocks.lock().iter_mut() {
                    if !block.mapped {
                        memory.map(block.span, device)?;
                        block.mapped = true;
                    }
                    mapped_up_to(block.span.end());
                }
                Ok(())
            })
        })
    }

    /// Ends the cycle, once the device holds the memory again. Pages are given back on another thread.
    pub fn finish(&mut self, keep: KeepImage) {
        self.parts.clear();
        let has_room =
            || Room::measure().is_some_and(|room| room.available >= room.limit / SPARE_SHARE);
        match keep {
            KeepImage::Always => {}
            KeepImage::Auto if has_room() => {
                self.buffers.values_mut().for_each(Buffers::make_reclaimable)
            }
            KeepImage::Auto | KeepImage::Never => {
                let buffers = std::mem::take(&mut self.buffers);
                let release = move || buffers.into_values().for_each(Buffers::release);
                // Without a thread, dropping the closure frees them here.
                let _ = thread::Builder::new().name("gpuckpt-free".into()).spawn(release);
            }
        }
    }

    fn each_device(
        &mut self,
        work: impl Fn(Device, &Part, &mut Buffers) -> Result<(), Cause> + Sync,
    ) -> Result<(), Cause> {
        let jobs = self.parts.iter().zip(self.buffers.values_mut()).collect();
        side_by_side(jobs, |((&device, part), buffers)| work(device, part, buffers))
    }
}
