//! Serves the one big mapping in which the driver's checkpoint keeps the contexts.
//!
//! Left alone, the driver faults it in small pages on one thread in each checkpoint, and unmaps it
//! during the restore. Here it has huge pages, and is kept for the next cycle or freed later.

use crate::workers::{in_background, side_by_side};
use gpuckpt_image::HostBuffer;
use parking_lot::Mutex;
use std::{
    convert::Infallible,
    sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst},
};

/// The image holds at least a context. The driver's other mappings are far smaller.
const MIN_SIZE: usize = 32 << 20;
const PAGE: usize = 4096;
const FAULTING_THREADS: usize = 8;

/// The state of the driver's image. The checks for other mappings take no lock, and do not
/// allocate, since allocators call `mmap` and `munmap`.
pub struct DriverImage {
    /// The driver's thread and ours while a checkpoint of ours runs, and otherwise 0.
    threads: [AtomicI32; 2],
    /// The start and the end of the mapping that the driver has.
    lent_range: [AtomicUsize; 2],
    lent: Mutex<Option<HostBuffer>>,
    /// Unmapped by the driver, with its data still in it.
    returned: Mutex<Option<HostBuffer>>,
    /// All zeros, as a new mapping is.
    spare: Mutex<Option<HostBuffer>>,
}

/// The process's one [`DriverImage`].
pub static DRIVER_IMAGE: DriverImage = DriverImage {
    threads: [const { AtomicI32::new(0) }; 2],
    lent_range: [const { AtomicUsize::new(0) }; 2],
    lent: Mutex::new(None),
    returned: Mutex::new(None),
    spare: Mutex::new(None),
};

fn own_thread() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

impl DriverImage {
    /// Runs the driver's `checkpoint`, which does its work on this thread or on `driver_thread`.
    pub(crate) fn during<T>(&self, driver_thread: i32, checkpoint: impl FnOnce() -> T) -> T {
        let set = |ids: [i32; 2]| {
            self.threads.iter().zip(ids).for_each(|(slot, id)| slot.store(id, SeqCst))
        };
        set([driver_thread, own_thread()]);
        let result = checkpoint();
        set([0; 2]);
        result
    }

    /// The address for a private, anonymous and populated mapping, if it is the driver's image.
    pub fn map(&self, len: usize) -> Option<usize> {
        if len < MIN_SIZE || !self.threads.iter().any(|thread| thread.load(SeqCst) == own_thread())
        {
            return None;
        }
        let mut lent = self.lent.try_lock().filter(|lent| lent.is_none())?;
        let spare = self.spare.lock().take();
        let mut buffer = spare.or_else(|| HostBuffer::new(len, None).ok())?;
        buffer.resize(len).ok()?;
        let parts =
            buffer.chunks_mut(len.div_ceil(FAULTING_THREADS).next_multiple_of(PAGE)).collect();
        let Ok(()) = side_by_side::<&mut [u8], Infallible>(parts, |part| {
            part.iter_mut().step_by(PAGE).for_each(|byte| *byte = 0);
            Ok(())
        });
        let start = buffer.as_mut_ptr().expose_provenance();
        *lent = Some(buffer);
        self.lent_range[0].store(start, SeqCst);
        self.lent_range[1].store(start + len.next_multiple_of(PAGE), SeqCst);
        tracing::debug!("serving the driver's image of {} MiB", len >> 20);
        Some(start)
    }

    /// The size of the image that the driver has.
    pub(crate) fn lent_bytes(&self) -> Option<u64> {
        self.lent.lock().as_ref().map(|buffer| buffer.len() as u64)
    }

    /// Whether a `munmap` is that of the driver's image, and so must not reach the kernel.
    pub fn unmap(&self, address: usize, len: usize) -> bool {
        let end = self.lent_range[1].load(SeqCst);
        let start = self.lent_range[0].load(SeqCst);
        if address >= end || address.saturating_add(len) <= start {
            return false;
        }
        self.lent_range[1].store(0, SeqCst);
        let buffer = self.lent.lock().take();
        let whole = address == start && len.div_ceil(PAGE) == (end - start) / PAGE;
        if whole {
            let older = std::mem::replace(&mut *self.returned.lock(), buffer);
            drop(older);
        } else {
            // A driver that takes the mapping apart owns it from here on.
            std::mem::forget(buffer);
        }
        whole
    }

    /// After a cycle, on another thread: clears the image for the next one, or frees it.
    pub(crate) fn tidy(&'static self, keep: bool, reclaimable: bool) {
        let Some(mut buffer) = self.returned.lock().take() else { return };
        in_background(move || {
            if !keep {
                return buffer.release();
            }
            // A checkpoint that comes now waits for this, which is quicker than new pages.
            let mut spare = self.spare.lock();
            buffer.fill(0);
            if reclaimable {
                buffer.make_reclaimable();
            }
            *spare = Some(buffer);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_drivers_image_is_served_and_kept() {
        let image = &DRIVER_IMAGE;
        assert_eq!(image.map(MIN_SIZE), None, "outside a checkpoint");
        let start = image.during(-1, || {
            assert_eq!(image.map(MIN_SIZE - 1), None, "too small");
            assert_eq!(
                std::thread::spawn(|| image.map(MIN_SIZE)).join().unwrap(),
                None,
                "another thread's"
            );
            let start = image.map(MIN_SIZE + 1).unwrap();
            assert_eq!(image.map(MIN_SIZE), None, "a second one");
            start
        });
        assert!(!image.unmap(start - PAGE, PAGE) && !image.unmap(start + MIN_SIZE + PAGE, PAGE));
        assert!(image.unmap(start, MIN_SIZE + 1));
        assert!(!image.unmap(start, MIN_SIZE + 1), "no longer lent");

        let start = image.during(-1, || image.map(MIN_SIZE)).unwrap();
        assert!(!image.unmap(start, PAGE) && !image.unmap(start, MIN_SIZE), "taken apart");
    }
}
