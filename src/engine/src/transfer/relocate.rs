//! Moves the image of a suspended process, which needs no GPU.

use super::Transfer;
use crate::{
    Cause,
    transfer::{buffers::Buffers, store::ImageFile},
};
use gpuckpt_image::side_by_side;
use parking_lot::Mutex;
use std::{
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

impl Transfer {
    /// The file that holds the image, if one does.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_ref().map(|file| &*file.path)
    }

    /// Fails unless the file is there with a whole index. It may have been moved to `folder`.
    pub fn find_file(&mut self, folder: Option<&Path>) -> Result<(), Cause> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let found = folder.map_or_else(|| file.clone(), |folder| file.moved_to(folder));
        found.open()?;
        *file = found;
        Ok(())
    }

    /// Writes the image to a file in `folder`, from host memory or from another file.
    pub fn write_to(
        &mut self,
        folder: &Path,
        buffers: &mut Buffers,
        copied: &AtomicU64,
    ) -> Result<(), Cause> {
        if self.file().and_then(Path::parent) == Some(folder) {
            return self.find_file(None);
        }
        let (mut index, size) = (self.index.clone(), self.index.tile_size);
        index.tiles.iter_mut().for_each(|tile| tile.kept = false);
        index.lay_out();
        let source = self.file.as_ref().map(ImageFile::open).transpose()?;
        let file = ImageFile::new(folder, self.device)?;
        let writer = file.create(&index)?;
        let queue = Mutex::new(self.index.stored().zip(index.stored()));
        let Buffers { image, ring, .. } = buffers;
        side_by_side(ring.chunks_exact_mut(size).take(self.max_streams).collect(), |slot| {
            for (old, new) in std::iter::from_fn(|| queue.lock().next()) {
                let range = old.range(size);
                let bytes = match &source {
                    Some(source) => {
                        source.read(range.start, &mut slot[..range.len()])?;
                        &slot[..range.len()]
                    }
                    None => &image[range],
                };
                writer.write(new.offset, bytes)?;
                copied.fetch_add(size as u64, Relaxed);
            }
            Ok::<_, Cause>(())
        })?;
        writer.finish()?;
        drop((queue, source));
        (self.index, self.file) = (index, Some(file));
        buffers.empty()
    }
}
