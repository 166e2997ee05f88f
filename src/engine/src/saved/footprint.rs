//! What a process takes of each GPU beside its memory, which is what the driver's restore needs.

use crate::{DRIVER_IMAGE, Inventory, Memory, Reason};
use gpuckpt_cuda::{CallError, Device, GpuPair, Uuid};
use std::collections::BTreeMap;

/// What a shrunk context takes, where that is not known: more than PyTorch's does.
pub(crate) const CONTEXT: u64 = 512 << 20;

/// A process's part of one GPU, with its memory released.
#[derive(Clone, Copy, Default)]
pub(crate) struct Share {
    pub uuid: Uuid,
    pub contexts: u64,
    /// The allocations that the driver moves.
    left: u64,
    /// What shrinking the contexts frees.
    pub stacks: u64,
    /// What all processes use, and what is free. `None` without a context to ask.
    pub used_and_free: Option<(u64, u64)>,
}

/// A process's parts of all GPUs.
#[derive(Default)]
pub(crate) struct Footprint(pub BTreeMap<Device, Share>);

impl Footprint {
    /// `saved` are the devices whose memory is in an image, which may have no context.
    pub fn measure(
        memory: &Memory,
        saved: impl Iterator<Item = Device>,
    ) -> Result<Self, CallError> {
        let (driver, mut shares) = (memory.driver, BTreeMap::<Device, Share>::new());
        for (context, device) in memory.contexts.live()? {
            let share = shares.entry(device).or_default();
            let (free, used) = driver.free_and_used(context)?;
            share.used_and_free = Some((used as u64, free as u64));
            share.contexts += 1;
            share.stacks += (driver.stack_size(context)? * driver.resident_threads(device)?) as u64;
        }
        for device in saved {
            shares.entry(device).or_default();
        }
        for (device, bytes) in left_to_driver(&memory.inventory()) {
            shares.entry(device).or_default().left += bytes;
        }
        for (&device, share) in &mut shares {
            share.uuid = driver.uuid(device)?;
        }
        Ok(Self(shares))
    }

    pub fn uuids(&self) -> Vec<Uuid> {
        self.0.values().map(|share| share.uuid).collect()
    }

    /// Notes a restore onto other GPUs.
    pub fn follow(&mut self, device_map: &[GpuPair]) {
        self.0.values_mut().for_each(|share| share.uuid = share.uuid.moved_by(device_map));
    }

    /// What should be free on a device for the driver's restore, which comes before `memory`.
    pub fn restore_bytes(&self, device: Device, memory: u64) -> u64 {
        self.0
            .get(&device)
            .map_or(0, |share| share.room_needed(memory, DRIVER_IMAGE.lent_bytes()).1)
    }
}

impl Share {
    /// What the contexts and `memory` more bytes take, and what the driver's restore should get.
    ///
    /// `image` is the size of the driver's image of all GPUs. A restore that runs out of room is
    /// final and a copy that does is not, so a copy that overlaps the restore must leave it a margin.
    pub fn room_needed(&self, memory: u64, image: Option<u64>) -> (u64, u64) {
        let (used, free) = self.used_and_free.unwrap_or((u64::MAX, 0));
        let contexts =
            (image.unwrap_or(self.contexts * CONTEXT + self.left) + self.stacks).min(used);
        // It asks for no room that the process did not have.
        (contexts + memory, contexts + CONTEXT.min(memory.max(free / 2)))
    }
}

/// The size of each allocation that the driver moves.
pub(crate) fn left_to_driver(inventory: &Inventory) -> impl Iterator<Item = (Device, u64)> {
    let own = inventory.left.iter().filter(|left| left.reason != Reason::Imported);
    own.map(|left| (left.device, left.size as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_restore_gets_a_margin_but_never_more_than_the_process_had() {
        let need = |used: u64, free: u64, image: Option<u64>| {
            let used_and_free = Some((used * MIB, free * MIB));
            let share = Share { contexts: 1, stacks: 264 * MIB, used_and_free, ..Share::default() };
            let (all, restore) = share.room_needed(100 * MIB, image.map(|image| image * MIB));
            (all / MIB, restore / MIB)
        };
        assert_eq!(need(9000, 9000, Some(263)), (527 + 100, 527 + 512));
        assert_eq!(need(9000, 9000, None), (776 + 100, 776 + 512));
        assert_eq!(need(525, 9000, Some(800)), (525 + 100, 525 + 512), "alone on one of its GPUs");
        assert_eq!(need(9000, 110, Some(263)), (527 + 100, 527 + 100), "on a full GPU");
        assert_eq!(need(9000, 300, Some(263)), (527 + 100, 527 + 150), "on a nearly full one");
    }
}
