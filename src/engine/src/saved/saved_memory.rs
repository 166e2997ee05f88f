//! The memory of one cycle: what is saved, where it is, and how to put it back.

use crate::{
    Cause, Config, Delivery, Keeper, Marked, Memory, Spare, Traffic,
    block::Block,
    placement,
    saved::{
        borrowings::{Borrowings, placeholder},
        footprint::Footprint,
        host_blocks::HostBlocks,
        saved_device::SavedDevice,
    },
    transfer::{Transfer, buffers::Buffers},
    workers::in_background,
};
use gpuckpt_codec::Compiled;
use gpuckpt_cuda::{Address, Device, Driver, GpuPair, Resource};
use gpuckpt_host::is_in_memory;
use gpuckpt_image::side_by_side;
use parking_lot::Mutex;
use rangemap::RangeSet;
use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

#[derive(Default)]
pub(crate) struct SavedMemory {
    parts: BTreeMap<Device, SavedDevice>,
    /// The host buffers of each saved device, which are kept from one cycle to the next.
    buffers: BTreeMap<Device, Buffers>,
    /// Devices that have memory and had no context, and whose primary one the copies retain.
    retained: Vec<Device>,
    pub borrowed: Borrowings,
    pub on_host: HostBlocks,
    /// The handles in the image of which the application may have descriptors.
    exported: BTreeSet<(u32, u64)>,
    /// The codec kernels for each device that has had a context; `None` where the GPU is too old.
    kernels: BTreeMap<Device, Option<Compiled>>,
    /// The keeper, if this cycle may upload through it.
    keeper: Option<&'static dyn Keeper>,
    /// The keeper's uploads of the last cycle, whose memory it may still be letting go of.
    delivered: Vec<Box<dyn Delivery>>,
    /// What came of asking the keeper, as of the latest command that did.
    pub keepers_answer: Option<Result<(), String>>,
    /// The marked bytes that the latest suspend has dropped.
    discarded: RangeSet<Address>,
    /// Those that are in the image, since the process was suspended before they were to be dropped.
    discarded_late: Vec<Marked>,
    traffic: Traffic,
}

impl SavedMemory {
    pub fn image_bytes(&self) -> u64 {
        self.buffers.values().map(Buffers::image_bytes).sum()
    }

    /// The host memory that is in use or kept, and that the host does not count as available.
    pub fn resident_bytes(&self) -> u64 {
        self.buffers.values().map(Buffers::resident_bytes).sum()
    }

    pub fn devices(&self) -> impl Iterator<Item = Device> {
        self.parts.keys().copied()
    }

    /// The memory that is still to be made on each device.
    pub fn missing_bytes(&self) -> impl Iterator<Item = (Device, u64)> {
        self.parts.iter().map(|(&device, part)| (device, part.missing_bytes()))
    }

    /// The files that hold the memory.
    pub fn files(&self) -> Vec<PathBuf> {
        self.parts.values().filter_map(|part| part.transfer.file().map(Path::to_owned)).collect()
    }

    /// Fails unless those are there and look whole. They may have been moved to `folder`.
    pub fn find_files(&mut self, folder: Option<&Path>) -> Result<(), Cause> {
        self.parts.values_mut().try_for_each(|part| part.transfer.find_file(folder))
    }

    /// Moves the image of released memory to files in `folder`.
    pub fn write_to(&mut self, folder: &Path, copied: &AtomicU64) -> Result<(), Cause> {
        self.each_device(|part, buffers| part.transfer.write_to(folder, buffers, copied))
    }

    /// The host memory that [`Self::write_to`] takes.
    pub fn host_bytes_to_move(&self, folder: &Path) -> u64 {
        let transfers = self.parts.values().map(|part| &part.transfer);
        let moving = transfers.filter(|it| it.file().and_then(Path::parent) != Some(folder));
        moving.filter(|_| is_in_memory(folder)).map(|it| it.index().image_bytes() as u64).sum()
    }

    /// That of the latest copy.
    pub fn traffic(&self) -> Traffic {
        let discarded = self.discarded.iter().map(|range| range.end - range.start).sum();
        Traffic { discarded, ..self.traffic }
    }

    /// Has the marked bytes of an image that is already saved come back as zeros.
    pub fn discard_late(&mut self, memory: &Memory) {
        self.discarded_late.extend(memory.marks());
    }

    /// Finds each device's kernels. That may take the loader's lock, so the gate must be open.
    pub fn find_kernels(&mut self, memory: &Memory) {
        for (_, device) in memory.contexts.live().unwrap_or_default() {
            if let Entry::Vacant(slot) = self.kernels.entry(device) {
                match Compiled::for_device(memory.driver, device) {
                    Ok(code) => _ = slot.insert(code),
                    Err(error) => tracing::warn!("GPU {} gets no kernels: {error}", device.0),
                }
            }
        }
    }

    pub fn is_pinned(&self) -> bool {
        self.buffers.values().any(|buffers| !buffers.pins.is_empty())
    }

    /// Unpins the image, or at least one piece of it `until` then. The application must be at rest.
    pub fn unpin(&mut self, memory: &Memory, until: Option<Instant>) -> Result<(), Cause> {
        let contexts = if self.is_pinned() { memory.contexts.live()? } else { return Ok(()) };
        let lives = |context| contexts.iter().any(|&(live, _)| live == context);
        for Buffers { pins, .. } in self.buffers.values_mut() {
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
        self.keeper = keeper;
        memory.loans.set_disturbed(false);
        self.discarded = memory.zero(&if config.discard { memory.marks() } else { Vec::new() })?;
        let planned = self.plan(memory, config, self.discarded.clone());
        let saved = planned.and_then(|()| self.download(memory, waits_for_resumes, copied));
        saved.inspect_err(|_| self.drop_parts(memory.driver))
    }

    /// Surveys the memory, and returns the size that its image would have. That changes no byte. The
    /// application must be at rest.
    pub fn measure(&mut self, memory: &Memory, config: &Config) -> Result<u64, Cause> {
        self.unpin(memory, None)?;
        let (zeros, total) =
            (memory.marked().into_iter().filter(|_| config.discard), AtomicU64::new(0));
        let measured = self.plan(memory, config, zeros.collect()).and_then(|()| {
            self.each_device(|part, buffers| {
                let _allocation = memory.restores.wait_for(part.gpu);
                total.fetch_add(part.transfer.measure(buffers)?, Relaxed);
                Ok(())
            })
        });
        self.drop_parts(memory.driver);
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
        self.copy_each_device(|part, buffers| {
            let allocation = waits_for_resumes.then(|| memory.restores.wait_for(part.gpu));
            part.transfer.download(buffers, copied, || drop(allocation))
        })
    }

    /// Releases the saved memory that is still on the GPU, and keeps its addresses.
    pub fn unmap(&mut self, memory: &Memory) -> Result<(), Cause> {
        // A resume that failed has left it pinned.
        self.unpin(memory, None)?;
        memory.loans.neighbours.replace_descriptors(&self.exported, &placeholder)?;
        self.on_host.release_shared(memory)?;
        self.each_device(|part, _| Ok(part.release(memory.driver)?))?;
        self.delivered.drain(..).for_each(Delivery::end);
        memory.set_foreign(BTreeSet::new());
        Ok(())
    }

    /// Shows the keeper the image of released memory.
    pub fn offer(&mut self, footprint: &Footprint) {
        let Some(keeper) = self.keeper else { return };
        for ((&device, part), buffers) in self.parts.iter_mut().zip(self.buffers.values()) {
            part.offer(keeper, buffers, footprint.restore_bytes(device, part.missing_bytes()));
        }
    }

    /// Takes over the uploads that the keeper has begun ahead of the process. Returns the free memory
    /// of the devices that it sees.
    pub fn look_ahead(&mut self) -> BTreeMap<Device, u64> {
        let keeper = self.keeper;
        let free =
            |(&device, part): (_, &mut SavedDevice)| Some((device, part.look_ahead(keeper?)?));
        self.parts.iter_mut().filter_map(free).collect()
    }

    /// Has the keeper begin on what fits in the spare room. This makes no driver call.
    pub fn order(&mut self, device_map: &[GpuPair], spare: &Spare) {
        let Some(keeper) = self.keeper else { return };
        for part in self.parts.values_mut() {
            let gpu = part.gpu.moved_by(device_map);
            part.order(keeper, gpu, spare.on(gpu));
        }
    }

    /// Ends a command's dealings with the keeper.
    pub fn leave_the_keeper(&mut self) {
        for part in self.parts.values_mut() {
            part.end_orders();
        }
        self.note_keepers_answer();
    }

    fn note_keepers_answer(&mut self) {
        let answers = self.parts.values_mut().filter_map(|part| part.keepers_answer.take());
        self.keepers_answer = answers.reduce(Result::and).or(self.keepers_answer.take());
    }

    /// Notes a restore onto other GPUs.
    pub fn follow(&mut self, device_map: &[GpuPair]) {
        self.parts.values_mut().for_each(|part| part.gpu = part.gpu.moved_by(device_map));
    }

    /// Brings back what fits in the spare room, or else everything. The image stays whole.
    pub fn fill(
        &mut self,
        memory: &Memory,
        spare: Option<&Spare>,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        self.unpin(memory, None)?;
        copied.store(self.parts.values().map(SavedDevice::filled_bytes).sum(), Relaxed);
        let keeper = self.keeper;
        self.each_device(|part, buffers| {
            part.fill(keeper, buffers, spare.map_or(u64::MAX, |spare| spare.on(part.gpu)), copied)
        })
    }

    /// Brings back whatever is not back yet.
    pub fn restore(&mut self, memory: &Memory, copied: &AtomicU64) -> Result<(), Cause> {
        self.fill(memory, None, copied)?;
        self.copy_each_device(SavedDevice::finish)?;
        self.discarded.extend(memory.zero(&self.discarded_late)?);
        self.on_host.restore(memory)?;
        memory.loans.neighbours.replace_descriptors(&self.exported, &|what| {
            Ok(memory.export(what).map_err(Cause::Export)?.descriptor)
        })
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
        let streams = config.streams.unwrap_or_else(|| placement::default_streams(by_device.len()));
        let is_shared = self.keeper.is_some() && config.store.is_none();
        self.buffers.retain(|device, buffers| {
            by_device.contains_key(device) && buffers.image.shared().is_some() == is_shared
        });
        for (device, mut blocks) in by_device {
            // Any context on a device sees all of the memory that is mapped for the device.
            let context = match contexts.iter().find(|(_, of)| *of == device) {
                Some(&(context, _)) => context,
                None => driver.retain_primary(device).inspect(|_| self.retained.push(device))?,
            };
            if let Entry::Vacant(slot) = self.buffers.entry(device) {
                slot.insert(Buffers::new(driver, device, is_shared)?);
            }
            let gpu = driver.uuid(device)?;
            if let Err(error) = blocks.iter_mut().try_for_each(|block| block.open_window(driver)) {
                close_windows(driver, blocks);
                return Err(error.into());
            }
            blocks.sort_by_key(Block::window);
            let windows = Vec::from_iter(blocks.iter().map(Block::window));
            let code = self.kernels.get(&device).cloned().flatten();
            let transfer =
                Transfer::new(driver, (context, device), &windows, config, streams, code)
                    .knowing(zeros.clone());
            self.parts.insert(device, SavedDevice::new(blocks, transfer, gpu));
        }
        Ok(())
    }

    /// Drops what only the copies needed, once the device holds the memory.
    pub fn end_cycle(&mut self, memory: &Memory) {
        let blocks = self.parts.values().flat_map(|part| &part.blocks);
        memory.set_foreign(blocks.filter(|block| block.is_foreign).map(|block| block.id).collect());
        self.note_keepers_answer();
        self.delivered.extend(self.parts.values_mut().flat_map(|part| part.delivered.drain(..)));
        self.drop_parts(memory.driver);
    }

    fn drop_parts(&mut self, driver: &Driver) {
        (self.borrowed, self.on_host) = Default::default();
        self.discarded_late.clear();
        for part in std::mem::take(&mut self.parts).into_values() {
            close_windows(driver, part.blocks);
        }
        for device in self.retained.drain(..) {
            let _ = driver.give_back(Resource::PrimaryContext(device));
        }
    }

    fn each_device(
        &mut self,
        work: impl Fn(&mut SavedDevice, &mut Buffers) -> Result<(), Cause> + Sync,
    ) -> Result<(), Cause> {
        let jobs = self.parts.values_mut().zip(self.buffers.values_mut()).collect();
        side_by_side(jobs, |(part, buffers)| work(part, buffers))
    }

    fn copy_each_device(
        &mut self,
        copy: impl Fn(&mut SavedDevice, &mut Buffers) -> Result<Traffic, Cause> + Sync,
    ) -> Result<(), Cause> {
        let total = Mutex::new(Traffic::default());
        self.each_device(|part, buffers| copy(part, buffers).map(|more| total.lock().add(more)))?;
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
