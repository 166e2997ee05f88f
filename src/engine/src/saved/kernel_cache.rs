//! The codec's machine code for each device, found before the gate closes.

use crate::Memory;
use gpuckpt_codec::Compiled;
use gpuckpt_cuda::Device;
use std::collections::{BTreeMap, btree_map::Entry};

/// The codec kernels for each device that has had a context; `None` where the GPU is too old.
#[derive(Default)]
pub(crate) struct KernelCache(BTreeMap<Device, Option<Compiled>>);

impl KernelCache {
    /// Finds each device's kernels. That may take the loader's lock, so the gate must be open.
    pub fn fill(&mut self, memory: &Memory) {
        for (_, device) in memory.contexts.live().unwrap_or_default() {
            if let Entry::Vacant(slot) = self.0.entry(device) {
                match Compiled::for_device(memory.driver, device) {
                    Ok(code) => _ = slot.insert(code),
                    Err(error) => tracing::warn!("GPU {} gets no kernels: {error}", device.0),
                }
            }
        }
    }

    pub fn of(&self, device: Device) -> Option<Compiled> {
        self.0.get(&device).cloned().flatten()
    }
}
