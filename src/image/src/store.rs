//! The place of one device's image: anonymous memory, a memfd or a file.
//!
//! The copies write to a [`Sink`] and read from a [`Source`], whichever it is. Only what needs host memory
//! asks for that: the direct upload, the skipping of unchanged tiles, and the keeper.

use crate::{
    HostImage, ImageId, Index, Reader, SharedBuffer, Stager, StoreError, Writer, copy_uncached,
    file::{ImageFile, Open, new_id},
    side_by_side,
};
use gpuckpt_cuda::Device;
use parking_lot::Mutex;
use std::{ops::Range, path::Path, sync::Arc};

/// Holds one device's image. It outlives a cycle, so that its pages are used again.
pub struct ImageStore {
    device: Device,
    node: Option<usize>,
    /// Each pinned span has a reference too. It is stale once a file holds the image.
    memory: Arc<HostImage>,
    /// That of an image in host memory.
    id: ImageId,
    /// `None` if the image is in host memory.
    file: Option<ImageFile>,
}

impl ImageStore {
    /// An empty one, whose memory is on the NUMA node `node`. With a `shared_limit` to its size, a keeper
    /// can map that memory, unless the host refuses a memfd.
    pub fn new(
        device: Device,
        shared_limit: Option<usize>,
        node: Option<usize>,
    ) -> Result<Self, StoreError> {
        let memory = HostImage::new(shared_limit, node).map_err(StoreError::refused("memory"))?;
        Ok(Self { device, node, memory: Arc::new(memory), id: ImageId::default(), file: None })
    }

    /// Names the present contents.
    pub fn id(&self) -> ImageId {
        self.file.as_ref().map_or(self.id, |file| file.origin.id)
    }

    /// The file that holds the image, if one does.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_ref().map(|file| &*file.path)
    }

    /// Whether the image is in a file that has a name in `folder`.
    pub fn lies_in(&self, folder: &Path) -> bool {
        !self.is_unlinked() && self.file().and_then(Path::parent) == Some(folder)
    }

    /// Whether the image is in a file that has lost its name.
    pub fn is_unlinked(&self) -> bool {
        self.file.as_ref().is_some_and(ImageFile::is_unlinked)
    }

    /// Takes the name from the file, if there is one, so that it ends with the cycle or with the process.
    pub fn unlink_file(&mut self) -> Result<(), StoreError> {
        self.file.as_mut().map_or(Ok(()), ImageFile::unlink)
    }

    /// The memfd, if the host memory is one.
    pub fn shared(&self) -> Option<&SharedBuffer> {
        self.memory.shared()
    }

    /// The host memory that it takes.
    pub fn host_bytes(&self) -> usize {
        self.memory.len()
    }

    /// The host memory, if the image is there.
    pub fn memory(&self) -> Option<&Arc<HostImage>> {
        self.file.is_none().then_some(&self.memory)
    }

    /// The same, unless it is pinned.
    pub fn memory_mut(&mut self) -> Option<&mut HostImage> {
        Arc::get_mut(&mut self.memory).filter(|_| self.file.is_none())
    }

    /// Starts a new image, which goes to a file in `folder` if there is one.
    pub fn begin(&mut self, folder: Option<&Path>) -> Result<(), StoreError> {
        self.id = new_id()?;
        self.file = folder.map(|folder| ImageFile::new(folder, self.device)).transpose()?;
        Ok(())
    }

    /// Ends a cycle. A file stays on the disk, and the host memory keeps its bytes.
    pub fn forget_file(&mut self) {
        self.file = None;
    }

    /// Makes room for the tiles of `index`. In host memory, the bytes that are not written stay.
    pub fn sink(&mut self, index: &Index) -> Result<Sink<'_>, StoreError> {
        let memory = Arc::get_mut(&mut self.memory).ok_or(StoreError::Pinned)?;
        let file = self.file.as_ref().map(|file| file.create(index)).transpose()?;
        let len = if file.is_some() { 0 } else { index.image_bytes() };
        memory.resize(len).map_err(StoreError::refused_bytes(len))?;
        Ok(Sink { memory, file })
    }

    /// Opens the image for reading.
    pub fn source(&self) -> Result<Source<'_>, StoreError> {
        Ok(Source {
            memory: &self.memory,
            file: self.file.as_ref().map(ImageFile::open).transpose()?,
        })
    }

    /// Fails unless the file, if there is one, has a whole index. It may have been moved to `folder`.
    pub fn find_file(&mut self, folder: Option<&Path>) -> Result<(), StoreError> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let found = folder.map_or_else(|| file.clone(), |folder| file.moved_to(folder));
        found.open()?;
        *file = found;
        Ok(())
    }

    /// Copies the image to a new file in `folder`, which holds it from then on, and lays `index` out for
    /// that file. Each of the `slots` holds a tile and gets a thread, which calls `on_tile` after each.
    pub fn move_to(
        &mut self,
        folder: &Path,
        index: &mut Index,
        slots: Vec<&mut [u8]>,
        on_tile: impl Fn() + Sync,
    ) -> Result<(), StoreError> {
        let mut moved = index.clone();
        moved.tiles.iter_mut().for_each(|tile| tile.kept = false);
        moved.lay_out();
        let source = self.source()?;
        let file = ImageFile::new(folder, self.device)?;
        let writer = file.create(&moved)?;
        let queue = Mutex::new(index.stored().zip(moved.stored()));
        side_by_side(slots, |slot| {
            for (old, new) in std::iter::from_fn(|| queue.lock().next()) {
                writer.write(new.offset, source.borrow(old.range(index.tile_size), slot)?)?;
                on_tile();
            }
            Ok::<_, StoreError>(())
        })?;
        writer.finish()?;
        drop((queue, source));
        *index = moved;
        self.file = Some(file);
        Ok(())
    }

    /// Gives every page back, and a memfd's descriptor, which CRIU could not save.
    pub fn empty_memory(&mut self) -> Result<(), StoreError> {
        let memory = Arc::get_mut(&mut self.memory).ok_or(StoreError::Pinned)?;
        let emptied = match memory {
            HostImage::Private(buffer) => buffer.resize(0).map(|()| buffer.discard()),
            HostImage::Shared(_) => {
                HostImage::new(None, self.node).map(|private| *memory = private)
            }
        };
        emptied.map_err(StoreError::refused("memory"))
    }

    /// Gives the host memory back without stalling other threads for long.
    pub fn release(self) {
        if let Some(HostImage::Private(buffer)) = Arc::into_inner(self.memory) {
            buffer.release();
        }
    }
}

/// An image that is being written.
pub struct Sink<'a> {
    memory: &'a mut [u8],
    file: Option<Open<'a, Writer>>,
}

impl Sink<'_> {
    /// One for each of `ranges`, which are whole tiles, in order, and do not overlap.
    pub fn ranges(&mut self, ranges: impl Iterator<Item = Range<usize>>) -> Vec<SinkRange<'_>> {
        match &self.file {
            Some(file) => ranges.map(|range| SinkRange(Place::File(file, range.start))).collect(),
            None => {
                slices(self.memory, ranges).map(|bytes| SinkRange(Place::Memory(bytes))).collect()
            }
        }
    }

    /// Once every range is written: puts a file on the disk under its name.
    pub fn finish(self) -> Result<(), StoreError> {
        self.file.map_or(Ok(()), Open::finish)
    }
}

/// One range of a [`Sink`], which any thread can write.
pub struct SinkRange<'a>(Place<'a>);

enum Place<'a> {
    Memory(&'a mut [u8]),
    File(&'a Open<'a, Writer>, usize),
}

impl SinkRange<'_> {
    /// Fills the range.
    pub fn write(self, bytes: &[u8]) -> Result<(), StoreError> {
        match self.0 {
            Place::Memory(memory) => copy_uncached(memory, bytes),
            Place::File(file, offset) => file.write(offset, bytes)?,
        }
        Ok(())
    }
}

/// An image that is being read, by any number of threads.
pub struct Source<'a> {
    memory: &'a [u8],
    file: Option<Open<'a, Reader>>,
}

impl Source<'_> {
    /// Fills `slot` with whole tiles, from `offset` on. `stager` is the calling thread's.
    pub fn read(
        &self,
        offset: usize,
        slot: &mut [u8],
        stager: &mut Stager,
    ) -> Result<(), StoreError> {
        match &self.file {
            Some(file) => file.read(offset, slot)?,
            None => stager.copy(slot, &self.memory[offset..offset + slot.len()]),
        }
        Ok(())
    }

    /// The bytes in `range`: where they lie, or else read into `slot`.
    fn borrow<'a>(
        &'a self,
        range: Range<usize>,
        slot: &'a mut [u8],
    ) -> Result<&'a [u8], StoreError> {
        let Some(file) = &self.file else { return Ok(&self.memory[range]) };
        let bytes = &mut slot[..range.len()];
        file.read(range.start, bytes)?;
        Ok(bytes)
    }
}

/// The given parts of `memory`, which are in order and do not overlap.
pub fn slices(
    memory: &mut [u8],
    ranges: impl Iterator<Item = Range<usize>>,
) -> impl Iterator<Item = &mut [u8]> {
    let (mut rest, mut start) = (memory, 0);
    let cut = move |range: Range<usize>| {
        let part;
        (part, rest) = std::mem::take(&mut rest)[range.start - start..].split_at_mut(range.len());
        start = range.end;
        part
    };
    ranges.map(cut)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Form, HostBuffer, Tile};

    const TILE: usize = 64 << 10;

    /// A store whose three tiles are filled with 1, 2 and 3.
    fn filled(shared_limit: Option<usize>, folder: Option<&Path>) -> (ImageStore, Index) {
        let tiles = (0..3).map(|place| Tile::new((place * TILE) as u64, Form::Raw, None));
        let mut index = Index { tile_size: TILE, tiles: tiles.collect() };
        index.lay_out();
        let mut store = ImageStore::new(Device(0), shared_limit, None).unwrap();
        store.begin(folder).unwrap();
        let mut sink = store.sink(&index).unwrap();
        let mut slot = HostBuffer::new(TILE, None).unwrap();
        for (range, byte) in
            sink.ranges(index.stored().map(|tile| tile.range(TILE))).into_iter().zip(1..)
        {
            slot.fill(byte);
            range.write(&slot).unwrap();
        }
        sink.finish().unwrap();
        (store, index)
    }

    fn is_whole(store: &ImageStore) -> bool {
        let mut slot = HostBuffer::new(3 * TILE, None).unwrap();
        store.source().unwrap().read(0, &mut slot, &mut Stager::default()).unwrap();
        slot.chunks(TILE).zip(1..).all(|(tile, byte)| *tile == [byte; TILE])
    }

    #[test]
    fn each_place_gives_the_bytes_back_and_can_be_moved_to_a_file() {
        let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        for (limit, folder) in [(None, None), (Some(3 * TILE), None), (None, Some(first.path()))] {
            let (mut store, mut index) = filled(limit, folder);
            assert_eq!(store.shared().is_some(), limit.is_some());
            assert_eq!(store.file().and_then(Path::parent), folder);
            assert!(is_whole(&store));
            let mut slot = HostBuffer::new(TILE, None).unwrap();
            store.move_to(second.path(), &mut index, vec![&mut slot], || {}).unwrap();
            store.empty_memory().unwrap();
            assert_eq!(
                (store.file().and_then(Path::parent), store.host_bytes()),
                (Some(second.path()), 0)
            );
            assert!(is_whole(&store));
        }
    }

    #[test]
    fn memory_cannot_change_while_a_pin_has_it() {
        let (mut store, index) = filled(None, None);
        let pin = store.memory().cloned();
        assert!(store.memory_mut().is_none());
        assert!(matches!(store.sink(&index), Err(StoreError::Pinned)));
        assert!(matches!(store.empty_memory(), Err(StoreError::Pinned)));
        assert!(is_whole(&store));
        drop(pin);
        store.empty_memory().unwrap();
    }
}
