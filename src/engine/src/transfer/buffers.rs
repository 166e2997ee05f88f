//! The host side of one device's memory. It outlives a cycle, so that its pages are reused, and the
//! tiles that have not changed.

use crate::{Cause, placement, transfer::host_image::HostImage, workers::each_in_parallel};
use gpuckpt_codec::{KEY_OVERHANG, MAX_TILE};
use gpuckpt_cuda::{Device, Driver, Pins};
use gpuckpt_image::{HostBuffer, Index, Tile, take_back, zero_pages};
use rustix::rand::{GetRandomFlags, getrandom};
use std::{io, ops::Range};

const KEY_BYTES: usize = MAX_TILE + KEY_OVERHANG;

pub(crate) struct Buffers {
    pub image: HostImage,
    /// What of the image is pinned. It must not be resized or dropped until nothing is.
    pub pins: Pins,
    /// Held from suspend to resume, so that a resume needs no new host memory.
    pub ring: HostBuffer,
    pub node: Option<usize>,
    /// What the image holds, once that has been on the device too. A copy that was undone may have
    /// met a borrower's writes, and then its digests are not those of its bytes.
    pub restored: Index,
    /// Whether every page is faulted in, and stays so.
    pub resident: bool,
    /// The digests' key, once it is drawn.
    key: Vec<u8>,
}

impl Buffers {
    /// With `is_shared`, the image is one that a keeper can map.
    pub fn new(driver: &Driver, device: Device, is_shared: bool) -> Result<Self, Cause> {
        let node = placement::node_of(driver, device);
        let refused = |source| Cause::Host { what: "memory".into(), source };
        let limit = is_shared.then(|| driver.capacity(device)).transpose()?;
        let image = HostImage::new(limit, node).map_err(refused)?;
        let ring = HostBuffer::new(0, node).map_err(refused)?;
        let (pins, restored) = Default::default();
        Ok(Self { image, pins, ring, node, restored, resident: false, key: Vec::new() })
    }

    pub fn image_bytes(&self) -> u64 {
        self.image.len() as u64
    }

    /// The bytes that the host does not count as available.
    pub fn resident_bytes(&self) -> u64 {
        if self.resident { (self.image.len() + self.ring.len()) as u64 } else { 0 }
    }

    pub fn key(&mut self) -> Result<&[u8], Cause> {
        self.key.reserve_exact(KEY_BYTES.saturating_sub(self.key.len()));
        while self.key.len() < KEY_BYTES {
            let mut piece = [0; 16 << 10];
            let len = getrandom(&mut piece, GetRandomFlags::empty()).map_err(|errno| {
                Cause::Host { what: "random bytes".into(), source: io::Error::from(errno) }
            })?;
            self.key.extend(&piece[..len.min(KEY_BYTES - self.key.len())]);
        }
        Ok(&self.key)
    }

    pub fn resize(&mut self, image_bytes: usize, ring_bytes: usize) -> Result<(), Cause> {
        let refused = |len: usize| {
            move |source| Cause::Host { what: format!("{} MiB of memory", len >> 20), source }
        };
        self.image.resize(image_bytes).map_err(refused(image_bytes))?;
        self.ring.resize(ring_bytes).map_err(refused(ring_bytes))
    }

    /// Leaves no byte of the device's in host memory, once a file holds them.
    pub fn empty(&mut self) -> Result<(), Cause> {
        (self.restored, self.resident) = (Index::default(), false);
        self.image
            .empty(self.node)
            .map_err(|source| Cause::Host { what: "memory".into(), source })?;
        self.ring.discard();
        Ok(())
    }

    /// Lets the kernel take the pages when it runs short, unless a keeper may have pinned them.
    pub fn make_reclaimable(&mut self) {
        let HostImage::Private(image) = &mut self.image else { return };
        let is_uncounted = |tile: &Tile| tile.digest.is_some() && tile.zero_pages.is_none();
        each_tile(&mut self.restored, image, is_uncounted, |tile, bytes| {
            tile.zero_pages = Some(zero_pages(bytes));
        });
        self.resident &= !(image.make_reclaimable() & self.ring.make_reclaimable());
    }

    /// Marks the tiles of `index` that the image still holds, and keeps the kernel from taking them.
    pub fn keep_unchanged(&mut self, earlier: &Index, index: &mut Index) {
        index.keep_unchanged(earlier);
        let was_reclaimable = |tile: &Tile| tile.kept && tile.zero_pages.is_some();
        each_tile(index, &mut self.image, was_reclaimable, |tile, bytes| {
            take_back(bytes);
            tile.kept = tile.zero_pages == Some(zero_pages(bytes));
        });
    }

    pub fn release(self) {
        if let HostImage::Private(image) = self.image {
            image.release();
        }
    }
}

/// Runs `work` on the chosen tiles and their bytes, on several threads.
fn each_tile(
    index: &mut Index,
    image: &mut [u8],
    chosen: impl Fn(&Tile) -> bool,
    work: impl Fn(&mut Tile, &mut [u8]) + Sync,
) {
    let size = index.tile_size;
    let has_bytes = |tile: &&mut Tile| chosen(tile) && !tile.range(size).is_empty();
    let mut tiles = Vec::from_iter(index.tiles.iter_mut().filter(has_bytes));
    tiles.sort_by_key(|tile| tile.offset);
    let parts = parts(image, tiles.iter().map(|tile| tile.range(size)));
    each_in_parallel(tiles.into_iter().zip(parts).collect(), |(tile, bytes)| work(tile, bytes));
}

/// The given parts of `memory`, which are in order and do not overlap.
pub(crate) fn parts(
    memory: &mut [u8],
    ranges: impl Iterator<Item = Range<usize>>,
) -> Vec<&mut [u8]> {
    let (mut rest, mut start) = (memory, 0);
    let cut = |range: Range<usize>| {
        let part;
        (part, rest) = std::mem::take(&mut rest)[range.start - start..].split_at_mut(range.len());
        start = range.end;
        part
    };
    ranges.map(cut).collect()
}
