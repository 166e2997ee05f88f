//! What a keeper holds between uploads: a context on each GPU, and the images, pinned.

use gpuckpt_codec::{Compiled, Kernels, MAX_TILE};
use gpuckpt_cuda::{
    CallError, Context, Device, Driver, HostMemory, Pins, Scratch, Uuid, retry_once,
};
use gpuckpt_image::SharedBuffer;
use parking_lot::{FairMutex, Mutex};
use std::sync::Arc;

/// One stream copies while another decodes and a third is given its next chunk.
pub(super) const STREAMS: usize = 3;
/// The link is 9% faster on copies of this size than on single tiles.
pub(super) const CHUNK: usize = 32 << 20;

/// The keeper's context and kernels on one GPU.
pub struct KeeperGpu {
    pub(super) driver: &'static Driver,
    pub(super) context: Context,
    pub(super) device: Device,
    /// The GPU.
    pub gpu: Uuid,
    /// Its NUMA node, where the machine has several.
    pub node: Option<usize>,
    /// The kernels, and a chunk of device memory for each stream. Uploads share one link, so they
    /// use these one after the other. `None` if the GPU cannot run the kernels.
    pub(super) decoder: Mutex<Option<(Kernels, Scratch)>>,
}

impl KeeperGpu {
    /// Takes all device memory that it will ever hold for itself.
    pub fn open(driver: &'static Driver, device: Device) -> Result<Self, CallError> {
        let (code, gpu) = (Compiled::for_device(driver, device)?, driver.uuid(device)?);
        let context = driver.retain_primary(device)?;
        let load = |code: Compiled| {
            let kernels = Kernels::load(driver, context, &code, MAX_TILE)?;
            Ok::<_, CallError>((
                kernels,
                Scratch::new(driver, context, STREAMS * CHUNK + MAX_TILE)?,
            ))
        };
        let decoder = driver
            .set_stack_size(context, 0)
            .and_then(|()| driver.in_context(context, || code.map(load).transpose()))
            .inspect_err(|_| _ = driver.cuDevicePrimaryCtxRelease_v2(device))?;
        let node = gpuckpt_transfer::node_of(driver, device);
        Ok(Self { driver, context, device, gpu, node, decoder: Mutex::new(decoder) })
    }

    /// The GPU's free memory.
    pub fn free_bytes(&self) -> Result<u64, CallError> {
        self.driver.free_and_used(self.context).map(|(free, _)| free as u64)
    }

    /// Fails if a fault has ended the context, which only a new process can mend.
    pub fn check(&self) -> Result<(), CallError> {
        self.driver.synchronize(self.context)
    }
}

/// An image that is pinned from its start, piece by piece, until it is dropped.
pub struct PinnedImage {
    keeper_gpu: &'static KeeperGpu,
    pins: FairMutex<Pins>,
    pub(super) bytes: Arc<dyn HostMemory>,
}

impl PinnedImage {
    /// Pins nothing yet.
    pub fn new(keeper_gpu: &'static KeeperGpu, bytes: impl HostMemory + 'static) -> Self {
        Self { keeper_gpu, pins: FairMutex::default(), bytes: Arc::new(bytes) }
    }

    /// Its size.
    pub fn len(&self) -> usize {
        self.bytes.as_raw().len()
    }

    /// How much is pinned.
    pub fn pinned_bytes(&self) -> usize {
        self.len().min(self.pins.lock().len() * SharedBuffer::PIECE)
    }

    /// Pins what is missing of the first `len` bytes, for as long as they are `wanted`.
    pub fn pin(&self, len: usize, wanted: impl Fn() -> bool) -> Result<(), CallError> {
        let KeeperGpu { driver, context, .. } = *self.keeper_gpu;
        loop {
            let mut pins = self.pins.lock();
            let start = pins.len() * SharedBuffer::PIECE;
            if start >= len.min(self.len()) || !wanted() {
                return Ok(());
            }
            let piece = start..self.len().min(start + SharedBuffer::PIECE);
            driver.in_context(context, || pins.pin(driver, context, self.bytes.clone(), piece))?;
        }
    }
}

impl Drop for PinnedImage {
    fn drop(&mut self) {
        let (pins, driver) = (self.pins.get_mut(), self.keeper_gpu.driver);
        while !pins.is_empty() {
            if let Err(error) = retry_once(|| pins.unpin_one(driver, |_| true)) {
                return tracing::warn!("an image stays pinned until the keeper ends: {error}");
            }
        }
    }
}
