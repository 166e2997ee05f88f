//! The machine's cards, which processes share, and NVML's view of them.
//!
//! There are two devices and four cards, of which the last is of another type. In the folder
//! `SIMCUDA_CARDS`, if that is set, each process keeps a file with the bytes that it uses of each.
//! Further lines have the word `shared`, the card, the inode and the size of memory that others may hold too.

use crate::{
    Host, Text, presence,
    world::{CAPACITY, DEVICES, world},
};
use gpuckpt_cuda::{Device, GpuPair, Uuid};
use parking_lot::Mutex;
use std::{collections::BTreeMap, fs, path::PathBuf, sync::LazyLock};

const CARDS: usize = 4;

static FOLDER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("SIMCUDA_CARDS").map(PathBuf::from));
/// The indices in `CUDA_VISIBLE_DEVICES` choose the cards. It hides no device.
static CARD_OF_DEVICE: LazyLock<Mutex<[usize; DEVICES as usize]>> = LazyLock::new(|| {
    let list = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
    let named = Vec::from_iter(list.split(',').flat_map(str::parse).filter(|card| *card < CARDS));
    let cards = Vec::from_iter(
        named.iter().copied().chain((0..CARDS).filter(|card| !named.contains(card))),
    );
    Mutex::new([cards[0], cards[1]])
});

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

/// What is used of one card.
#[derive(Default)]
pub struct Usage {
    pub own: usize,
    /// Sizes, by inode.
    pub shared: BTreeMap<u64, usize>,
}

impl Usage {
    pub fn total(&self) -> usize {
        self.own + self.shared.values().sum::<usize>()
    }
}

/// What the other living processes use of a card, together with `usage`.
pub fn taken(card: usize, mut usage: Usage) -> usize {
    let files = FOLDER.iter().flat_map(|folder| fs::read_dir(folder).unwrap()).flatten();
    let suffix = FOLDER.as_deref().map(presence::suffix).unwrap_or_default();
    let others =
        files.map(|file| file.path()).filter(|it| presence::is_another_living(it, &suffix));
    let texts = others.filter_map(|path| fs::read_to_string(path).ok());
    for line in String::from_iter(texts).lines() {
        let numbers = Vec::from_iter(line.split(' ').filter_map(|word| word.parse::<usize>().ok()));
        match numbers[..] {
            _ if !line.starts_with("shared") => usage.own += numbers.get(card).unwrap_or(&0),
            [of, inode, size] if of == card => _ = usage.shared.insert(inode as u64, size),
            _ => {}
        }
    }
    usage.total()
}

/// Tells the other processes what this one uses now.
pub fn publish() {
    let Some(folder) = FOLDER.as_ref() else { return };
    let (is_away, mut world) = (crate::checkpoint::is_checkpointed(), world());
    let (mut own, mut shared) = ([0; CARDS], String::new());
    for device in (0..DEVICES).map(Device).filter(|_| !is_away) {
        let (card, usage) = (card_of(device), world.usage(device));
        own[card] = usage.own;
        shared.extend(
            usage.shared.iter().map(|(inode, size)| format!("shared {card} {inode} {size}\n")),
        );
    }
    let file = presence::claim(folder, is_away);
    let text = own.map(|bytes| bytes.to_string()).join(" ") + "\n" + &shared;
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
        let free = CAPACITY.saturating_sub(taken(handle - 1, Usage::default()));
        info.map(|info| info[1..].copy_from_slice(&[CAPACITY, 0, free, CAPACITY - free]))
    }
}
