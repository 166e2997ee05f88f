//! The machine's cards, which processes share, and NVML's view of them.
//!
//! There are two devices and four cards, of which the last is of another type. In the folder
//! `SIMCUDA_CARDS`, if that is set, each process keeps a file with the bytes that it uses of each.

use crate::{
    Host, Text,
    world::{CAPACITY, DEVICES, world},
};
use gpuckpt_cuda::{Device, GpuPair, Uuid};
use parking_lot::Mutex;
use std::{fs, path::PathBuf, sync::LazyLock};

const CARDS: usize = 4;

static FOLDER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("SIMCUDA_CARDS").map(PathBuf::from));
static CARD_OF_DEVICE: Mutex<[usize; DEVICES as usize]> = Mutex::new([0, 1]);

pub fn card_of(device: Device) -> usize {
    CARD_OF_DEVICE.lock()[device.0 as usize]
}

pub fn uuid(card: usize) -> Uuid {
    Uuid([0xa0 + card as u8; 16])
}

fn name(card: usize) -> &'static str {
    if card < 3 { "Simulated GPU" } else { "Another simulated GPU" }
}

/// Moves the devices, unless the map fails to give each card a place of its own and of its type.
pub fn remap(pairs: &[GpuPair]) -> Option<()> {
    let find = |wanted| (0..CARDS).find(|&card| uuid(card) == wanted);
    let place = |card| find(pairs.iter().find(|[old, _]| *old == uuid(card))?[1]);
    let places = (0..CARDS).map(place).collect::<Option<Vec<_>>>()?;
    (0..CARDS)
        .all(|card| places.contains(&card) && name(card) == name(places[card]))
        .then_some(())?;
    CARD_OF_DEVICE.lock().iter_mut().for_each(|card| *card = places[*card]);
    Some(())
}

/// What other processes leave of a card.
pub fn room(card: usize) -> usize {
    let own = std::process::id().to_string();
    let files = FOLDER.iter().flat_map(|folder| fs::read_dir(folder).unwrap()).flatten();
    let others = files.filter(|file| file.file_name() != *own && file.path().extension().is_none());
    let used = |text: String| text.split_whitespace().nth(card)?.parse::<usize>().ok();
    CAPACITY
        .saturating_sub(others.filter_map(|file| used(fs::read_to_string(file.path()).ok()?)).sum())
}

/// Tells the other processes what this one uses now.
pub fn publish() {
    let Some(folder) = FOLDER.as_ref() else { return };
    let (is_away, mut world, mut used) =
        (crate::checkpoint::is_checkpointed(), world(), [0; CARDS]);
    for device in (0..DEVICES).map(Device).filter(|_| !is_away) {
        used[card_of(device)] = world.used(device);
    }
    let file = folder.join(std::process::id().to_string());
    let text = used.map(|bytes| bytes.to_string()).join(" ") + "\n";
    let _ = fs::write(file.with_extension("new"), text)
        .and_then(|()| fs::rename(file.with_extension("new"), file));
}

/// Exports NVML's functions. A device's handle is its index plus 1, and `None` is "not found".
macro_rules! nvml {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $body:block)*) => {$(
        // SAFETY: nothing else in the library has the name.
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $ty),*) -> u32 {
            let found: Option<()> = $body;
            if found.is_some() { 0 } else { 6 }
        }
    )*};
}

nvml! {
    fn nvmlInit_v2() { Some(()) }

    fn nvmlShutdown() { Some(()) }

    fn nvmlSystemGetDriverVersion(text: Host, len: i32) {
        text.write_text(len, "580.0").ok()
    }

    fn nvmlDeviceGetCount_v2(count: Option<&mut u32>) {
        count.map(|count| *count = CARDS as u32)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: &mut usize) {
        (index < CARDS as u32).then(|| *handle = index as usize + 1)
    }

    fn nvmlDeviceGetHandleByUUID(text: Text, handle: &mut usize) {
        (0..CARDS).find(|&card| uuid(card).to_string() == text.read()).map(|card| *handle = card + 1)
    }

    fn nvmlDeviceGetIndex(handle: usize, index: Option<&mut u32>) {
        index.map(|index| *index = handle as u32 - 1)
    }

    fn nvmlDeviceGetUUID(handle: usize, text: Host, len: i32) {
        text.write_text(len, &uuid(handle - 1).to_string()).ok()
    }

    fn nvmlDeviceGetName(handle: usize, text: Host, len: i32) {
        text.write_text(len, name(handle - 1)).ok()
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: usize, info: Option<&mut [usize; 5]>) {
        let free = room(handle - 1);
        info.map(|info| info[1..].copy_from_slice(&[CAPACITY, 0, free, CAPACITY - free]))
    }
}
