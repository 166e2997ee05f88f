//! Serves the one big mapping in which the driver's checkpoint keeps the contexts.
//!
//! Left alone, the driver faults it in small pages on one thread in each checkpoint, and unmaps it
//! during the restore. Here it has huge pages, and is kept for the next cycle or freed later.

use crate::background::in_background;
use gpuckpt_image::{HostBuffer, PAGE, side_by_side};
use parking_lot::Mutex;
use std::{
    convert::Infallible,
    sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst},
};

/// The image holds at least a context. The driver's other mappings are far smaller.
const MIN_SIZE: usize = 32 << 20;
const FAULTING_THREADS: usize = 8;

/// The state of the driver's image. The checks for other mappings take no lock, and do not
/// allocate, since allocators call `mmap` and `munmap`.
pub struct DriverImage {
    /// The driver's thread and ours while a checkpoint of ours runs, and otherwise 0.
    threads: [AtomicI32; 2],
    /// The start and the end of the mapping that the driver has.
    lent_range: [AtomicUsize; 2],
    lent: Mutex<Option<HostBuffer>>,
    returned: Mutex<Option<Returned>>,
}

/// An image that the driver has unmapped.
struct Returned {
    buffer: HostBuffer,
    /// Whether it is all zeros again, as a new mapping is.
    is_clear: bool,
}

/// The process's one [`DriverImage`].
pub static DRIVER_IMAGE: DriverImage = DriverImage::new();

fn own_thread() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
}

impl DriverImage {
    const fn new() -> Self {
        Self {
            threads: [const { AtomicI32::new(0) }; 2],
            lent_range: [const { AtomicUsize::new(0) }; 2],
            lent: Mutex::new(None),
            returned: Mutex::new(None),
        }
    }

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
        let new = || Some(Returned { buffer: HostBuffer::new(len, None).ok()?, is_clear: true });
        let returned = self.returned.lock().take();
        let Returned { mut buffer, is_clear } = returned.or_else(new)?;
        // What a shorter image leaves of the last huge page shows when it grows again.
        let dirty = if is_clear { 0 } else { buffer.len() };
        buffer[len.min(dirty)..dirty].fill(0);
        buffer.resize(len).ok()?;
        let parts =
            buffer.chunks_mut(len.div_ceil(FAULTING_THREADS).next_multiple_of(PAGE)).collect();
        let Ok(()) = side_by_side::<&mut [u8], Infallible>(parts, |part| {
            match is_clear {
                true => part.iter_mut().step_by(PAGE).for_each(|byte| *byte = 0),
                false => part.fill(0),
            }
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
            let returned = buffer.map(|buffer| Returned { buffer, is_clear: false });
            let older = std::mem::replace(&mut *self.returned.lock(), returned);
            drop(older);
        } else {
            // A driver that takes the mapping apart owns it from here on.
            std::mem::forget(buffer);
        }
        whole
    }

    /// After a cycle, on another thread: clears the image for the next one, or frees it.
    pub(crate) fn tidy(&'static self, keep: bool, reclaimable: bool) {
        let Some(mut returned) = self.returned.try_lock().filter(|image| image.is_some()) else {
            return;
        };
        if let Some(image) = returned.take_if(|_| !keep) {
            drop(returned);
            return in_background(|| image.buffer.release());
        }
        drop(returned);
        in_background(move || {
            // A checkpoint that comes now waits for this, which is quicker than new pages.
            if let Some(image) = self.returned.lock().as_mut().filter(|image| !image.is_clear) {
                image.buffer.fill(0);
                image.is_clear = true;
                if reclaimable {
                    image.buffer.make_reclaimable();
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_that_was_not_tidied_yet_is_cleared_and_served_again() {
        let image = DriverImage::new();
        let start = image.during(-1, || image.map(MIN_SIZE)).unwrap();
        image.lent.lock().as_mut().unwrap().fill(7);
        assert!(image.unmap(start, MIN_SIZE));
        assert_eq!(image.during(-1, || image.map(MIN_SIZE)), Some(start));
        assert!(image.lent.lock().as_ref().unwrap().iter().all(|&byte| byte == 0));
    }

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
