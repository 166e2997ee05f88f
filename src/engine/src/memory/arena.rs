//! One pool's large allocations: a range of addresses, mapped chunk by chunk as they need it.
//!
//! A freed range keeps a fence, an event recorded on the stream that freed it. Until the fence is
//! reached the range stays mapped, and a stream that gets the range again first waits for it.

use super::{Kind, Tracked};
use crate::block::Block;
use gpuckpt_cuda::{
    Access, Address, AllocationProp, CallError, Code, Context, Device, Driver, Event, Pool,
    Resource, Span, Stream, View,
};
use rangemap::RangeMap;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// As in the driver's pools.
const CHUNK: u64 = 32 << 20;
const ALIGNMENT: u64 = 512;
/// Addresses for each byte of the device, so that gaps never keep an allocation from fitting.
const ADDRESS_FACTOR: usize = 4;

/// One allocation.
#[derive(Clone, Copy)]
pub(super) struct Pooled {
    pub size: usize,
    pub id: u64,
    pub sync_memops: bool,
}

struct Fence {
    context: Context,
    stream: Stream,
    event: Event,
    range: Range<Address>,
}

pub(super) struct Arena {
    /// `None` once the application has destroyed it.
    pub pool: Option<Pool>,
    pub span: Span,
    pub live: BTreeMap<Address, Pooled>,
    /// The most bytes in use, and the most reserved.
    pub peaks: [u64; 2],
    driver: &'static Driver,
    pub device: Device,
    access: Vec<Access>,
    used: u64,
    /// The starts of the mapped chunks.
    chunks: BTreeSet<Address>,
    /// With the fence that each range waits for, if any.
    free: RangeMap<Address, Option<u64>>,
    fences: BTreeMap<u64, Fence>,
}

impl Arena {
    /// What an allocation returns if it needs new chunks, and may not map any.
    pub const MUST_GROW: Code = Code::NOT_READY;

    pub fn new(driver: &'static Driver, pool: Pool, device: Device) -> Result<Self, CallError> {
        let access = driver.pool_access(pool)?;
        let span = driver.reserve(
            (driver.capacity(device)? * ADDRESS_FACTOR).next_multiple_of(CHUNK as usize),
        )?;
        Ok(Self {
            pool: Some(pool),
            span,
            live: BTreeMap::new(),
            peaks: [0; 2],
            driver,
            device,
            access,
            used: 0,
            chunks: BTreeSet::new(),
            free: RangeMap::from_iter([(span.range(), None)]),
            fences: BTreeMap::new(),
        })
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn reserved(&self) -> u64 {
        self.chunks.len() as u64 * CHUNK
    }

    /// Whether it holds a chunk's worth of memory that no allocation uses.
    pub fn has_spare(&self) -> bool {
        self.reserved() - self.used >= CHUNK
    }

    /// Allocates for work that is queued on `stream` from now on.
    ///
    /// Only with `any_stream` may it make `stream` wait for the work of another.
    pub fn allocate(
        &mut self,
        allocation: Pooled,
        stream: Stream,
        any_stream: bool,
        may_grow: bool,
    ) -> Result<Address, Code> {
        self.retire_fences(false);
        let len = (allocation.size as u64)
            .checked_next_multiple_of(ALIGNMENT)
            .ok_or(Code::OUT_OF_MEMORY)?;
        if len > (self.span.len / ADDRESS_FACTOR) as u64 {
            return Err(Code::OUT_OF_MEMORY);
        }
        let usable =
            |fence: Option<&Fence>| any_stream || fence.is_none_or(|fence| fence.stream == stream);
        let free =
            self.free.iter().filter(|(_, id)| usable(id.and_then(|id| self.fences.get(&id))));
        let range =
            first_fit(free.map(|(range, _)| range.clone()), len).ok_or(Code::OUT_OF_MEMORY)?;
        self.map(&range, may_grow)?;
        // Waiting for the same stream costs nothing, and is right even if its handle was reused.
        for fence in
            self.free.overlapping(&range).filter_map(|(_, id)| self.fences.get(id.as_ref()?))
        {
            self.driver.cuStreamWaitEvent(stream, fence.event, 0)?;
        }
        self.free.remove(range.clone());
        self.live.insert(range.start, allocation);
        self.used += allocation.size as u64;
        self.peaks = [self.peaks[0].max(self.used), self.peaks[1].max(self.reserved())];
        Ok(range.start)
    }

    /// Frees after the work that is queued on `stream`, or at once. `fence_id` must be new.
    pub fn free(
        &mut self,
        address: Address,
        stream: Option<Stream>,
        fence_id: u64,
    ) -> Result<Span, Code> {
        let size = self.live.get(&address).ok_or(Code::INVALID_VALUE)?.size as u64;
        let range = address..address + size.next_multiple_of(ALIGNMENT);
        if let Some(stream) = stream {
            let driver = self.driver;
            let (context, _) = driver.stream_context(stream)?;
            let event = driver.in_context(context, || driver.event())?;
            driver
                .cuEventRecord(event, stream)
                .inspect_err(|_| _ = driver.cuEventDestroy_v2(event))?;
            self.fences.insert(fence_id, Fence { context, stream, event, range: range.clone() });
        }
        self.free.insert(range.clone(), stream.map(|_| fence_id));
        self.live.remove(&address);
        self.used -= size;
        Ok(range.into())
    }

    /// Unmaps idle chunks, from the top, while it would still hold `keep` bytes.
    pub fn trim(&mut self, keep: u64) {
        self.retire_fences(true);
        let is_idle = |chunk: &&Address| {
            self.free
                .get_key_value(chunk)
                .is_some_and(|(range, fence)| fence.is_none() && **chunk + CHUNK <= range.end)
        };
        for chunk in self.chunks.iter().rev().filter(is_idle).copied().collect::<Vec<_>>() {
            if self.reserved() - CHUNK >= keep
                && self.driver.cuMemUnmap(chunk, CHUNK as usize).is_ok()
            {
                self.chunks.remove(&chunk);
            }
        }
    }

    /// The events that freed ranges still wait for.
    pub fn pending_events(&self) -> impl Iterator<Item = Event> {
        self.fences.values().map(|fence| fence.event)
    }

    /// The context's work is over, and its events are gone.
    pub fn context_ended(&mut self, context: Context) {
        for (id, fence) in
            self.fences.extract_if(.., |_, fence| fence.context == context).collect::<Vec<_>>()
        {
            self.clear_fence(id, &fence);
        }
    }

    /// Follows a change of the pool's access.
    pub fn update_access(&mut self, pool: Pool) -> Result<(), CallError> {
        let access = self.driver.pool_access(pool)?;
        let revoked =
            self.access.iter().filter(|old| !access.iter().any(|new| new.location == old.location));
        let changes: Vec<_> =
            revoked.map(|&old| Access { flags: 0, ..old }).chain(access.iter().copied()).collect();
        self.access = access;
        self.chunks
            .iter()
            .try_for_each(|&chunk| self.driver.set_access(self.view(chunk).span, &changes))
    }

    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.chunks
            .iter()
            .map(|&chunk| Block::mapped_once(AllocationProp::on(self.device), self.view(chunk)))
    }

    pub fn summary(&self) -> Option<Tracked> {
        let (size, mapped) = (self.used as usize, self.reserved() as usize);
        (mapped > 0).then_some(Tracked {
            kind: Kind::Pool,
            span: self.span,
            size,
            mapped,
            device: self.device,
        })
    }

    fn view(&self, chunk: Address) -> View {
        View::uniform((chunk..chunk + CHUNK).into(), self.access.iter().copied())
    }

    /// Maps the chunks under `range` that are missing: all of them, or none.
    fn map(&mut self, range: &Range<Address>, may_grow: bool) -> Result<(), Code> {
        let first = range.start - (range.start - self.span.address) % CHUNK;
        let chunks = (first..range.end).step_by(CHUNK as usize);
        let missing: Vec<_> = chunks.filter(|chunk| !self.chunks.contains(chunk)).collect();
        if !may_grow && !missing.is_empty() {
            return Err(Self::MUST_GROW);
        }
        for (done, &chunk) in missing.iter().enumerate() {
            Block::create(self.driver, AllocationProp::on(self.device), self.view(chunk))
                .inspect_err(|_| {
                    for &chunk in &missing[..done] {
                        let _ = self.driver.give_back(Resource::Mapping(self.view(chunk).span));
                    }
                })?;
        }
        self.chunks.extend(missing);
        Ok(())
    }

    /// Drops the fences that are reached. Unless `thorough`, it stops at a stream's first that is not.
    fn retire_fences(&mut self, thorough: bool) {
        if self.fences.is_empty() {
            return;
        }
        let (driver, mut busy) = (self.driver, BTreeSet::new());
        let is_reached = |_: &u64, fence: &mut Fence| {
            let reached = (thorough || !busy.contains(&fence.stream))
                && driver.cuEventQuery(fence.event).is_ok();
            busy.extend((!reached).then_some(fence.stream));
            reached
        };
        let reached: Vec<_> =
            driver.beside_captures(|| self.fences.extract_if(.., is_reached).collect());
        for (id, fence) in reached {
            let _ = driver.cuEventDestroy_v2(fence.event);
            self.clear_fence(id, &fence);
        }
    }

    fn clear_fence(&mut self, id: u64, fence: &Fence) {
        let waiting =
            self.free.overlapping(&fence.range).filter(|(_, waits_for)| **waits_for == Some(id));
        let cleared: Vec<_> = waiting.map(|(range, _)| (range.clone(), None)).collect();
        self.free.extend(cleared);
    }
}

/// The lowest `len` addresses that lie in a run of touching `ranges`.
fn first_fit(ranges: impl Iterator<Item = Range<Address>>, len: u64) -> Option<Range<Address>> {
    let mut run = 0..0;
    for range in ranges {
        run = if run.end == range.start { run.start..range.end } else { range };
        if run.end - run.start >= len {
            return Some(run.start..run.start + len);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_lowest_run_that_is_long_enough_is_taken() {
        let fit = |len| super::first_fit([10..12, 20..23, 23..26, 40..50].into_iter(), len);
        assert_eq!([2, 6, 7, 11].map(fit), [Some(10..12), Some(20..26), Some(40..47), None]);
    }
}
