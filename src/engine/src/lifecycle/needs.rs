//! How much memory a command takes, on the host and on each GPU.

use crate::{
    Absence, Config, DRIVER_IMAGE, Inventory, Memory,
    block::Block,
    lifecycle::machine::Machine,
    saved::footprint::{CONTEXT, Footprint, Share, left_to_driver},
};
use gpuckpt_codec::MAX_TILE;
use gpuckpt_cuda::{Address, CallError, Device, SLOTS_PER_LANE};
use gpuckpt_host::is_in_memory;
use gpuckpt_protocol::{GpuNeed, Needs, Stage};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// More than the kernels, their key, their findings and the streams take.
const SURVEY: u64 = 64 << 20;

/// The host memory that the rest of the way to `end` takes. `surveyed` is the image's size, if that is known.
pub(crate) fn on_host(
    memory: &Memory,
    config: &Config,
    machine: &Machine,
    end: Stage,
    surveyed: Option<u64>,
) -> Result<Needs, CallError> {
    let (inventory, mut needs) = (memory.inventory(), Needs::default());
    if machine.stage <= Stage::Locked {
        let devices = inventory.tracked.iter().map(|it| it.device).collect::<BTreeSet<_>>().len();
        let streams = config.copy.streams_for_each_of(devices);
        let rings = (devices * streams * SLOTS_PER_LANE * config.copy.chunk_size) as u64;
        let image = surveyed.unwrap_or_else(|| raw_image_bytes(memory, &inventory, config));
        let kept = machine.saved.resident_bytes();
        let with = |image: u64| match config.copy.store.as_deref() {
            None => (image + rings).saturating_sub(kept),
            // The kept image goes only once the file is written.
            Some(folder) => rings.saturating_sub(kept) + image * u64::from(is_in_memory(folder)),
        };
        needs.host_bytes = with(image);
        if surveyed.is_none() && config.copy.uses_kernels() {
            needs.unsurveyed_bytes = with(image) - with(0);
        }
    }
    if end >= Stage::Shrunk {
        // Each of these is copied to the heap before the driver's goes.
        needs.host_bytes += inventory.on_host.iter().map(|it| it.size as u64).max().unwrap_or(0);
    }
    if end >= Stage::DriverLocked {
        // At `DriverLocked` a question to the driver would wait.
        let contexts = match machine.stage {
            Stage::DriverLocked => machine.footprint.0.values().map(|share| share.contexts).sum(),
            _ => memory.contexts.live()?.len() as u64,
        };
        let left: u64 = left_to_driver(&inventory).map(|(_, bytes)| bytes).sum();
        needs.host_bytes += contexts * CONTEXT + left;
    }
    Ok(needs)
}

/// The image's size if nothing is skipped or compressed, but what is to be discarded.
fn raw_image_bytes(memory: &Memory, inventory: &Inventory, config: &Config) -> u64 {
    let (marked, tile) = (memory.marked(), MAX_TILE as u64);
    let whole_tiles =
        |range: &Range<Address>| (range.end / tile).saturating_sub(range.start.div_ceil(tile));
    let dropped: u64 = marked.iter().filter(|_| config.discard).map(whole_tiles).sum();
    let tracked: u64 = inventory.tracked.iter().map(|it| it.mapped as u64).sum();
    tracked.saturating_sub(dropped * tile)
}

/// The device memory that the copies of a suspend take, on each GPU that they may use.
pub(crate) fn scratch(config: &Config) -> u64 {
    let streams = config.copy.streams_for_each_of(1);
    SURVEY + (streams * config.copy.chunk_size) as u64
}

/// What has left each device. This makes no driver call.
pub(crate) fn absences(machine: &Machine) -> BTreeMap<Device, Absence> {
    let mut absences = BTreeMap::<_, Absence>::new();
    for (&device, saved) in &machine.saved.devices {
        let (memory_bytes, lacks_data) = (saved.missing_bytes(), saved.lacks_data());
        let sparse_bytes = saved.sparse_bytes(Block::is_released);
        absences
            .insert(device, Absence { memory_bytes, lacks_data, sparse_bytes, context_bytes: 0 });
    }
    for (&device, share) in &machine.footprint.0 {
        absences.entry(device).or_default().context_bytes = match machine.stage {
            Stage::Checkpointed => share.room_needed(0, DRIVER_IMAGE.lent_bytes()).0,
            Stage::Shrunk => share.stacks,
            _ => 0,
        };
    }
    absences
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
            Some(Footprint::measure(memory, machine.saved.devices.keys().copied())?)
        }
        Stage::DriverLocked | Stage::Checkpointed => None,
        _ => return Ok(Vec::new()),
    };
    let asks_the_keeper = stage == Stage::Checkpointed && end < Stage::Released;
    let saved = &mut machine.saved;
    let seen =
        if asks_the_keeper { saved.keeper.look_ahead(&mut saved.devices) } else { BTreeMap::new() };
    let missing =
        BTreeMap::from_iter(machine.saved.missing_bytes().filter(|_| end < Stage::Released));
    let need = |(device, share): (&Device, &Share)| {
        let memory = missing.get(device).copied().unwrap_or(0);
        let (bytes, restore_bytes) = match stage {
            Stage::Checkpointed => share.room_needed(memory, DRIVER_IMAGE.lent_bytes()),
            // The stacks were measured before they were released.
            Stage::Shrunk => {
                let stacks = machine.footprint.0.get(device).map_or(0, |before| before.stacks);
                (memory + stacks, stacks)
            }
            _ => (memory, 0),
        };
        let free = share.used_and_free.filter(|_| measured.is_some()).map(|(_, free)| free);
        GpuNeed {
            uuid: share.uuid.to_string(),
            bytes,
            restore_bytes,
            free,
            keeper_free: seen.get(device).copied(),
        }
    };
    Ok(measured.as_ref().unwrap_or(&machine.footprint).0.iter().map(need).collect())
}
