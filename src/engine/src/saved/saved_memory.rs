//! The memory of one cycle: what is saved, where it is, and how to put it back.

use crate::{
    Cause, Config, Memory, Spare,
    background::in_background,
    block::Block,
    saved::{
        borrowings::{Borrowings, placeholder},
        discards::Discards,
        host_blocks::HostBlocks,
        keeper_uploads::KeeperUploads,
        kernel_cache::KernelCache,
        saved_device::SavedDevice,
    },
};
use gpuckpt_cuda::{Address, Device, Driver, GpuPair, Resource};
use gpuckpt_host::is_in_memory;
use gpuckpt_image::side_by_side;
use gpuckpt_transfer::{Buffers, Keeper, Traffic, Transfer};
use parking_lot::Mutex;
use rangemap::RangeSet;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

#[derive(Default)]
pub(crate) struct SavedMemory {
    /// Empty between cycles.
    pub devices: BTreeMap<Device, SavedDevice>,
    /// The host buffers that the last cycle has left, for the next to use again.
    kept: BTreeMap<Device, Buffers>,
    /// Devices that have memory and had no context, and whose primary one the copies retain.
    retained: Vec<Device>,
    pub borrowed: Borrowings,
    pub on_host: HostBlocks,
    /// The handles in the image of which the application may have descriptors.
    exported: BTreeSet<(u32, u64)>,
    pub kernels: KernelCache,
    pub keeper: KeeperUploads,
    pub discards: Discards,
    /// That of the latest copy.
    traffic: Traffic,
}

impl SavedMemory {
    /// The size of the images in host memory, in use or kept.
    pub fn image_bytes(&self) -> u64 {
        self.buffers().map(|buffers| buffers.store.host_bytes() as u64).sum()
    }

    /// The host memory that is in use or kept, and that the host does not count as available.
    pub fn resident_bytes(&self) -> u64 {
        self.buffers().map(Buffers::resident_bytes).sum()
    }

    pub fn is_pinned(&self) -> bool {
        self.buffers().any(|buffers| !buffers.pins.is_empty())
    }

    /// The memory that is still to be made on each device.
    pub fn missing_bytes(&self) -> impl Iterator<Item = (Device, u64)> {
        self.devices.iter().map(|(&device, saved)| (device, saved.missing_bytes()))
    }

    /// The files that hold the memory.
    pub fn files(&self) -> Vec<PathBuf> {
        self.buffers().filter_map(|buffers| buffers.store.file().map(Path::to_owned)).collect()
    }

    /// Fails unless those are there and look whole. They may have been moved to `folder`.
    pub fn find_files(&mut self, folder: Option<&Path>) -> Result<(), Cause> {
        self.devices
            .values_mut()
            .try_for_each(|saved| saved.buffers.store.find_file(folder))
            .map_err(|error| Cause::Transfer(error.into()))
    }

    /// Moves the image of released memory to files in `folder`.
    pub fn write_to(&mut self, folder: &Path, copied: &AtomicU64) -> Result<(), Cause> {
        self.each_device(|saved| Ok(saved.transfer.write_to(folder, &mut saved.buffers, copied)?))
    }

    /// Has the files end with the cycle. One that cannot lose its name stays, as any other image file.
    pub fn unlink_files(&mut self) {
        for error in self.devices.values_mut().filter_map(|it| it.buffers.store.unlink_file().err())
        {
            tracing::warn!("an image file will stay on the disk: {error}");
        }
    }

    /// The host memory that [`Self::write_to`] takes.
    pub fn host_bytes_to_move(&self, folder: &Path) -> u64 {
        let moving = self.devices.values().filter(|saved| !saved.buffers.store.lies_in(folder));
        moving
            .filter(|_| is_in_memory(folder))
            .map(|saved| saved.transfer.index().image_bytes() as u64)
            .sum()
    }

    /// That of the latest copy.
    pub fn traffic(&self) -> Traffic {
        Traffic { discarded: self.discards.bytes(), ..self.traffic }
    }

    /// Unpins the image, or at least one piece of it `until` then. The application must be at rest.
    pub fn unpin(&mut self, memory: &Memory, until: Option<Instant>) -> Result<(), Cause> {
        let contexts = if self.is_pinned() { memory.contexts.live()? } else { return Ok(()) };
        let lives = |context| contexts.iter().any(|&(live, _)| live == context);
        let in_use = self.devices.values_mut().map(|saved| &mut saved.buffers);
        for Buffers { pins, .. } in in_use.chain(self.kept.values_mut()) {
            while !pins.is_empty() {
                pins.unpin_one(memory.driver, lives)?;
                if until.is_some_and(|until| Instant::now() >= until) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Copies all tracked memory to the host. The application must be at rest.
    pub fn save(
        &mut self,
        memory: &Memory,
        config: &Config,
        keeper: Option<&'static dyn Keeper>,
        waits_for_resumes: bool,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        self.unpin(memory, None)?;
        self.keeper.client = keeper;
        memory.loans.set_disturbed(false);
        let zeros = self.discards.begin_cycle(memory, config.discard)?;
        let planned = self.plan(memory, config, zeros);
        let saved = planned.and_then(|()| self.download(memory, waits_for_resumes, copied));
        saved.inspect_err(|_| self.drop_devices(memory.driver))
    }

    /// Surveys the memory, and returns the size that its image would have. That changes no byte. The
    /// application must be at rest.
    pub fn measure(&mut self, memory: &Memory, config: &Config) -> Result<u64, Cause> {
        self.unpin(memory, None)?;
        let (zeros, total) =
            (memory.marked().into_iter().filter(|_| config.discard), AtomicU64::new(0));
        let measured = self.plan(memory, config, zeros.collect()).and_then(|()| {
            self.each_device(|saved| {
                let _allocation = memory.restores.wait_for(saved.gpu);
                total.fetch_add(saved.transfer.measure(&mut saved.buffers)?, Relaxed);
                Ok(())
            })
        });
        self.drop_devices(memory.driver);
        measured.map(|()| total.into_inner())
    }

    /// Fills the image from the device, which must hold every byte.
    pub fn download(
        &mut self,
        memory: &Memory,
        waits_for_resumes: bool,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        self.unpin(memory, None)?;
        copied.store(0, Relaxed);
        self.copy_each_device(|saved| {
            let allocation = waits_for_resumes.then(|| memory.restores.wait_for(saved.gpu));
            Ok(saved.transfer.download(&mut saved.buffers, copied, || drop(allocation))?)
        })
    }

    /// Notes that the device and the image have the same bytes, so that blocks can stay.
    pub fn note_as_saved(&mut self) {
        self.devices.values_mut().for_each(SavedDevice::note_as_saved);
    }

    /// Whether a suspend has left blocks on the GPU.
    pub fn has_resident_blocks(&self) -> bool {
        self.devices.values().flat_map(|saved| &saved.blocks).any(|block| !block.is_released())
    }

    /// Releases the saved memory that is still on the GPU, and keeps its addresses. `keep` has the
    /// millionths of it that may stay on each GPU.
    pub fn unmap(&mut self, memory: &Memory, keep: &BTreeMap<String, u64>) -> Result<(), Cause> {
        // A resume that failed has left it pinned.
        self.unpin(memory, None)?;
        memory.loans.neighbours.replace_descriptors(&self.exported, &placeholder)?;
        self.on_host.release_shared(memory)?;
        self.each_device(|saved| {
            let share = keep.get(&saved.gpu.to_string()).copied().unwrap_or(0);
            Ok(saved.release(memory.driver, share)?)
        })?;
        self.keeper.end_earlier_uploads();
        memory.set_foreign(self.foreign_blocks());
        Ok(())
    }

    /// The ids of the blocks on the GPU that the keeper has made.
    fn foreign_blocks(&self) -> BTreeSet<u64> {
        let blocks = self.devices.values().flat_map(|saved| &saved.blocks);
        blocks.filter(|block| block.is_foreign).map(|block| block.id).collect()
    }

    /// Notes a restore onto other GPUs.
    pub fn follow(&mut self, device_map: &[GpuPair]) {
        self.devices.values_mut().for_each(|saved| saved.gpu = saved.gpu.moved_by(device_map));
    }

    /// Brings back what fits in the spare room, or else everything. The image stays whole.
    pub fn fill(
        &mut self,
        memory: &Memory,
        spare: Option<&Spare>,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        self.unpin(memory, None)?;
        copied.store(self.devices.values().map(SavedDevice::filled_bytes).sum(), Relaxed);
        let keeper = self.keeper.client;
        self.each_device(|saved| {
            saved.fill(keeper, spare.map_or(u64::MAX, |spare| spare.on(saved.gpu)), copied)
        })
    }

    /// Has the keeper, if there is one, begin on further blocks that fit in the spare room.
    pub fn take_room(&mut self, spare: &Spare, copied: &AtomicU64) -> Result<(), Cause> {
        let Some(keeper) = self.keeper.client else { return Ok(()) };
        self.each_device(|saved| {
            saved.take_room(keeper, spare.on(saved.gpu), copied);
            Ok(())
        })
    }

    /// Brings back whatever is not back yet.
    pub fn restore(&mut self, memory: &Memory, copied: &AtomicU64) -> Result<(), Cause> {
        self.fill(memory, None, copied)?;
        self.copy_each_device(SavedDevice::finish)?;
        self.discards.zero_late_ones(memory)?;
        self.on_host.restore(memory)?;
        memory.loans.neighbours.replace_descriptors(&self.exported, &|what| {
            Ok(memory.export(what).map_err(Cause::Export)?.descriptor)
        })
    }

    /// Keeps the image between cycles, but lets the kernel take its pages.
    pub fn make_reclaimable(&mut self) {
        self.kept.values_mut().for_each(Buffers::make_reclaimable);
    }

    /// Gives the image back between cycles, on another thread.
    pub fn give_back(&mut self) {
        let kept = std::mem::take(&mut self.kept);
        in_background(move || kept.into_values().for_each(|buffers| buffers.store.release()));
    }

    fn buffers(&self) -> impl Iterator<Item = &Buffers> {
        self.devices.values().map(|saved| &saved.buffers).chain(self.kept.values())
    }

    fn plan(
        &mut self,
        memory: &Memory,
        config: &Config,
        zeros: RangeSet<Address>,
    ) -> Result<(), Cause> {
        let driver = memory.driver;
        let mut by_device: BTreeMap<Device, Vec<Block>> = BTreeMap::new();
        for block in memory.blocks() {
            by_device.entry(block.device()).or_default().push(block);
        }
        self.borrowed = Borrowings(memory.borrowed_blocks()?);
        self.on_host = HostBlocks::new(memory.host_blocks());
        self.exported = memory.exported_handles();
        let contexts = memory.contexts.live()?;
        let streams = config.copy.streams_for_each_of(by_device.len());
        let is_shared = self.keeper.client.is_some() && config.copy.store.is_none();
        self.kept.retain(|device, buffers| {
            by_device.contains_key(device) && buffers.store.shared().is_some() == is_shared
        });
        for (device, mut blocks) in by_device {
            // Any context on a device sees all of the memory that is mapped for the device.
            let context = match contexts.iter().find(|(_, of)| *of == device) {
                Some(&(context, _)) => context,
                None => driver.retain_primary(device).inspect(|_| self.retained.push(device))?,
            };
            let gpu = driver.uuid(device)?;
            let buffers = match self.kept.remove(&device) {
                Some(kept) => kept,
                None => Buffers::new(driver, device, is_shared)?,
            };
            if let Err(error) = blocks.iter_mut().try_for_each(|block| block.open_window(driver)) {
                self.kept.insert(device, buffers);
                close_windows(driver, blocks);
                return Err(error.into());
            }
            blocks.sort_by_key(Block::window);
            let windows = Vec::from_iter(blocks.iter().map(Block::window));
            let code = self.kernels.of(device);
            let transfer =
                Transfer::new(driver, (context, device), &windows, &config.copy, streams, code)
                    .with_zeros(zeros.clone());
            self.devices.insert(device, SavedDevice::new(blocks, transfer, buffers, gpu));
        }
        Ok(())
    }

    /// Drops what only the copies needed, once the device holds the memory.
    pub fn end_cycle(&mut self, memory: &Memory) {
        memory.set_foreign(self.foreign_blocks());
        self.keeper.end_cycle(&mut self.devices);
        self.drop_devices(memory.driver);
    }

    fn drop_devices(&mut self, driver: &Driver) {
        (self.borrowed, self.on_host) = Default::default();
        self.discards.forget_late_ones();
        for (device, mut saved) in std::mem::take(&mut self.devices) {
            close_windows(driver, saved.blocks);
            saved.buffers.store.forget_file();
            self.kept.insert(device, saved.buffers);
        }
        for device in self.retained.drain(..) {
            let _ = driver.give_back(Resource::PrimaryContext(device));
        }
    }

    fn each_device(
        &mut self,
        work: impl Fn(&mut SavedDevice) -> Result<(), Cause> + Sync,
    ) -> Result<(), Cause> {
        side_by_side(self.devices.values_mut().collect(), work)
    }

    fn copy_each_device(
        &mut self,
        copy: impl Fn(&mut SavedDevice) -> Result<Traffic, Cause> + Sync,
    ) -> Result<(), Cause> {
        let total = Mutex::new(Traffic::default());
        self.each_device(|saved| copy(saved).map(|more| total.lock().add(more)))?;
        self.traffic = total.into_inner();
        Ok(())
    }
}

/// A window that stays open costs no byte of the application's, so that fails no command.
fn close_windows(driver: &Driver, blocks: Vec<Block>) {
    for error in blocks.into_iter().filter_map(|block| block.close_window(driver).err()) {
        tracing::warn!("a temporary mapping stays: {error}");
    }
}
