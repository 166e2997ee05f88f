//! Copies between one device and its image.

pub(crate) mod buffers;
mod download;
mod feed;
mod frontier;
pub(crate) mod host_image;
pub(crate) mod plan;
mod relocate;
pub(crate) mod store;
pub(crate) mod surveyor;
mod upload;

pub(crate) use feed::Feed;
pub(crate) use frontier::Frontier;
pub(crate) use upload::fill;

use crate::{
    Cause, Config, ImageId, placement,
    transfer::{store::ImageFile, surveyor::Surveyor},
};
use gpuckpt_codec::{Compiled, Kernels};
use gpuckpt_cuda::{Address, Context, Device, Driver, Lane, Span, Stream};
use gpuckpt_image::{HostBuffer, Index, side_by_side};
use rangemap::RangeSet;

/// One device's copy, out and back in.
pub(crate) struct Transfer {
    pub driver: &'static Driver,
    /// One in which the memory is visible.
    pub context: Context,
    pub device: Device,
    config: Config,
    /// The most that it may use.
    max_streams: usize,
    /// `None` if this GPU cannot run the kernels.
    code: Option<Compiled>,
    index: Index,
    /// What is known to hold zeros, without a survey.
    zeroed: RangeSet<Address>,
    /// That of an image in host memory.
    id: ImageId,
    /// `None` if the image is in host memory.
    file: Option<ImageFile>,
    /// What the resume needs of these two is held from the suspend on, so that it cannot fail to
    /// get it: the first to verify, or else the second to decode.
    surveyor: Option<Surveyor>,
    decoder: Option<Kernels>,
}

impl Transfer {
    /// Plans the copy of `ranges`, which are in address order and visible in `context`.
    pub fn new(
        driver: &'static Driver,
        (context, device): (Context, Device),
        ranges: &[Span],
        config: &Config,
        max_streams: usize,
        code: Option<Compiled>,
    ) -> Self {
        let (index, config) = (plan::tiles(ranges, config.chunk_size), config.clone());
        Self {
            driver,
            context,
            device,
            config,
            max_streams,
            code,
            index,
            zeroed: RangeSet::new(),
            id: ImageId::default(),
            file: None,
            surveyor: None,
            decoder: None,
        }
    }

    pub fn knowing(self, zeroed: RangeSet<Address>) -> Self {
        Self { zeroed, ..self }
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn image_id(&self) -> ImageId {
        self.file.as_ref().map_or(self.id, |file| file.origin.id)
    }

    /// Runs `work` in the context. If it fails, waits for what it has queued on the legacy stream,
    /// whose memory is about to go.
    fn on_the_gpu<T>(&self, work: impl FnOnce() -> Result<T, Cause>) -> Result<T, Cause> {
        let driver = self.driver;
        driver
            .in_context(self.context, || work().inspect_err(|_| _ = driver.finish(Stream::LEGACY)))
    }

    /// Pins the ring, and runs `beside` and one `copy` for each of `lanes` lanes at the same time.
    fn run(
        &self,
        ring: &mut HostBuffer,
        node: Option<usize>,
        lanes: usize,
        beside: impl Fn() -> Result<(), Cause> + Sync,
        copy: impl Fn(usize, &mut Lane) -> Result<(), Cause> + Sync,
    ) -> Result<(), Cause> {
        if ring.is_empty() {
            return beside();
        }
        let driver = self.driver;
        let cores = node.and_then(|node| placement::cores_on(node, lanes));
        let run_lane = |number, memory: &mut [u8]| {
            if let Some(cores) = &cores {
                let _ = rustix::thread::sched_setaffinity(None, cores);
            }
            driver.in_context(self.context, || {
                let mut lane = Lane::new(driver, memory)?;
                copy(number, &mut lane)?;
                Ok(lane.finish()?)
            })
        };
        let new_ring = |len| {
            HostBuffer::new(len, node)
                .map_err(|source| Cause::Host { what: "memory".into(), source })
        };
        driver.with_ring(ring, self.config.chunk_size, new_ring, |memories| {
            let lanes = memories.take(lanes).enumerate().map(Some);
            side_by_side(std::iter::once(None).chain(lanes).collect(), |job| match job {
                Some((number, memory)) => run_lane(number, memory),
                None => beside(),
            })
        })
    }
}
