//! One order in the keeper: its blocks lie end to end in a range of the keeper's own addresses.

use super::{
    Order, PinnedImage, Station,
    station::{CHUNK, STREAMS},
};
use crate::{
    Cause, Traffic,
    block::{Block, View},
    plan,
    transfer::{Feed, Frontier, fill},
};
use gpuckpt_cuda::{
    Access, Address, AllocationProp, CallError, Direct, HANDLE_TYPE_DESCRIPTOR, Span, Stream,
    insist,
};
use gpuckpt_image::{Index, SharedBuffer, side_by_side};
use parking_lot::Mutex;
use std::{
    ops::Range,
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::Instant,
};

/// Dropping it leaves the memory to whoever has imported it.
pub struct Upload {
    station: &'static Station,
    /// What it makes.
    pub order: Order,
    addresses: Span,
    made: Mutex<Vec<Block>>,
    copied: AtomicU64,
    is_cancelled: AtomicBool,
}

impl Upload {
    /// Takes no memory yet.
    pub fn new(station: &'static Station, order: Order) -> Result<Self, CallError> {
        let driver = station.driver;
        let addresses =
            driver.in_context(station.context, || driver.reserve(order.bytes() as usize))?;
        let (made, copied, is_cancelled) = Default::default();
        Ok(Self { station, order, addresses, made, copied, is_cancelled })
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
        let Station { driver, context, .. } = *self.station;
        let handles = Vec::from_iter(self.made.lock()[places].iter().map(Block::handle));
        driver.in_context(context, || handles.iter().map(|&handle| driver.export(handle)).collect())
    }

    /// Makes the blocks, and fills them from `image`, which `index` describes.
    pub fn run(&self, image: &PinnedImage, index: &Index) -> Result<Traffic, Cause> {
        let (Station { driver, context, .. }, start) = (self.station, Instant::now());
        let ranges = self.order.blocks.iter().map(|shape| shape.span().range());
        let index = index.select(ranges.zip(self.places().map(|span| span.address)));
        if index.raw_bytes() != self.addresses.len || index.image_bytes() > image.bytes.len() {
            return Err(Cause::Keeper("the order does not fit the image".into()));
        }
        let (chunks, frontier) = (plan::chunks(&index, CHUNK, |_| true), Frontier::default());
        let traffic = plan::traffic(&index, |_| true, STREAMS.min(chunks.len()));
        let make = || {
            frontier.follow(|made_up_to| self.make(made_up_to))?;
            let filled = fill(driver, &index);
            insist(|| driver.cuStreamSynchronize(Stream::LEGACY)).and(filled)?;
            self.copied.fetch_add(traffic.filled, Relaxed);
            Ok(())
        };
        let copy = || {
            let mut decoder = self.station.decoder.lock();
            let (kernels, staging) = decoder.as_mut().ok_or(Cause::NoKernels)?;
            kernels.set_tile_size(index.tile_size);
            let feed =
                Feed::new(&chunks, &image.bytes, None, Some(kernels), &frontier, &self.copied);
            side_by_side((0..traffic.streams).collect(), |number| {
                driver.in_context(*context, || {
                    let direct = Direct::new(driver, &image.bytes, SharedBuffer::PIECE)?;
                    feed.staged(direct, staging.at(number * CHUNK), |end| {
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
        self.order.blocks.iter().scan(self.addresses.address, |end, shape| {
            let span = Span { address: *end, len: shape.len };
            *end = span.end();
            Some(span)
        })
    }

    fn make(&self, made_up_to: &dyn Fn(Address)) -> Result<(), Cause> {
        let Station { driver, device, .. } = *self.station;
        for (shape, span) in self.order.blocks.iter().zip(self.places()) {
            self.check_is_wanted()?;
            let prop = AllocationProp {
                handle_types: HANDLE_TYPE_DESCRIPTOR,
                rdma_capable: shape.rdma_capable,
                usage: shape.usage,
                ..AllocationProp::on(device)
            };
            let view = View::uniform(span, [Access::read_write(device)]);
            let block = Block::with_handle(driver, prop, view)?;
            self.made.lock().push(block);
            made_up_to(span.end());
        }
        Ok(())
    }

    fn check_is_wanted(&self) -> Result<(), Cause> {
        let is_wanted = !self.is_cancelled.load(Relaxed);
        is_wanted.then_some(()).ok_or_else(|| Cause::Keeper("the order was cancelled".into()))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let (Station { driver, context, .. }, addresses) = (self.station, self.addresses);
        let blocks = self.made.get_mut();
        let mut release = || {
            driver.in_context(*context, || {
                blocks.iter_mut().try_for_each(|block| block.release(driver))
            })
        };
        let released = release().or_else(|_| release());
        let freed = insist(|| driver.cuMemAddressFree(addresses.address, addresses.len));
        if let Err(error) = released.and(freed) {
            tracing::warn!("some GPU memory stays taken until the keeper ends: {error}");
        }
    }
}
