//! Launches the kernels. Every call needs the context in which they were loaded to be current.

use crate::{BATCH_JOBS, Batch, Compiled, Finding, Job, Pull};
use bytemuck::Zeroable;
use gpuckpt_cuda::{Address, CallError, Context, Driver, Function, Module, Span, Stream};

const THREADS: u32 = 512;
/// So many blocks of threads keep the link busy.
const PULL_BLOCKS: u32 = 32;

/// The kernels, loaded in one context for one size of tile.
pub struct Kernels {
    driver: &'static Driver,
    _module: Module,
    tile_size: usize,
    survey: Function,
    encode: Function,
    decode: Function,
    pull: Function,
}

impl Kernels {
    /// Loads them in the current context, which is `context`, and shows that `decode` can start.
    pub fn load(
        driver: &'static Driver,
        context: Context,
        code: &Compiled,
        tile_size: usize,
    ) -> Result<Self, CallError> {
        // SAFETY: it is a whole cubin, from our compiler or from the driver's.
        let module = unsafe { Module::load(driver, context, &code.0) }?;
        let (survey, encode) = (module.function(c"survey")?, module.function(c"encode")?);
        let (decode, pull) = (module.function(c"decode")?, module.function(c"pull")?);
        let kernels = Self { driver, _module: module, tile_size, survey, encode, decode, pull };
        kernels.launch(decode, &[], 0, 0, Stream::LEGACY)?;
        driver.finish(Stream::LEGACY).map(|()| kernels)
    }

    /// Queues a survey on the legacy stream, which writes a [`Finding`] for each job to `output`.
    pub fn survey(&self, jobs: &[Job], output: Address, key: Address) -> Result<(), CallError> {
        let outputs = (output..).step_by(BATCH_JOBS * size_of::<Finding>());
        (jobs.chunks(BATCH_JOBS).zip(outputs))
            .try_for_each(|(jobs, at)| self.launch(self.survey, jobs, at, key, Stream::LEGACY))
    }

    /// Queues the coding of the jobs into `output`. The word at `misfit` becomes 1 if a tile has so
    /// changed since its survey that its code has another length.
    pub fn encode(
        &self,
        jobs: &[Job],
        output: Address,
        misfit: Address,
        stream: Stream,
    ) -> Result<(), CallError> {
        jobs.chunks(BATCH_JOBS)
            .try_for_each(|jobs| self.launch(self.encode, jobs, output, misfit, stream))
    }

    /// Queues the decoding of the jobs. Their codes are in `codes`, as [`Self::encode`] lays them out
    /// and with a tile's length to spare, or else at the start of each tile.
    pub fn decode(
        &self,
        jobs: &[Job],
        codes: Option<Address>,
        stream: Stream,
    ) -> Result<(), CallError> {
        jobs.chunks(BATCH_JOBS)
            .try_for_each(|jobs| self.launch(self.decode, jobs, codes.unwrap_or(0), 0, stream))
    }

    /// Queues an upload of whole pages that uses no copy engine. `from` is pinned host memory, as the
    /// device sees it.
    pub fn pull(&self, from: Address, to: Span, stream: Stream) -> Result<(), CallError> {
        let pull = Pull { to: to.address, from, len: to.len as u64 };
        // SAFETY: the kernel takes one `Pull`, and writes only the device memory that it names.
        unsafe { self.driver.launch(self.pull, PULL_BLOCKS, THREADS, stream, &pull) }
    }

    /// Makes them work on tiles of another size.
    pub fn set_tile_size(&mut self, tile_size: usize) {
        self.tile_size = tile_size;
    }

    fn launch(
        &self,
        kernel: Function,
        jobs: &[Job],
        output: Address,
        key: Address,
        stream: Stream,
    ) -> Result<(), CallError> {
        let (tile_size, count) = (self.tile_size as u32, jobs.len() as u32);
        let mut batch = Batch { output, key, tile_size, count, ..Batch::zeroed() };
        batch.jobs[..jobs.len()].copy_from_slice(jobs);
        // SAFETY: each of these kernels takes one `Batch`, and touches only the device memory that it names.
        unsafe { self.driver.launch(kernel, count.max(1), THREADS, stream, &batch) }
    }
}
