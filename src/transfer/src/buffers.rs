//! The host side of one device's memory. It outlives a cycle, so that its pages are reused, and the
//! tiles that have not changed.

use crate::{TransferError, placement};
use gpuckpt_codec::{KEY_OVERHANG, MAX_TILE};
use gpuckpt_cuda::{Device, Driver, Pins};
use gpuckpt_image::{
    HostBuffer, HostImage, ImageStore, Index, StoreError, Tile, each_in_parallel, slices,
    take_back, zero_pages,
};
use rustix::rand::{GetRandomFlags, getrandom};

const KEY_BYTES: usize = MAX_TILE + KEY_OVERHANG;

/// The image of one device, and the host memory that its copies use.
pub struct Buffers {
    /// The image.
    pub store: ImageStore,
    /// The spans of the image that a direct upload has pinned.
    pub pins: Pins,
    /// Held from suspend to resume, so that a resume needs no new host memory.
    pub(crate) ring: HostBuffer,
    pub(crate) node: Option<usize>,
    /// What the image holds, once that has been on the device too. A copy that was undone may have
    /// met a borrower's writes, and then its digests are not those of its bytes.
    pub(crate) restored: Index,
    /// Whether every page is faulted in, and stays so.
    pub(crate) resident: bool,
    /// The digests' key, once it is drawn.
    key: Vec<u8>,
}

impl Buffers {
    /// With `is_shared`, the image is one that a keeper can map.
    pub fn new(driver: &Driver, device: Device, is_shared: bool) -> Result<Self, TransferError> {
        let node = placement::node_of(driver, device);
        let limit = is_shared.then(|| driver.capacity(device)).transpose()?;
        let store = ImageStore::new(device, limit, node)?;
        let ring = HostBuffer::new(0, node).map_err(StoreError::refused("memory"))?;
        let (pins, restored) = Default::default();
        Ok(Self { store, pins, ring, node, restored, resident: false, key: Vec::new() })
    }

    /// The bytes that the host does not count as available.
    pub fn resident_bytes(&self) -> u64 {
        if self.resident { (self.store.host_bytes() + self.ring.len()) as u64 } else { 0 }
    }

    pub(crate) fn key(&mut self) -> Result<&[u8], StoreError> {
        self.key.reserve_exact(KEY_BYTES.saturating_sub(self.key.len()));
        while self.key.len() < KEY_BYTES {
            let mut piece = [0; 16 << 10];
            let len = getrandom(&mut piece, GetRandomFlags::empty())
                .map_err(StoreError::refused("random bytes"))?;
            self.key.extend(&piece[..len.min(KEY_BYTES - self.key.len())]);
        }
        Ok(&self.key)
    }

    /// Leaves no byte of the device's in host memory, once a file holds them.
    pub(crate) fn empty(&mut self) -> Result<(), StoreError> {
        (self.restored, self.resident) = (Index::default(), false);
        self.store.empty_memory()?;
        self.ring.discard();
        Ok(())
    }

    /// Lets the kernel take the pages when it runs short, unless a keeper may have pinned them.
    pub fn make_reclaimable(&mut self) {
        let Some(HostImage::Private(image)) = self.store.memory_mut() else { return };
        let is_uncounted = |tile: &Tile| tile.digest.is_some() && tile.zero_pages.is_none();
        each_tile(&mut self.restored, image, is_uncounted, |tile, bytes| {
            tile.zero_pages = Some(zero_pages(bytes));
        });
        self.resident &= !(image.make_reclaimable() & self.ring.make_reclaimable());
    }

    /// Marks the tiles of `index` that the image still holds, and keeps the kernel from taking them.
    pub(crate) fn keep_unchanged(&mut self, earlier: &Index, index: &mut Index) {
        let Some(image) = self.store.memory_mut() else { return };
        index.keep_unchanged(earlier);
        let was_reclaimable = |tile: &Tile| tile.kept && tile.zero_pages.is_some();
        each_tile(index, image, was_reclaimable, |tile, bytes| {
            take_back(bytes);
            tile.kept = tile.zero_pages == Some(zero_pages(bytes));
        });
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
    let bytes = Vec::from_iter(slices(image, tiles.iter().map(|tile| tile.range(size))));
    each_in_parallel(tiles.into_iter().zip(bytes).collect(), |(tile, bytes)| work(tile, bytes));
}
