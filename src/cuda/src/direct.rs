//! Copies to the device straight from host memory that is pinned where it lies.

use crate::{
    Address, CallError, Code, Context, Driver, Span, Stream, across_mappings, api::output,
    stream::OwnStream,
};
use std::{mem::ManuallyDrop, ops::Range, sync::Arc};

/// Host memory that the driver may read. Another process may write to it, so it need not be a slice.
///
/// # Safety
/// The bytes must stay mapped at their addresses for as long as the value is borrowed.
pub unsafe trait HostMemory: Send + Sync {
    /// Where the bytes are.
    fn as_raw(&self) -> *const [u8];
}

/// The first address of a part of `memory`. It panics if the part is not within it.
fn start_of(memory: &dyn HostMemory, part: &Range<usize>) -> *const u8 {
    let bytes = memory.as_raw();
    assert!(part.start <= part.end && part.end <= bytes.len());
    bytes.cast::<u8>().wrapping_add(part.start)
}

struct Pin {
    context: Context,
    start: usize,
    /// It is leaked unless it is unpinned: the driver would take whatever came to its addresses for the
    /// old pages.
    memory: ManuallyDrop<Arc<dyn HostMemory>>,
}

/// The spans of host memory that are still pinned. Each has a reference to its memory, which can
/// therefore be neither changed nor freed.
#[derive(Default)]
pub struct Pins(Vec<Pin>);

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
    pub fn pin(
        &mut self,
        driver: &Driver,
        context: Context,
        memory: Arc<dyn HostMemory>,
        part: Range<usize>,
    ) -> Result<(), CallError> {
        let start = start_of(&*memory, &part);
        // SAFETY: pinning changes no byte, and only a `Direct` makes the GPU touch the span.
        unsafe { driver.cuMemHostRegister_v2(start.cast_mut(), part.len(), 0) }?;
        self.0.push(Pin {
            context,
            start: start.expose_provenance(),
            memory: ManuallyDrop::new(memory),
        });
        Ok(())
    }

    /// Unpins one span, which waits for all work in its context. `lives` says whether that exists.
    pub fn unpin_one(
        &mut self,
        driver: &Driver,
        lives: impl Fn(Context) -> bool,
    ) -> Result<(), CallError> {
        if let Some(&Pin { context, start, .. }) = self.0.last().filter(|pin| lives(pin.context)) {
            let start = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: no copy from the span is under way, since its `Direct` has been dropped.
            match driver.in_context(context, || unsafe { driver.cuMemHostUnregister(start) }) {
                // A context that is destroyed unpins, and the next may have the same handle.
                Err(error) if error.code != Code::HOST_MEMORY_NOT_REGISTERED => return Err(error),
                _ => {}
            }
        }
        drop(self.0.pop().map(|pin| ManuallyDrop::into_inner(pin.memory)));
        Ok(())
    }
}

/// One stream in the current context that reads from `memory`. Dropping it waits for its copies.
pub struct Direct<'a> {
    driver: &'a Driver,
    stream: OwnStream<'a>,
    memory: &'a dyn HostMemory,
    piece: usize,
}

impl<'a> Direct<'a> {
    /// No copy crosses a multiple of `piece` in the memory, so that it can be pinned in such pieces.
    pub fn new(
        driver: &'a Driver,
        memory: &'a dyn HostMemory,
        piece: usize,
    ) -> Result<Self, CallError> {
        Ok(Self { driver, stream: OwnStream::new(driver)?, memory, piece })
    }

    /// Its stream, for work that must follow a copy.
    pub fn stream(&self) -> Stream {
        self.stream.handle
    }

    /// Has a copy engine start to scatter the memory from `offset` on over `spans`.
    pub fn upload(&mut self, offset: usize, spans: &[Span]) -> Result<(), CallError> {
        self.in_pieces(offset, spans, |offset, span| {
            across_mappings(offset, &[span], |offset, span| self.start(offset, span))
        })
    }

    /// The same by kernels. `launch` gets the device's address of some of the memory, its target and the stream.
    pub fn upload_by_kernel(
        &mut self,
        offset: usize,
        spans: &[Span],
        launch: impl Fn(Address, Span, Stream) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        self.in_pieces(offset, spans, |offset, span| {
            let host = start_of(self.memory, &(offset..offset + span.len));
            // SAFETY: the driver only looks the address up.
            let from =
                output(|at| unsafe { self.driver.cuMemHostGetDevicePointer_v2(at, host, 0) });
            launch(from?, span, self.stream())
        })
    }

    fn in_pieces(
        &self,
        mut offset: usize,
        spans: &[Span],
        copy: impl Fn(usize, Span) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        for mut rest in spans.iter().copied() {
            while rest.len > 0 {
                let first = Span { len: rest.len.min(self.piece - offset % self.piece), ..rest };
                copy(offset, first)?;
                (offset, rest) = (offset + first.len, (first.end()..rest.end()).into());
            }
        }
        Ok(())
    }

    fn start(&self, offset: usize, span: Span) -> Result<(), CallError> {
        let from = start_of(self.memory, &(offset..offset + span.len));
        // SAFETY: the memory stays borrowed until the stream has waited for the copy.
        unsafe { self.driver.cuMemcpyHtoDAsync_v2(span.address, from, span.len, self.stream()) }
    }

    /// Waits for every copy.
    pub fn finish(&mut self) -> Result<(), CallError> {
        self.stream.finish()
    }
}
