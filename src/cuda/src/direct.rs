//! Copies to the device straight from host memory that is pinned on the way.

use crate::{CallError, Code, Context, Driver, Span, Stream, across_mappings, stream::OwnStream};
use std::ops::Range;

/// The spans of one buffer that are still pinned. While there are any, the buffer must stay where
/// it is: the driver would take whatever comes to those addresses for the old pages.
#[derive(Default)]
pub struct Pins(Vec<(Context, usize)>);

impl Pins {
    /// Whether all are unpinned.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Unpins one span, which waits for all work in its context. `lives` says whether that exists.
    pub fn unpin_one(
        &mut self,
        driver: &Driver,
        lives: impl Fn(Context) -> bool,
    ) -> Result<(), CallError> {
        if let Some(&(context, start)) = self.0.last().filter(|(context, _)| lives(*context)) {
            let start = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: no copy from the span is under way, since its `Direct` has been dropped.
            match driver.in_context(context, || unsafe { driver.cuMemHostUnregister(start) }) {
                // A context that is destroyed unpins, and the next may have the same handle.
                Err(error) if error.code != Code::HOST_MEMORY_NOT_REGISTERED => return Err(error),
                _ => {}
            }
        }
        self.0.pop();
        Ok(())
    }
}

/// One stream in the current context that reads from `memory`. Dropping it waits for its copies.
pub struct Direct<'a> {
    driver: &'a Driver,
    context: Context,
    stream: OwnStream<'a>,
    memory: &'a [u8],
    pins: &'a mut Pins,
}

impl<'a> Direct<'a> {
    /// `context` is the current one, and `pins` gets what is pinned.
    pub fn new(
        driver: &'a Driver,
        context: Context,
        memory: &'a [u8],
        pins: &'a mut Pins,
    ) -> Result<Self, CallError> {
        let stream = OwnStream::new(driver)?;
        Ok(Self { driver, context, stream, memory, pins })
    }

    /// Its stream, for work that must follow a copy.
    pub fn stream(&self) -> Stream {
        self.stream.handle
    }

    /// Pins whole pages of the memory.
    pub fn pin(&mut self, range: Range<usize>) -> Result<(), CallError> {
        let span = &self.memory[range];
        // SAFETY: pinning changes no byte, and only `upload` makes the GPU touch the span.
        unsafe { self.driver.cuMemHostRegister_v2(span.as_ptr().cast_mut(), span.len(), 0) }?;
        self.pins.0.push((self.context, span.as_ptr().expose_provenance()));
        Ok(())
    }

    /// Starts to scatter the memory from `offset` on over `spans`.
    pub fn upload(&mut self, offset: usize, spans: &[Span]) -> Result<(), CallError> {
        across_mappings(offset, spans, |offset, span| {
            let from = self.memory[offset..][..span.len].as_ptr();
            // SAFETY: the memory stays borrowed until the stream has waited for the copy.
            unsafe {
                self.driver.cuMemcpyHtoDAsync_v2(span.address, from, span.len, self.stream.handle)
            }
        })
    }

    /// Waits for every copy.
    pub fn finish(&mut self) -> Result<(), CallError> {
        self.stream.finish()
    }
}
