//! The way out: survey the tiles, and send those that must go through the ring.

use crate::{
    Buffers, CopyConfig, Traffic, Transfer, TransferError,
    plan::{self, Chunk},
    surveyor::Surveyor,
    timeline::{self, Track},
};
use gpuckpt_codec::{Finding, MIN_TILE};
use gpuckpt_cuda::{Lane, SLOTS_PER_LANE, Scratch};
use gpuckpt_image::{Form, Index, SinkRange, StoreError, Tile};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// A tile is coded if that saves at least one part in this many.
const MIN_SAVING: usize = 16;

fn is_sent(tile: &Tile) -> bool {
    !tile.kept
}

/// A discarded tile is known to hold zeros, and needs a digest only to be verified.
fn is_surveyed(tile: &Tile, config: &CopyConfig) -> bool {
    config.verify || tile.form == Form::Raw
}

impl Transfer {
    /// Fills the image from the device. It calls `has_its_scratch` once it takes no more device memory.
    pub fn download(
        &mut self,
        buffers: &mut Buffers,
        copied: &AtomicU64,
        has_its_scratch: impl FnOnce(),
    ) -> Result<Traffic, TransferError> {
        let earlier = std::mem::take(&mut buffers.restored);
        buffers.resident = false;
        buffers.store.begin(self.config.store.as_deref())?;
        let traffic = self.driver.in_context(self.context, || {
            let staging = self.classify(buffers, &earlier);
            has_its_scratch();
            let traffic = self.send(buffers, staging.as_ref(), copied)?;
            if staging.is_none() || self.surveyor.as_ref().map_or(Ok(true), Surveyor::codes_fit)? {
                return Ok(traffic);
            }
            tracing::info!("the memory changed while it was coded, so it is copied again");
            copied.fetch_sub(traffic.raw, Relaxed);
            self.forget_survey();
            self.send(buffers, None, copied)
        })?;
        let is_coded = |tile: &Tile| matches!(tile.form, Form::Coded(_));
        let kernels = self.surveyor.take_if(|_| !self.config.verify).map(|done| done.kernels);
        self.decoder = kernels.filter(|_| self.index.tiles.iter().any(is_coded));
        buffers.resident = true;
        if buffers.store.file().is_some() {
            buffers.empty()?;
        }
        Ok(traffic)
    }

    /// The size that the image would have.
    pub fn measure(&mut self, buffers: &mut Buffers) -> Result<u64, TransferError> {
        self.driver.in_context(self.context, || {
            self.classify(buffers, &Index::default());
            self.index.lay_out();
            Ok(self.index.image_bytes() as u64)
        })
    }

    fn forget_survey(&mut self) {
        (self.surveyor, self.decoder) = (None, None);
        let size = self.index.tile_size as u64;
        for tile in &mut self.index.tiles {
            let is_zero =
                self.zeroed.get(&tile.address).is_some_and(|run| tile.address + size <= run.end);
            *tile =
                Tile::new(tile.address, if is_zero { Form::Filled(0) } else { Form::Raw }, None);
        }
    }

    /// Gives each tile its form. Returns the device memory in which the lanes encode, if they do.
    fn classify(&mut self, buffers: &mut Buffers, earlier: &Index) -> Option<Scratch> {
        self.forget_survey();
        let findings = self.survey(buffers).unwrap_or_else(|error| {
            tracing::warn!("every byte is copied as it is, since the GPU's survey failed: {error}");
            Vec::new()
        });
        let (config, size) = (&self.config, self.index.tile_size);
        let surveyed = self.index.tiles.iter_mut().filter(|tile| is_surveyed(tile, config));
        for (tile, finding) in surveyed.zip(findings) {
            let is_worth_coding = finding.coding.bytes() <= size - size / MIN_SAVING;
            tile.digest = Some(finding.digest);
            tile.form = match finding.fill() {
                Some(word) if config.skip || tile.form == Form::Filled(word) => Form::Filled(word),
                _ if config.compress && is_worth_coding => Form::Coded(finding.coding),
                _ => Form::Raw,
            };
        }
        if config.skip {
            buffers.keep_unchanged(earlier, &mut self.index);
        }
        let tiles = self.index.tiles.iter_mut();
        let coded = Vec::from_iter(tiles.filter(|tile| matches!(tile.form, Form::Coded(_))));
        let len = self.max_streams * config.chunk_size;
        let staging = (!coded.is_empty()).then(|| Scratch::new(self.driver, self.context, len))?;
        let staging = staging.inspect_err(|error| {
            tracing::warn!("nothing is compressed, since the GPU has no room for that: {error}");
            coded
                .into_iter()
                .for_each(|tile| *tile = Tile::new(tile.address, Form::Raw, tile.digest));
        });
        staging.ok()
    }

    /// A finding for each tile that is surveyed, or none if no setting asks for them.
    fn survey(&mut self, buffers: &mut Buffers) -> Result<Vec<Finding>, TransferError> {
        let code = self.code.as_ref().filter(|_| self.index.tile_size >= MIN_TILE);
        // An old GPU is worth a warning only where the user has asked for something.
        if !self.config.uses_kernels() || (code.is_none() && !self.config.verify) {
            return Ok(Vec::new());
        }
        let (code, key) = (code.ok_or(TransferError::NoKernels)?, buffers.key()?);
        let _span = tracing::debug_span!("survey").entered();
        let _event = timeline::begin(Track::Device(self.device), "survey", 0);
        let surveyor = Surveyor::new(self.driver, self.context, code, &self.index, key)?;
        let tiles = self.index.tiles.iter().filter(|tile| is_surveyed(tile, &self.config));
        let findings = self.on_the_gpu(|| Ok(surveyor.survey(tiles)?))?;
        self.surveyor = Some(surveyor);
        Ok(findings)
    }

    fn send(
        &mut self,
        buffers: &mut Buffers,
        staging: Option<&Scratch>,
        copied: &AtomicU64,
    ) -> Result<Traffic, TransferError> {
        self.index.lay_out();
        let chunk_size = self.config.chunk_size;
        let lanes_for = |chunks: &[Chunk]| self.max_streams.min(chunks.len());
        let ring_lanes = lanes_for(&plan::chunks(&self.index, chunk_size, |_| true));
        let mut sink = buffers.store.sink(&self.index)?;
        let ring_bytes = ring_lanes * SLOTS_PER_LANE * chunk_size;
        buffers.ring.resize(ring_bytes).map_err(StoreError::refused_bytes(ring_bytes))?;

        let chunks = plan::chunks(&self.index, chunk_size, is_sent);
        let traffic = plan::traffic(&self.index, is_sent, lanes_for(&chunks).min(ring_lanes));
        copied.fetch_add(traffic.skipped(), Relaxed);
        let targets = sink.ranges(chunks.iter().map(|chunk| chunk.range.clone()));
        let queue = Mutex::new(chunks.iter().zip(targets));
        let copy = |number, lane: &mut Lane| {
            let staging = staging.map_or(0, |staging| staging.at(number * chunk_size));
            // The chunk that each slot is being filled with, in the slots' order.
            let mut in_flight: VecDeque<Option<(&Chunk, SinkRange)>> =
                (0..SLOTS_PER_LANE).map(|_| None).collect();
            loop {
                if let Some((chunk, target)) = in_flight.pop_front().flatten() {
                    let track = Track::Stream(self.device, number);
                    let _event = timeline::begin(track, "chunk", chunk.range.len());
                    target.write(&lane.slot()?[..chunk.range.len()])?;
                    copied.fetch_add(chunk.raw_bytes(), Relaxed);
                }
                let next = queue.lock().next();
                match &next {
                    Some((chunk, _)) => {
                        if let Some(surveyor) = &self.surveyor {
                            surveyor.encode(&chunk.jobs(), staging, lane.stream())?;
                        }
                        lane.download(&chunk.sources(staging))?;
                    }
                    None if in_flight.iter().all(Option::is_none) => return Ok(()),
                    None => lane.skip(),
                }
                in_flight.push_back(next);
            }
        };
        self.run(&mut buffers.ring, buffers.node, traffic.streams, || Ok(()), copy)?;
        drop(queue);
        sink.finish()?;
        Ok(traffic)
    }
}
