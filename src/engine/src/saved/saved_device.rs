//! One device's saved memory, and the way back of its blocks: from the keeper where it helps, and
//! otherwise from the image.

use crate::{
    Cause,
    block::Block,
    saved::{
        incoming::{Incoming, end_all},
        retention::{Resident, retain},
    },
};
use gpuckpt_cuda::{CallError, Code, Driver, Uuid};
use gpuckpt_protocol::WHOLE_SHARE;
use gpuckpt_transfer::{
    Buffers, Delivery, Keeper, Traffic, Transfer, UploadRequest,
    timeline::{self, Track},
};
use parking_lot::Mutex;
use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

/// The driver frees a dead keeper's memory some time after the keeper's socket has closed.
const KEEPERS_END: Duration = Duration::from_secs(5);
/// A block is sparse if the image holds less than one part in this many of it.
const SPARSE: usize = 16;
const RETRY: Duration = Duration::from_millis(10);

pub(crate) struct SavedDevice {
    /// In the order of their windows.
    pub blocks: Vec<Block>,
    pub transfer: Transfer,
    pub buffers: Buffers,
    pub gpu: Uuid,
    /// What came of asking the keeper. After a failure it is not asked again in this command.
    pub keepers_answer: Option<Result<(), String>>,
    /// Uploads whose memory the keeper may still be letting go of.
    pub delivered: Vec<Box<dyn Delivery>>,
    /// The upload whose blocks are not imported yet.
    pending: Option<Incoming>,
    /// The uploads whose blocks are imported, and which the keeper may still be filling.
    filling: Vec<Incoming>,
    /// Until when the GPU may be full of a failed keeper's memory.
    crowded_until: Option<Instant>,
    /// That of the blocks that are back.
    traffic: Traffic,
}

impl SavedDevice {
    pub fn new(blocks: Vec<Block>, transfer: Transfer, buffers: Buffers, gpu: Uuid) -> Self {
        let (keepers_answer, delivered, pending, filling, crowded_until, traffic) =
            Default::default();
        Self {
            blocks,
            transfer,
            buffers,
            gpu,
            keepers_answer,
            delivered,
            pending,
            filling,
            crowded_until,
            traffic,
        }
    }

    /// The device memory that is neither there nor being made.
    pub fn missing_bytes(&self) -> u64 {
        let bytes = |block: &Block| block.window().len as u64;
        let requested = self.pending.iter().flat_map(|pending| &pending.places);
        let released: u64 = self.blocks.iter().filter(|block| block.is_released()).map(bytes).sum();
        released - requested.map(|&place| bytes(&self.blocks[place])).sum::<u64>()
    }

    pub fn filled_bytes(&self) -> u64 {
        self.traffic.raw + self.filling.iter().map(|upload| upload.counted).sum::<u64>()
    }

    /// Shows the image to the keeper, or books a file's upload.
    pub fn offer(&mut self, keeper: &dyn Keeper, restore_bytes: u64) {
        let request =
            self.request_for(&self.choose(u64::MAX, Block::suits_the_keeper), self.gpu, false);
        self.keepers_answer = match (self.buffers.store.file(), self.buffers.store.shared()) {
            (Some(_), _) if self.buffers.store.is_unlinked() => None,
            (Some(file), _) => keeper.book(&request, file, restore_bytes).err().map(Err),
            (_, Some(image)) => Some(keeper.hold(&request, image, self.transfer.index())),
            _ => Some(Err("the host has refused memory that can be shared".into())),
        };
    }

    /// Takes over the upload of its file, if the keeper has begun that. Returns what the keeper sees
    /// free on the GPU.
    pub fn look_ahead(&mut self, keeper: &dyn Keeper) -> Option<u64> {
        if self.has_given_up() {
            return None;
        }
        if self.pending.is_none() && self.buffers.store.file().is_some() {
            let places = self.choose(u64::MAX, Block::suits_the_keeper);
            self.pending =
                self.start(places, self.gpu, false, |request| keeper.claim(request)).ok();
        }
        keeper.free_bytes(&self.gpu.to_string()).map_err(|why| self.give_up_the_keeper(why)).ok()?
    }

    /// Has the keeper begin on the blocks that it can bring to `gpu`, up to `limit` bytes in all.
    pub fn request_upload(&mut self, keeper: &dyn Keeper, gpu: Uuid, limit: u64, by_kernel: bool) {
        if let Some(elsewhere) = self.pending.take_if(|it| it.delivery.gpu() != gpu.to_string()) {
            elsewhere.delivery.end();
        }
        let places = self.choose(limit, |block| block.suits_the_keeper() && block.is_released());
        if self.pending.is_none() && !places.is_empty() && !self.has_given_up() {
            match self.start(places, gpu, by_kernel, |request| keeper.request(request)) {
                Ok(pending) => self.pending = Some(pending),
                Err(why) => self.give_up_the_keeper(why),
            }
        }
    }

    /// Ends the keeper's uploads, and waits until the keeper holds none of their memory.
    pub fn end_uploads(&mut self) {
        let open = self.pending.take().into_iter().chain(self.filling.drain(..));
        end_all(open.map(|upload| upload.delivery).chain(self.delivered.drain(..)));
    }

    /// Notes that every block has the bytes that the image has.
    pub fn note_as_saved(&mut self) {
        self.blocks.iter_mut().for_each(|block| block.is_filled = true);
    }

    /// Whether a block has left that needs the link to come back.
    pub fn lacks_data(&self) -> bool {
        self.blocks.iter().any(|block| !block.is_filled && !self.is_sparse(block))
    }

    /// The size of the `wanted` blocks that come back almost without the link.
    pub fn sparse_bytes(&self, wanted: impl Fn(&Block) -> bool) -> u64 {
        let sparse = self.blocks.iter().filter(|block| wanted(block) && self.is_sparse(block));
        sparse.map(|block| block.window().len as u64).sum()
    }

    /// Releases the blocks that are still on the GPU, but for a `share` of all, in millionths.
    pub fn release(&mut self, driver: &Driver, share: u64) -> Result<(), CallError> {
        // An upload that outlived a failed release would have its blocks count as filled.
        self.delivered.extend(self.filling.drain(..).map(|upload| upload.delivery));
        let size = |block: &Block| block.window().len as u64;
        let all: u64 = self.blocks.iter().map(size).sum();
        // Another process could write to a shared block, and the image would not have that.
        let may_stay = |(_, block): &(_, &Block)| share > 0 && block.is_filled && !block.is_shared;
        let resident = self.blocks.iter().enumerate().filter(may_stay).map(|(place, block)| {
            Resident { place, bytes: size(block), is_sparse: self.is_sparse(block) }
        });
        let staying = retain(resident.collect(), all * share.min(WHOLE_SHARE) / WHOLE_SHARE);
        self.forget_contents();
        staying.into_iter().for_each(|place| self.blocks[place].is_filled = true);
        let mut leaving = self.blocks.iter_mut().filter(|block| !block.is_filled);
        leaving.try_for_each(|block| block.release(driver))?;
        self.end_uploads();
        Ok(())
    }

    /// Has the keeper begin on further blocks in `room` that has just been released, and maps them without
    /// waiting for their bytes.
    pub fn take_room(&mut self, keeper: &dyn Keeper, room: u64, copied: &AtomicU64) {
        self.request_upload(keeper, self.gpu, room.saturating_add(self.taken_bytes()), true);
        self.import(copied);
    }

    /// Brings blocks back, up to `limit` bytes in all.
    pub fn fill(
        &mut self,
        keeper: Option<&dyn Keeper>,
        limit: u64,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        // What was requested before the driver's restore had to leave room for that.
        for _ in 0..2 {
            if let Some(keeper) = keeper {
                self.request_upload(keeper, self.gpu, limit, false);
            }
            self.import(copied);
        }
        self.await_uploads(copied);
        let (mut places, driver) = (self.choose(limit, |_| true), self.transfer.driver);
        if places.is_empty() {
            return Ok(());
        }
        places.sort();
        let blocks = self.blocks.iter_mut().enumerate();
        let chosen = blocks.filter(|(place, _)| places.binary_search(place).is_ok());
        let mut chosen = Vec::from_iter(chosen.map(|(_, block)| block));
        // A keeper that has not reported the end of its copies may still write to what it has made.
        chosen
            .iter_mut()
            .filter(|block| block.is_foreign)
            .try_for_each(|block| block.release(driver))?;
        let windows = Vec::from_iter(chosen.iter().map(|block| block.window()));
        let (chosen, crowded_until) = (Mutex::new(chosen), self.crowded_until);
        let is_crowded = |error: &CallError| {
            error.code == Code::OUT_OF_MEMORY
                && crowded_until.is_some_and(|end| Instant::now() < end)
        };
        let traffic =
            self.transfer.upload(&mut self.buffers, &windows, copied, |mapped_up_to| {
                for block in chosen.lock().iter_mut() {
                    while let Err(error) = block.restore(driver) {
                        if !is_crowded(&error) {
                            return Err(error);
                        }
                        thread::sleep(RETRY);
                    }
                    mapped_up_to(block.window().end());
                }
                Ok(())
            })?;
        self.note_filled(&places, traffic);
        Ok(())
    }

    /// Ends the way back, once every block is filled.
    pub fn finish(&mut self) -> Result<Traffic, Cause> {
        let verified = self.transfer.finish(&mut self.buffers).inspect_err(|error| {
            if self.traffic.by_keeper > 0 {
                self.keepers_answer = Some(Err(error.to_string()));
            }
            self.forget_contents();
        })?;
        Ok(Traffic { verified, ..self.traffic })
    }

    /// Whether little of a block needs the link, as with a KV cache that is discarded.
    fn is_sparse(&self, block: &Block) -> bool {
        let window = block.window();
        self.transfer.index().stored_bytes_in(window.range()) < window.len / SPARSE
    }

    /// The places of the `wanted` blocks that are not filled, and that fit in `limit` beside the rest.
    /// The sparse ones come last, so that the link is busy from the start and under a short limit.
    fn choose(&self, limit: u64, wanted: impl Fn(&Block) -> bool) -> Vec<usize> {
        let mut room = limit.saturating_sub(self.taken_bytes());
        let fits = |(_, block): &(usize, &Block)| {
            let left = room.checked_sub(block.window().len as u64);
            left.filter(|_| !block.is_filled && wanted(block))
                .inspect(|&left| room = left)
                .is_some()
        };
        let mut blocks = Vec::from_iter(self.blocks.iter().enumerate());
        blocks.sort_by_cached_key(|(_, block)| self.is_sparse(block));
        blocks.into_iter().filter(fits).map(|(place, _)| place).collect()
    }

    /// The size of the blocks that are back, or that the keeper is filling.
    fn taken_bytes(&self) -> u64 {
        let filling = self.filling.iter().flat_map(|upload| &upload.places);
        self.traffic.raw + filling.map(|&place| self.blocks[place].window().len as u64).sum::<u64>()
    }

    fn request_for(&self, places: &[usize], gpu: Uuid, by_kernel: bool) -> UploadRequest {
        let blocks = places.iter().map(|&place| self.blocks[place].shape()).collect();
        UploadRequest { image: self.buffers.store.id(), gpu: gpu.to_string(), blocks, by_kernel }
    }

    fn start(
        &self,
        places: Vec<usize>,
        gpu: Uuid,
        by_kernel: bool,
        ask: impl FnOnce(&UploadRequest) -> Result<Box<dyn Delivery>, String>,
    ) -> Result<Incoming, String> {
        let event = timeline::begin(Track::Keeper(self.transfer.device), "order", 0);
        let (began, delivery) = (Instant::now(), ask(&self.request_for(&places, gpu, by_kernel))?);
        Ok(Incoming::new(places, delivery, event, began))
    }

    fn import(&mut self, copied: &AtomicU64) {
        let Some(mut upload) = self.pending.take() else { return };
        let driver = self.transfer.driver;
        let import = || upload.import(driver, &mut self.blocks, copied);
        match driver.in_context(self.transfer.context, import) {
            Ok(()) => self.filling.push(upload),
            Err(error) => self.abandon(upload, &error, copied),
        }
    }

    fn await_uploads(&mut self, copied: &AtomicU64) {
        let (mut busy_until, mut has_failed) = (None, false);
        for mut upload in std::mem::take(&mut self.filling) {
            // A keeper that hangs is waited for only once.
            if has_failed {
                copied.fetch_sub(upload.counted, Relaxed);
                continue;
            }
            match upload.await_copies(copied) {
                Ok(traffic) => {
                    upload.event.end_after(traffic.keeper_time, traffic.sent);
                    // The time in which uploads overlap counts once.
                    let start = upload.began.max(busy_until.unwrap_or(upload.began));
                    let end = *busy_until.insert(start.max(upload.began + traffic.keeper_time));
                    self.note_filled(
                        &upload.places,
                        Traffic { keeper_time: end - start, ..traffic },
                    );
                    self.delivered.push(upload.delivery);
                    self.keepers_answer.get_or_insert(Ok(()));
                }
                Err(error) => {
                    has_failed = true;
                    self.abandon(upload, &error, copied);
                }
            }
        }
    }

    fn abandon(&mut self, upload: Incoming, error: &Cause, copied: &AtomicU64) {
        copied.fetch_sub(upload.counted, Relaxed);
        upload.delivery.end();
        self.give_up_the_keeper(error.to_string());
    }

    fn has_given_up(&self) -> bool {
        matches!(self.keepers_answer, Some(Err(_)))
    }

    fn give_up_the_keeper(&mut self, why: String) {
        tracing::info!("the resume goes on without the keeper: {why}");
        self.keepers_answer = Some(Err(why));
        self.crowded_until = Some(Instant::now() + KEEPERS_END);
    }

    fn note_filled(&mut self, places: &[usize], traffic: Traffic) {
        places.iter().for_each(|&place| self.blocks[place].is_filled = true);
        let streams = self.traffic.streams.max(traffic.streams);
        self.traffic.add(traffic);
        self.traffic.streams = streams;
    }

    fn forget_contents(&mut self) {
        self.blocks.iter_mut().for_each(|block| block.is_filled = false);
        self.traffic = Traffic::default();
    }
}
