//! Copies to the device straight from host memory that is pinned where it lies.

use crate::{CallError, Code, Context, Driver, Span, Stream, across_mappings, stream::OwnStream};

/// The spans of one buffer that are still pinned. While there are any, the buffer must stay where
/// it is: the driver would take whatever comes to those addresses for the old pages.
#[derive(Default)]
pub struct Pins(Vec<(Context, usize)>);

impl Pins {
    /// Whether all are unpinned.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many spans are pinned.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Pins whole pages in the current context, which is `context`.
    pub fn pin(&mut self, driver: &Driver, context: Context, span: &[u8]) -> Result<(), CallError> {
        // SAFETY: pinning changes no byte, and only a `Direct` makes the GPU touch the span.
        unsafe { driver.cuMemHostRegister_v2(span.as_ptr().cast_mut(), span.len(), 0) }?;
        self.0.push((context, span.as_ptr().expose_provenance()));
        Ok(())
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
    stream: OwnStream<'a>,
    memory: &'a [u8],
    piece: usize,
}

impl<'a> Direct<'a> {
    /// No copy crosses a multiple of `piece` in the memory, so that it can be pinned in such pieces.
    pub fn new(driver: &'a Driver, memory: &'a [u8], piece: usize) -> Result<Self, CallError> {
        Ok(Self { driver, stream: OwnStream::new(driver)?, memory, piece })
    }

    /// Its stream, for work that must follow a copy.
    pub fn stream(&self) -> Stream {
        self.stream.handle
    }

    /// Starts to scatter the memory from `offset` on over `spans`.
    pub fn upload(&mut self, mut offset: usize, spans: &[Span]) -> Result<(), CallError> {
        for mut rest in spans.iter().copied() {
            while rest.len > 0 {
                let first = Span { len: rest.len.min(self.piece - offset % self.piece), ..rest };
                across_mappings(offset, &[first], |offset, span| self.start(offset, span))?;
                (offset, rest) = (offset + first.len, (first.end()..rest.end()).into());
            }
        }
        Ok(())
    }

    fn start(&self, offset: usize, span: Span) -> Result<(), CallError> {
        let from = self.memory[offset..][..span.len].as_ptr();
        // SAFETY: the memory stays borrowed until the stream has waited for the copy.
        unsafe { self.driver.cuMemcpyHtoDAsync_v2(span.address, from, span.len, self.stream()) }
    }

    /// Waits for every copy.
    pub fn finish(&mut self) -> Result<(), CallError> {
        self.stream.finish()
    }
}
