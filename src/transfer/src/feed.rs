//! Shares the chunks of an upload among its streams, each of which decodes what it has sent.

use crate::{
    Frontier, TransferError,
    plan::Chunk,
    timeline::{self, Track},
};
use gpuckpt_codec::{Job, Kernels};
use gpuckpt_cuda::{Address, CallError, Context, Direct, Driver, Lane, Pins, Stream};
use gpuckpt_image::{HostImage, Source, Stager};
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// How much of the image is pinned at a time. The lanes get the driver once between two such spans.
const SPAN: usize = 32 << 20;
/// So many tiles are worth a launch of the decoder.
const DECODE_BATCH: usize = 64;

/// A stream ends early if the mapping does, and leaves it to the mapping job to return that failure.
pub struct Feed<'a> {
    queue: Mutex<&'a [Chunk<'a>]>,
    kernels: Option<&'a Kernels>,
    frontier: &'a Frontier,
    /// The driver holds every other call while it pins, and its lock is not fair. This one is.
    pinning: RwLock<()>,
    copied: &'a AtomicU64,
    direct: AtomicU64,
}

impl<'a> Feed<'a> {
    /// A chunk is sent once `frontier` has passed it, and then counts in `copied`.
    pub fn new(
        chunks: &'a [Chunk<'a>],
        kernels: Option<&'a Kernels>,
        frontier: &'a Frontier,
        copied: &'a AtomicU64,
    ) -> Self {
        let (queue, pinning, direct) = (Mutex::new(chunks), RwLock::new(()), AtomicU64::new(0));
        Self { queue, kernels, frontier, pinning, copied, direct }
    }

    pub(crate) fn direct_bytes(&self) -> u64 {
        self.direct.load(Relaxed)
    }

    /// Sends chunks from the image itself, until it returns a span that could not be pinned.
    pub(crate) fn directly(
        &self,
        driver: &Driver,
        context: Context,
        image: &Arc<HostImage>,
        pins: &mut Pins,
        track: Track,
    ) -> Result<&'a [Chunk<'a>], TransferError> {
        let (mut direct, mut coded) = (Direct::new(driver, &**image, usize::MAX)?, Vec::new());
        let unpinnable = 'spans: loop {
            let Some(span) = self.take(SPAN) else { break &[][..] };
            let guard = self.pinning.write();
            let bytes = span[0].range.start..span[span.len() - 1].range.end;
            let _event = timeline::begin(track, "pin and send", bytes.len());
            let pinned = pins.pin(driver, context, image.clone(), bytes);
            RwLockWriteGuard::unlock_fair(guard);
            if let Err(error) = pinned {
                tracing::warn!("the image goes through the ring, since {error}");
                break span;
            }
            for chunk in span {
                if !self.frontier.wait_for(chunk.end()) {
                    break 'spans &[];
                }
                direct.upload(chunk.range.start, &chunk.targets())?;
                self.direct.fetch_add(chunk.range.len() as u64, Relaxed);
                self.note_sent(chunk, &mut coded, direct.stream())?;
            }
        };
        self.decode(&mut coded, direct.stream())?;
        Ok(direct.finish().map(|()| unpinnable)?)
    }

    /// Sends chunks from an image that `pin` pins up to a given length. A chunk's codes cross the link
    /// in one copy, to `staging`. That is a copy engine's, unless it is `by_kernel`.
    pub fn staged<E: From<CallError>>(
        &self,
        mut direct: Direct,
        staging: Address,
        by_kernel: bool,
        pin: impl Fn(usize) -> Result<(), E>,
    ) -> Result<(), E> {
        for chunk in std::iter::from_fn(|| self.take_one()) {
            pin(chunk.range.end)?;
            if !self.frontier.wait_for(chunk.end()) {
                break;
            }
            let (start, spans) = (chunk.range.start, chunk.sources(staging));
            match self.kernels.filter(|_| by_kernel) {
                Some(kernels) => direct
                    .upload_by_kernel(start, &spans, |from, to, on| kernels.pull(from, to, on))?,
                None => direct.upload(start, &spans)?,
            }
            if let Some(kernels) = self.kernels {
                kernels.decode(&chunk.jobs(), Some(staging), direct.stream())?;
            }
            direct.finish()?;
            self.copied.fetch_add(chunk.raw_bytes(), Relaxed);
        }
        Ok(())
    }

    /// Sends `first`, then further chunks, through the slots of a lane.
    pub(crate) fn through(
        &self,
        source: &Source,
        lane: &mut Lane,
        first: &'a [Chunk<'a>],
        track: Track,
    ) -> Result<(), TransferError> {
        let (mut stager, mut coded) = (Stager::default(), Vec::new());
        let mut guard = self.pinning.read();
        for chunk in first.iter().chain(std::iter::from_fn(|| self.take_one())) {
            let _event = timeline::begin(track, "chunk", chunk.range.len());
            let slot = &mut lane.slot()?[..chunk.range.len()];
            let is_mapped = RwLockReadGuard::unlocked(&mut guard, || {
                source.read(chunk.range.start, slot, &mut stager)?;
                Ok::<_, TransferError>(self.frontier.wait_for(chunk.end()))
            });
            if !is_mapped? {
                break;
            }
            lane.upload(&chunk.targets())?;
            self.note_sent(chunk, &mut coded, lane.stream())?;
        }
        Ok(self.decode(&mut coded, lane.stream())?)
    }

    fn take_one(&self) -> Option<&'a Chunk<'a>> {
        self.queue.lock().split_off_first()
    }

    /// The chunks that start within the next `bytes` of the image, whose order they must have. There
    /// is at least one.
    fn take(&self, bytes: usize) -> Option<&'a [Chunk<'a>]> {
        let mut queue = self.queue.lock();
        let end = queue.first()?.range.start + bytes;
        let count = queue.partition_point(|chunk| chunk.range.start < end);
        queue.split_off(..count)
    }

    fn note_sent(
        &self,
        chunk: &Chunk,
        coded: &mut Vec<Job>,
        stream: Stream,
    ) -> Result<(), CallError> {
        self.copied.fetch_add(chunk.raw_bytes(), Relaxed);
        coded.extend(chunk.jobs());
        if coded.len() < DECODE_BATCH { Ok(()) } else { self.decode(coded, stream) }
    }

    fn decode(&self, coded: &mut Vec<Job>, stream: Stream) -> Result<(), CallError> {
        let jobs = std::mem::take(coded);
        self.kernels.map_or(Ok(()), |kernels| kernels.decode(&jobs, None, stream))
    }
}
