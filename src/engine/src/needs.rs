//! How much memory a command takes, on the host and on each GPU.

use crate::{
    Config, DRIVER_IMAGE, Memory, Reason, Stage, lifecycle::Machine, placement, stash::Stash,
};
use gpuckpt_codec::MAX_TILE;
use gpuckpt_cuda::{Address, CallError, Device, GpuPair, SLOTS_PER_LANE, Uuid};
use gpuckpt_image::Room;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// What a shrunk context takes, where that is not known: more than PyTorch's does.
const CONTEXT: u64 = 512 << 20;

/// More than the kernels, their key, their findings and the streams take.
const SURVEY: u64 = 64 << 20;

/// The room that a command takes.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// New host memory.
    pub host_bytes: u64,
    /// The limits that it counts against.
    pub host_rooms: Vec<Room>,
    /// Device memory.
    pub gpus: Vec<GpuNeed>,
    /// The device memory that a suspend takes for a while, on each GPU.
    pub scratch_bytes: u64,
}

/// The room that a command takes on one GPU.
#[derive(Clone, Copy, Debug)]
pub struct GpuNeed {
    /// The GPU.
    pub uuid: Uuid,
    /// How much, in the end.
    pub bytes: u64,
    /// How much should be free for the driver's restore, which comes before the memory.
    pub restore_bytes: u64,
    /// What is free there, unless the process cannot ask.
    pub free: Option<u64>,
    /// What is free there, if it has asked the keeper instead.
    pub keeper_free: Option<u64>,
}

/// A process's part of one GPU, with its memory released.
#[derive(Clone, Copy, Default)]
struct Share {
    uuid: Uuid,
    contexts: u64,
    /// The allocations that the driver moves.
    left: u64,
    /// What shrinking the contexts frees.
    stacks: u64,
    /// What all processes use, and what is free. `None` without a context to ask.
    used_and_free: Option<(u64, u64)>,
}

/// A process's parts of all GPUs.
#[derive(Default)]
pub(crate) struct Footprint(BTreeMap<Device, Share>);

impl Footprint {
    pub fn measure(memory: &Memory, stash: &Stash) -> Result<Self, CallError> {
        let (driver, mut shares) = (memory.driver, BTreeMap::<Device, Share>::new());
        for (context, device) in memory.contexts.live()? {
            let share = shares.entry(device).or_default();
            let (free, used) = driver.free_and_used(context)?;
            share.used_and_free = Some((used as u64, free as u64));
            share.contexts += 1;
            share.stacks += (driver.stack_size(context)? * driver.resident_threads(device)?) as u64;
        }
        for (device, _) in stash.missing_bytes() {
            shares.entry(device).or_default();
        }
        for (device, bytes) in left_to_driver(memory) {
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
    /// final and a copy that does is not, so the restore gets a margin that the memory may then use.
    fn room_needed(&self, memory: u64, image: Option<u64>) -> (u64, u64) {
        let (used, free) = self.used_and_free.unwrap_or((u64::MAX, 0));
        let contexts =
            (image.unwrap_or(self.contexts * CONTEXT + self.left) + self.stacks).min(used);
        // It asks for no room that the process did not have.
        (contexts + memory, contexts + CONTEXT.min(memory.max(free / 2)))
    }
}

/// The host memory that the rest of a suspend takes.
pub(crate) fn on_host(
    memory: &Memory,
    config: &Config,
    machine: &Machine,
    checkpoint: bool,
) -> Result<u64, CallError> {
    let mut bytes = 0;
    if machine.stage <= Stage::Locked {
        let tracked = memory.inventory().tracked;
        let devices = tracked.iter().map(|memory| memory.device).collect::<BTreeSet<_>>().len();
        let streams = config.streams.unwrap_or_else(|| placement::default_streams(devices));
        let rings = devices * streams * SLOTS_PER_LANE * config.chunk_size;
        let images: usize =
            tracked.iter().filter(|_| config.store.is_none()).map(|memory| memory.mapped).sum();
        let (marked, tile) = (memory.marked(), MAX_TILE as u64);
        let whole_tiles =
            |range: &Range<Address>| (range.end / tile).saturating_sub(range.start.div_ceil(tile));
        let dropped: u64 = marked.iter().filter(|_| config.discard).map(whole_tiles).sum();
        let images = (images as u64).saturating_sub(dropped * tile);
        bytes += (images + rings as u64).saturating_sub(machine.stash.resident_bytes());
    }
    if checkpoint {
        // At `DriverLocked` a question to the driver would wait.
        let contexts = match machine.stage {
            Stage::DriverLocked => machine.footprint.0.values().map(|share| share.contexts).sum(),
            _ => memory.contexts.live()?.len() as u64,
        };
        bytes += contexts * CONTEXT + left_to_driver(memory).map(|(_, bytes)| bytes).sum::<u64>();
    }
    Ok(bytes)
}

/// The device memory that the copies of a suspend take, on each GPU that they may use.
pub(crate) fn scratch(config: &Config) -> u64 {
    let streams = config.streams.unwrap_or_else(|| placement::default_streams(1));
    SURVEY + (streams * config.chunk_size) as u64
}

/// The device memory that the way back to `end` takes.
pub(crate) fn on_gpus(
    memory: &Memory,
    machine: &mut Machine,
    end: Stage,
) -> Result<Vec<GpuNeed>, CallError> {
    let stage = machine.stage;
    let measured = match stage {
        Stage::Unmapping | Stage::Released | Stage::Shrunk => {
            Some(Footprint::measure(memory, &machine.stash)?)
        }
        Stage::DriverLocked | Stage::Checkpointed => None,
        _ => return Ok(Vec::new()),
    };
    let asks_the_keeper = stage == Stage::Checkpointed && end < Stage::Released;
    let seen = if asks_the_keeper { machine.stash.look_ahead() } else { BTreeMap::new() };
    let missing =
        BTreeMap::from_iter(machine.stash.missing_bytes().filter(|_| end < Stage::Released));
    let need = |(device, share): (&Device, &Share)| {
        let memory = missing.get(device).copied().unwrap_or(0);
        let (bytes, restore_bytes) = match stage {
            Stage::Checkpointed => share.room_needed(memory, DRIVER_IMAGE.lent_bytes()),
            _ => (memory, 0),
        };
        let free = share.used_and_free.filter(|_| measured.is_some()).map(|(_, free)| free);
        GpuNeed {
            uuid: share.uuid,
            bytes,
            restore_bytes,
            free,
            keeper_free: seen.get(device).copied(),
        }
    };
    Ok(measured.as_ref().unwrap_or(&machine.footprint).0.iter().map(need).collect())
}

fn left_to_driver(memory: &Memory) -> impl Iterator<Item = (Device, u64)> {
    let own = memory.inventory().left.into_iter().filter(|left| left.reason != Reason::Imported);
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
