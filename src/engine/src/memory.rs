//! Serves the application's allocation calls from memory that can be mapped again.
//!
//! Where a method takes the driver's own call as a closure, it runs that call if it steps aside.

use crate::{Allocation, Layout, LeftToDriver, Reason, contexts::Contexts};
use gpuckpt_cuda::{
    Access, Address, AllocationProp, CallError, Code, Context, CuResult, Device, DeviceAttribute,
    Driver, Span, Stream,
};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering},
};

/// A process's device memory.
pub struct Memory {
    pub(crate) driver: &'static Driver,
    pub(crate) contexts: Contexts,
    layout: RwLock<Layout>,
    /// Counts tracked allocations, so that a thread knows when its note of the layout is stale.
    generation: AtomicU64,
    /// Freed by the application, but perhaps still in use on the GPU.
    deferred: Mutex<Vec<Allocation>>,
}

/// Allocation and free.
impl Memory {
    /// Starts with no allocations.
    pub fn new(driver: &'static Driver) -> Self {
        Self {
            driver,
            contexts: Contexts::new(driver),
            layout: RwLock::default(),
            generation: AtomicU64::new(0),
            deferred: Mutex::default(),
        }
    }

    /// The table of allocations. Allocation calls wait while it is borrowed.
    pub fn layout(&self) -> RwLockReadGuard<'_, Layout> {
        self.layout.read()
    }

    /// `cuMemAlloc`. It never synchronises.
    pub fn allocate(
        &self,
        size: usize,
        by_driver: impl FnOnce() -> Result<Address, Code>,
    ) -> Result<Address, Code> {
        let Ok((context, device)) = self.driver.current() else { return by_driver() };
        let reason = match self.mapped_size(size, context, device) {
            Ok(len) => {
                self.check_call_is_allowed()?;
                match self.map_new(len, device) {
                    Ok(span) => {
                        let allocation = Allocation::new(span, size, device, context);
                        self.layout.write().tracked.insert(span.address, allocation);
                        self.generation.fetch_add(1, Ordering::Release);
                        return Ok(span.address);
                    }
                    Err(_) => Reason::NotRemappable,
                }
            }
            Err(reason) => reason,
        };
        let address = by_driver()?;
        self.layout.write().left.insert(address, LeftToDriver { size, device, reason, context });
        Ok(address)
    }

    /// The pitch that `cuMemAllocPitch` gives rows of `width` bytes on the current device.
    pub fn pitch(&self, width: usize) -> Option<usize> {
        let (_, device) = self.driver.current().ok()?;
        let alignment = self.driver.attribute(device, DeviceAttribute::TEXTURE_ALIGNMENT).ok()?;
        width.checked_next_multiple_of(alignment.try_into().ok()?)
    }

    /// `cuMemFree`. Like the driver's, it first waits for the work that may use the memory.
    pub fn free(&self, address: Address, by_driver: impl FnOnce() -> CuResult) -> CuResult {
        if !self.layout().tracked.contains_key(&address) {
            return self.free_by_driver(address, by_driver);
        }
        let current = self.driver.current().ok();
        if current.is_some() {
            self.check_call_is_allowed()?;
        }
        let allocation = self.layout.write().tracked.remove(&address).ok_or(Code::INVALID_VALUE)?;
        let context = allocation.context;
        if let Some(_hold) = self.contexts.sync_lock.try_hold() {
            let other = current.map(|(current, _)| current).filter(|&current| current != context);
            let waited =
                [context].into_iter().chain(other).try_for_each(|c| self.driver.synchronize(c));
            return Ok(waited.and(self.unmap_for_good(allocation.span))?);
        }
        // Our synchronise would ruin a capture, so the memory stays until none is open. The caller
        // still gets its wait, from a free of the driver's own.
        self.deferred.lock().push(allocation);
        let _ = self.driver.allocate(2 << 20).and_then(|spare| self.driver.cuMemFree_v2(spare));
        self.release_deferred();
        Ok(())
    }

    /// `cuMemFreeAsync`, which also takes memory from `cuMemAlloc`.
    pub fn free_on_stream(
        &self,
        address: Address,
        stream: Stream,
        by_driver: impl FnOnce() -> CuResult,
    ) -> CuResult {
        if !self.layout().tracked.contains_key(&address) || self.driver.is_capturing(stream)? {
            return self.free_by_driver(address, by_driver);
        }
        self.driver.cuStreamSynchronize(stream)?;
        let allocation = self.layout.write().tracked.remove(&address).ok_or(Code::INVALID_VALUE)?;
        Ok(self.unmap_for_good(allocation.span)?)
    }

    /// Releases the memory of frees that met a capture, unless one is still open.
    pub(crate) fn release_deferred(&self) {
        if self.deferred.lock().is_empty() {
            return;
        }
        if let Some(_hold) = self.contexts.sync_lock.try_hold() {
            self.release_deferred_held();
        }
    }

    /// The same, for a caller that keeps captures away itself.
    pub(crate) fn release_deferred_held(&self) {
        let deferred = std::mem::take(&mut *self.deferred.lock());
        for allocation in deferred {
            // Nobody is left to tell, and a dead context reports itself at its next call.
            let _ = self.driver.synchronize(allocation.context);
            let _ = self.unmap_for_good(allocation.span);
        }
    }

    fn free_by_driver(&self, address: Address, free: impl FnOnce() -> CuResult) -> CuResult {
        // Taken out first, since another thread may get the address as soon as it is free.
        let left = self.layout.write().left.remove(&address);
        free().inspect_err(|_| self.layout.write().left.extend(left.map(|left| (address, left))))
    }

    /// Fails as the driver's allocation calls do under a capture that forbids them, or after a
    /// kernel's fault. Freeing null makes those checks and nothing else.
    fn check_call_is_allowed(&self) -> CuResult {
        Ok(self.driver.cuMemFree_v2(0)?)
    }

    fn mapped_size(&self, size: usize, context: Context, device: Device) -> Result<usize, Reason> {
        let granularity = self.driver.granularity(&AllocationProp::on(device));
        let granularity = granularity.map_err(|_| Reason::NotRemappable)?;
        if size < granularity {
            Err(Reason::Small)
        } else if !self.contexts.is_followed(context, device) {
            Err(Reason::UnknownContext)
        } else {
            size.checked_next_multiple_of(granularity).ok_or(Reason::NotRemappable)
        }
    }

    fn map_new(&self, len: usize, device: Device) -> Result<Span, CallError> {
        let span = self.driver.reserve(len)?;
        let mapped = self.map(span, device).inspect_err(|_| {
            let _ = self.driver.cuMemAddressFree(span.address, span.len);
        });
        mapped.map(|()| span)
    }

    /// Puts new memory behind a reserved range, or leaves it as it was.
    pub(crate) fn map(&self, span: Span, device: Device) -> Result<(), CallError> {
        let handle = self.driver.create(span.len, &AllocationProp::on(device))?;
        let mapped = self.driver.cuMemMap(span.address, span.len, 0, handle, 0);
        // From here the mapping alone keeps the memory alive.
        let released = self.driver.cuMemRelease(handle);
        mapped?;
        released
            .and_then(|()| self.driver.set_access(span, &[Access::read_write(device)]))
            .inspect_err(|_| {
                let _ = self.driver.cuMemUnmap(span.address, span.len);
            })
    }

    fn unmap_for_good(&self, span: Span) -> Result<(), CallError> {
        self.driver.cuMemUnmap(span.address, span.len)?;
        self.driver.cuMemAddressFree(span.address, span.len)
    }
}

/// Contexts and captures.
impl Memory {
    /// Notes a context from `cuCtxCreate`.
    pub fn context_created(&self, context: Context, device: Device) {
        self.contexts.created(context, device);
    }

    /// `cuCtxDestroy`, which frees the context's memory. It waits while the gate is closed.
    pub fn destroy_context(
        &self,
        context: Context,
        destroy: impl FnOnce() -> CuResult,
    ) -> CuResult {
        self.tear_down(|| Some(context), destroy, || true)
    }

    /// `cuCtxDetach`, which pops and destroys the current context if nothing else is attached to it.
    pub fn detach_context(&self, context: Context, detach: impl FnOnce() -> CuResult) -> CuResult {
        let is_gone = || !self.driver.current().is_ok_and(|(current, _)| current == context);
        self.tear_down(|| Some(context), detach, is_gone)
    }

    /// A release or reset of a primary context, which frees its memory if that ends it. It waits
    /// while the gate is closed.
    pub fn release_primary(&self, device: Device, release: impl FnOnce() -> CuResult) -> CuResult {
        let context = || self.driver.active_primary(device).ok().flatten();
        self.tear_down(context, release, || self.driver.primary_is_active(device) == Ok(false))
    }

    fn tear_down(
        &self,
        context: impl FnOnce() -> Option<Context>,
        call: impl FnOnce() -> CuResult,
        has_ended: impl FnOnce() -> bool,
    ) -> CuResult {
        let section = self.contexts.sync_lock.section();
        let Some(context) = context() else { return call() };
        // Locked across the call, since a new context may get the same handle right after it.
        let mut layout = self.layout.write();
        call()?;
        if has_ended() {
            self.contexts.ended(context);
            layout.left.retain(|_, left| left.context != context);
            let mut freed: Vec<_> =
                self.deferred.lock().extract_if(.., |a| a.context == context).collect();
            freed
                .extend(layout.tracked.extract_if(.., |_, a| a.context == context).map(|(_, a)| a));
            for allocation in freed {
                let _ = self.unmap_for_good(allocation.span);
            }
        }
        drop((layout, section));
        self.release_deferred();
        Ok(())
    }

    /// `cuStreamBeginCapture`. It waits while the gate is closed.
    pub fn begin_capture(&self, stream: Stream, begin: impl FnOnce() -> CuResult) -> CuResult {
        self.contexts.begin_capture(stream, begin).inspect_err(|_| self.release_deferred())
    }

    /// `cuStreamEndCapture`, which ends an invalidated capture although it fails.
    pub fn end_capture(&self, stream: Stream, end: impl FnOnce() -> CuResult) -> CuResult {
        let is_over =
            |result: CuResult| result.is_ok() || self.driver.is_capturing(stream) != Ok(true);
        let result = self.contexts.end_capture(stream, end, is_over);
        self.release_deferred();
        result
    }

    /// `cuStreamDestroy`, which ends the stream's capture.
    pub fn destroy_stream(&self, stream: Stream, destroy: impl FnOnce() -> CuResult) -> CuResult {
        let result = self.contexts.end_capture(stream, destroy, |result| result.is_ok());
        self.release_deferred();
        result
    }
}

/// Uploads.
impl Memory {
    /// Notes a copy to `to` from the host, or from the unified address `from` if that is the host's.
    pub fn record_upload(&self, to: Span, from: Option<Address>) {
        thread_local! {
            /// A generation, and the start and end of a range with nothing left to record.
            static SETTLED: Cell<(u64, Address, Address)> = const { Cell::new((0, 0, 0)) };
        }
        let generation = self.generation.load(Ordering::Acquire);
        let (seen, start, end) = SETTLED.get();
        let settled = seen == generation && start <= to.address && to.end() <= end;
        if settled || to.len == 0 || from.is_some_and(|from| self.driver.is_device_memory(from)) {
            return;
        }
        let settled = self.layout().record_upload(to);
        SETTLED.set((generation, settled.start, settled.end));
    }
}
