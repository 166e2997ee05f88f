//! One upload in the keeper: its blocks lie end to end in a range of the keeper's own addresses.

use super::gpu::{CHUNK, KeeperGpu, PinnedImage, STREAMS};
use gpuckpt_cuda::{
    Access, Address, AllocationProp, CallError, Direct, HANDLE_TYPE_DESCRIPTOR, MemHandle,
    Resource, Span, Stream, View,
};
use gpuckpt_image::{Index, SharedBuffer, side_by_side};
use gpuckpt_transfer::{
    Feed, Frontier, Traffic, TransferError, UploadRequest, fill,
    plan::{self, Chunk},
};
use parking_lot::Mutex;
use std::{
    ops::Range,
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Instant,
};

/// Why an upload has ended early.
#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    #[error(transparent)]
    Driver(#[from] CallError),
    #[error("{}", TransferError::NoKernels)]
    NoKernels,
    #[error("the requested blocks do not fit the image")]
    Misfit,
    #[error("the upload was cancelled")]
    Cancelled,
}

/// Dropping it leaves the memory to whoever has imported it.
pub struct Upload {
    keeper_gpu: &'static KeeperGpu,
    /// What it makes.
    pub request: UploadRequest,
    addresses: Span,
    /// The blocks that exist, and where each is mapped.
    made: Mutex<Vec<(MemHandle, Span)>>,
    copied: AtomicU64,
    is_cancelled: AtomicBool,
}

impl Upload {
    /// Takes no memory yet.
    pub fn new(keeper_gpu: &'static KeeperGpu, request: UploadRequest) -> Result<Self, CallError> {
        let driver = keeper_gpu.driver;
        let addresses =
            driver.in_context(keeper_gpu.context, || driver.reserve(request.bytes() as usize))?;
        let (made, copied, is_cancelled) = Default::default();
        Ok(Self { keeper_gpu, request, addresses, made, copied, is_cancelled })
    }

    /// How many of the blocks exist.
    pub fn made(&self) -> usize {
        self.made.lock().len()
    }

    /// How much of them is filled.
    pub fn copied(&self) -> u64 {
        self.copied.load(Relaxed)
    }

    /// Has [`Self::run`] fail soon.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// A descriptor for each of these blocks, which must exist.
    pub fn export(&self, places: Range<usize>) -> Result<Vec<OwnedFd>, CallError> {
        let KeeperGpu { driver, context, .. } = *self.keeper_gpu;
        let handles = Vec::from_iter(self.made.lock()[places].iter().map(|&(handle, _)| handle));
        driver.in_context(context, || handles.iter().map(|&handle| driver.export(handle)).collect())
    }

    /// Makes the blocks, and fills them from `image`, which `index` describes.
    pub fn run(&self, image: &PinnedImage, index: &Index) -> Result<Traffic, UploadError> {
        let (KeeperGpu { driver, context, .. }, start) = (self.keeper_gpu, Instant::now());
        let ranges = self.request.blocks.iter().map(|shape| shape.span().range());
        let index = index.select(ranges.zip(self.places().map(|span| span.address)));
        if index.raw_bytes() != self.addresses.len || index.image_bytes() > image.len() {
            return Err(UploadError::Misfit);
        }
        let (mut chunks, frontier) = (plan::chunks(&index, CHUNK, |_| true), Frontier::default());
        // No chunk then waits behind one whose block is made later.
        chunks.sort_by_cached_key(Chunk::end);
        let traffic = plan::traffic(&index, |_| true, STREAMS.min(chunks.len()));
        let make = || {
            frontier.follow(|made_up_to| self.make(made_up_to))?;
            let filled = fill(driver, &index);
            driver.finish(Stream::LEGACY).and(filled)?;
            self.copied.fetch_add(traffic.filled, Relaxed);
            Ok(())
        };
        let copy = || {
            let mut decoder = self.keeper_gpu.decoder.lock();
            let (kernels, staging) = decoder.as_mut().ok_or(UploadError::NoKernels)?;
            kernels.set_tile_size(index.tile_size);
            let feed = Feed::new(&chunks, Some(kernels), &frontier, &self.copied);
            side_by_side((0..traffic.streams).collect(), |number| {
                driver.in_context(*context, || {
                    let direct = Direct::new(driver, &*image.bytes, SharedBuffer::PIECE)?;
                    let by_kernel = self.request.by_kernel && number == 0;
                    feed.staged(direct, staging.at(number * CHUNK), by_kernel, |end| {
                        self.check_is_wanted().and_then(|()| Ok(image.pin(end, || true)?))
                    })
                })
            })
        };
        side_by_side(vec![true, false], |makes| {
            if makes { driver.in_context(*context, make) } else { copy() }
        })?;
        Ok(Traffic {
            direct: traffic.sent,
            by_keeper: traffic.raw,
            keeper_time: start.elapsed(),
            ..traffic
        })
    }

    fn places(&self) -> impl Iterator<Item = Span> {
        self.request.blocks.iter().scan(self.addresses.address, |end, shape| {
            let span = Span { address: *end, len: shape.len };
            *end = span.end();
            Some(span)
        })
    }

    fn make(&self, made_up_to: &dyn Fn(Address)) -> Result<(), UploadError> {
        let KeeperGpu { driver, device, .. } = *self.keeper_gpu;
        for (shape, span) in self.request.blocks.iter().zip(self.places()) {
            self.check_is_wanted()?;
            let prop = AllocationProp {
                handle_types: HANDLE_TYPE_DESCRIPTOR,
                rdma_capable: shape.rdma_capable,
                usage: shape.usage,
                ..AllocationProp::on(device)
            };
            let view = View::uniform(span, [Access::read_write(device)]);
            let handle = driver.create(span.len, &prop)?;
            view.map(driver, handle)
                .inspect_err(|_| _ = driver.give_back(Resource::Handle(handle)))?;
            self.made.lock().push((handle, span));
            made_up_to(span.end());
        }
        Ok(())
    }

    fn check_is_wanted(&self) -> Result<(), UploadError> {
        if self.is_cancelled.load(Relaxed) { Err(UploadError::Cancelled) } else { Ok(()) }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let KeeperGpu { driver, context, .. } = *self.keeper_gpu;
        let blocks = self.made.get_mut();
        let mut abandon = || {
            for (handle, span) in blocks.drain(..) {
                let _ = driver.give_back(Resource::Mapping(span));
                let _ = driver.give_back(Resource::Handle(handle));
            }
        };
        let entered = driver.in_context(context, || {
            abandon();
            Ok::<_, CallError>(())
        });
        entered.unwrap_or_else(|_| abandon());
        let _ = driver.give_back(Resource::Addresses(self.addresses));
        if let Err(error) = driver.settle_leftovers(&[context]) {
            tracing::warn!("some GPU memory stays taken until the next upload has ended: {error}");
        }
    }
}
