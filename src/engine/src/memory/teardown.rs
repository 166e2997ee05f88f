//! The ends of contexts, streams and captures, and what ends with them.

use super::{Memory, allocations::Allocation};
use gpuckpt_cuda::{Context, CuResult, Device, Stream};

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

    fn tear_down(
        &self,
        context: impl FnOnce() -> Option<Context>,
        call: impl FnOnce() -> CuResult,
        has_ended: impl FnOnce() -> bool,
    ) -> CuResult {
        let section = self.contexts.sync_lock.section()?;
        let Some(context) = context() else { return call() };
        // Locked across the call, since a new context may get the same handle right after it.
        let (mut peers, mut allocations, mut pools) =
            (self.peers.write(), self.allocations.write(), self.pools.lock());
        call()?;
        let mut freed: Vec<Allocation> = Vec::new();
        if has_ended() {
            self.contexts.ended(context);
            peers.forget(context);
            allocations.slabs_with_room.retain(|&(owner, ..)| owner != context);
            self.shared_events.write().retain(|_, event| event.context != context);
            pools.arenas.iter_mut().for_each(|arena| arena.context_ended(context));
            let ended = allocations.drivers.extract_if(.., |_, (_, owner)| *owner == Some(context));
            ended.for_each(|(address, (left, _))| {
                self.forget(gpuckpt_cuda::Span { address, len: left.size })
            });
            freed.extend(self.deferred.lock().extract_if(.., |a| a.context == context));
            freed.extend(
                allocations.ours.extract_if(.., |_, a| a.context == context).map(|(_, a)| a),
            );
        }
        drop((peers, allocations, pools));
        for allocation in freed {
            let _ = self.discard(allocation);
        }
        drop(section);
        self.release_deferred();
        Ok(())
    }
}
