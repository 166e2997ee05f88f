//! Pinned staging memory and the streams that copy through it.
//!
//! The types keep a slot out of Rust's reach while the GPU may touch it. Dropping a lane waits for
//! its copies, so lanes must not be leaked.

use crate::{
    CallError, Code, Driver, Event, Resource, Span, Stream, retry_once, stream::OwnStream,
};
use std::{
    ops::DerefMut,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    slice::ChunksExactMut,
};

/// While the CPU works on one slot of a lane, the GPU works on the other.
pub const SLOTS_PER_LANE: usize = 2;

/// Every mapping starts and ends on a multiple of this.
const GRANULE: u64 = 2 << 20;

impl Driver {
    /// Pins `ring` in the current context, and lends `work` the memory for each lane.
    ///
    /// A ring that cannot be unpinned stays with the leftovers, and one from `replace` takes its place.
    pub fn with_ring<M: DerefMut<Target = [u8]> + Send + 'static, T, E: From<CallError>>(
        &self,
        ring: &mut M,
        slot_size: usize,
        replace: impl FnOnce(usize) -> Result<M, E>,
        work: impl FnOnce(ChunksExactMut<u8>) -> Result<T, E>,
    ) -> Result<T, E> {
        // SAFETY: the memory is unpinned below, or kept for as long as it is pinned.
        unsafe { self.cuMemHostRegister_v2(ring.as_mut_ptr(), ring.len(), 0) }?;
        let lanes = ring.chunks_exact_mut(slot_size * SLOTS_PER_LANE);
        let result = catch_unwind(AssertUnwindSafe(|| work(lanes)));
        let start = ring.as_mut_ptr();
        // SAFETY: this is the pointer that was pinned, and every lane has waited for its copies.
        let unpin = || unsafe { self.cuMemHostUnregister(start) };
        if self.has_unfinished_work() || retry_once(unpin).is_err() {
            let new = replace(ring.len())?;
            let _ = self.give_back(Resource::Pinned(Box::new(std::mem::replace(ring, new))));
        }
        result.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

struct Slot<'a> {
    memory: &'a mut [u8],
    copied: Event,
}

/// One stream in the current context, with slots that it uses in turn.
pub struct Lane<'a> {
    driver: &'a Driver,
    stream: OwnStream<'a>,
    slots: Vec<Slot<'a>>,
    current: usize,
    /// Set when a copy was queued that no event covers.
    failure: Option<CallError>,
}

impl<'a> Lane<'a> {
    /// Makes a lane over one part of a [ring](Driver::with_ring).
    pub fn new(driver: &'a Driver, memory: &'a mut [u8]) -> Result<Self, CallError> {
        let stream = OwnStream::new(driver)?;
        let mut lane = Self { driver, stream, slots: Vec::new(), current: 0, failure: None };
        for memory in memory.chunks_exact_mut(memory.len() / SLOTS_PER_LANE) {
            lane.slots.push(Slot { memory, copied: driver.event()? });
        }
        Ok(lane)
    }

    /// Waits for the last copy through the current slot, and lends the slot.
    pub fn slot(&mut self) -> Result<&mut [u8], CallError> {
        self.failure.map_or(Ok(()), Err)?;
        let slot = &mut self.slots[self.current];
        self.driver.cuEventSynchronize(slot.copied)?;
        Ok(slot.memory)
    }

    /// Its stream, for work that must come before the next copy.
    pub fn stream(&self) -> Stream {
        self.stream.handle
    }

    /// Moves on to the next slot without a copy.
    pub fn skip(&mut self) {
        self.current = (self.current + 1) % SLOTS_PER_LANE;
    }

    /// Starts to scatter the slot over `spans`, and moves on to the next.
    pub fn upload(&mut self, spans: &[Span]) -> Result<(), CallError> {
        let (driver, stream) = (self.driver, self.stream());
        // SAFETY: the slot is not lent again, nor dropped, before the copy has ended.
        self.start(spans, |host, span| unsafe {
            driver.cuMemcpyHtoDAsync_v2(span.address, host.as_ptr(), host.len(), stream)
        })
    }

    /// Starts to gather `spans` into the slot, and moves on to the next.
    pub fn download(&mut self, spans: &[Span]) -> Result<(), CallError> {
        let (driver, stream) = (self.driver, self.stream());
        // SAFETY: the slot is not lent again, nor dropped, before the copy has ended.
        self.start(spans, |host, span| unsafe {
            driver.cuMemcpyDtoHAsync_v2(host.as_mut_ptr(), span.address, host.len(), stream)
        })
    }

    /// Waits for every copy.
    pub fn finish(&mut self) -> Result<(), CallError> {
        self.stream.finish()
    }

    fn start(
        &mut self,
        spans: &[Span],
        copy: impl Fn(&mut [u8], Span) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        let slot = &mut self.slots[self.current];
        let copy = |offset: usize, span: Span| copy(&mut slot.memory[offset..][..span.len], span);
        let queued = across_mappings(0, spans, copy)
            .and_then(|()| self.driver.cuEventRecord(slot.copied, self.stream.handle));
        self.failure = self.failure.or(queued.err());
        self.skip();
        queued
    }
}

/// Calls `copy` with each span, and with its offset if they lie end to end from `offset` on.
///
/// The driver takes a copy that spans neighbouring reservations, but does not promise to. So one
/// that it refuses goes in pieces.
pub fn across_mappings(
    mut offset: usize,
    spans: &[Span],
    mut copy: impl FnMut(usize, Span) -> Result<(), CallError>,
) -> Result<(), CallError> {
    for mut rest in spans.iter().copied() {
        while let Err(error) = copy(offset, rest) {
            let border = (rest.address + 1).next_multiple_of(GRANULE);
            if error.code != Code::INVALID_VALUE || border >= rest.end() {
                return Err(error);
            }
            copy(offset, (rest.address..border).into())?;
            offset += (border - rest.address) as usize;
            rest = (border..rest.end()).into();
        }
        offset += rest.len;
    }
    Ok(())
}

impl Drop for Lane<'_> {
    fn drop(&mut self) {
        // An event may go before it is reached. The stream is dropped next, which waits.
        for slot in &self.slots {
            let _ = retry_once(|| self.driver.cuEventDestroy_v2(slot.copied));
        }
    }
}
