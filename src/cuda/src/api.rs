//! Wrappers that return values, and pair the calls that belong together.

use crate::{
    Access, Address, AllocationProp, CallError, Code, Context, Device, DeviceAttribute, Driver,
    MemHandle, MemoryType, PointerAttribute, Span, Stream,
};
use crate::{Event, Pool, PoolAttribute, Resource, Uuid, table::DescriptorKind};
use std::{
    ffi::CStr,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

const EVENT_DISABLE_TIMING: u32 = 2;
const CAPTURE_MODE_RELAXED: u32 = 2;
const CONTEXT_SYNC_MEMOPS: u32 = 0x80;
const LIMIT_STACK_SIZE: u32 = 0;
const GRAPH_RESERVED_MEM_CURRENT: u32 = 2;

type Result<T> = std::result::Result<T, CallError>;

/// Runs a call that has one output parameter, and returns the output.
pub(crate) fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Makes a call, and repeats it once if it fails. That is enough where a failure only leaks an event, a
/// stream or the like. [`Driver::give_back`] is for what could stand in the way of a later cycle.
pub fn retry_once(mut call: impl FnMut() -> Result<()>) -> Result<()> {
    call().or_else(|_| call())
}

/// Devices and contexts.
impl Driver {
    /// The driver's own words for an error.
    pub fn describe(&self, code: Code) -> String {
        let mut text = std::ptr::null();
        match self.cuGetErrorString(code, &mut text) {
            // SAFETY: the driver has given one of its static C strings.
            Ok(()) if !text.is_null() => unsafe { CStr::from_ptr(text) }.to_string_lossy().into(),
            _ => code.to_string(),
        }
    }

    /// The visible devices.
    pub fn devices(&self) -> Result<impl Iterator<Item = Device>> {
        Ok((0..output(|count| self.cuDeviceGetCount(count))?).map(Device))
    }

    /// One of a device's attributes.
    pub fn attribute(&self, device: Device, attribute: DeviceAttribute) -> Result<i32> {
        output(|value| self.cuDeviceGetAttribute(value, attribute, device))
    }

    /// A device's PCI address, as sysfs spells it.
    pub fn pci_address(&self, device: Device) -> Result<String> {
        let mut text = [0; 32];
        // SAFETY: the driver writes at most 31 bytes.
        unsafe { self.cuDeviceGetPCIBusId(text.as_mut_ptr(), 31, device) }?;
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
    }

    /// Whether a device is a MIG instance, whose name ends like `MIG 1g.10gb`.
    pub fn is_mig(&self, device: Device) -> bool {
        let mut text = [0; 256];
        // SAFETY: the driver writes at most 255 bytes.
        let named = unsafe { self.cuDeviceGetName(text.as_mut_ptr(), 255, device) };
        named.is_ok() && String::from_utf8_lossy(&text).contains(" MIG ")
    }

    /// Whether a restore can move a process to other GPUs. That came with CUDA 13.0, in driver 580.
    pub fn takes_device_maps(&self) -> bool {
        !output(|version| self.cuDriverGetVersion(version)).is_ok_and(|version| version < 13000)
    }

    /// The GPU behind a device. A restore with a device map changes it.
    pub fn uuid(&self, device: Device) -> Result<Uuid> {
        output(|uuid| self.cuDeviceGetUuid_v2(uuid, device))
    }

    /// How many threads a device can run at once. A context has a stack for each.
    pub fn resident_threads(&self, device: Device) -> Result<usize> {
        let count = |attribute| self.attribute(device, attribute).map(|count| count as usize);
        Ok(count(DeviceAttribute::MULTIPROCESSOR_COUNT)?
            * count(DeviceAttribute::MAX_THREADS_PER_MULTIPROCESSOR)?)
    }

    /// The calling thread's context and its device.
    pub fn current(&self) -> Result<(Context, Device)> {
        let device = output(|device| self.cuCtxGetDevice(device))?;
        Ok((output(|context| self.cuCtxGetCurrent(context))?, device))
    }

    /// Retains a device's primary context, creating it if need be.
    pub fn retain_primary(&self, device: Device) -> Result<Context> {
        output(|context| self.cuDevicePrimaryCtxRetain(context, device))
    }

    /// Whether a device's primary context exists.
    pub fn primary_is_active(&self, device: Device) -> Result<bool> {
        Ok(output(|active| self.cuDevicePrimaryCtxGetState(device, &mut 0, active))? != 0)
    }

    /// A device's primary context, if it exists. It is not retained.
    pub fn active_primary(&self, device: Device) -> Result<Option<Context>> {
        if !self.primary_is_active(device)? {
            return Ok(None);
        }
        let context = self.retain_primary(device)?;
        self.give_back(Resource::PrimaryContext(device))?;
        Ok(Some(context))
    }

    /// Runs `work` with `context` current, and puts the thread's own context back.
    pub fn in_context<T, E: From<CallError>>(
        &self,
        context: Context,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        self.cuCtxPushCurrent_v2(context)?;
        let result = work();
        let popped = retry_once(|| self.cuCtxPopCurrent_v2(&mut Context::default()));
        result.and_then(|value| Ok(popped.map(|()| value)?))
    }

    /// Waits for all of a context's work. This ruins any capture that is open in it.
    pub fn synchronize(&self, context: Context) -> Result<()> {
        self.in_context(context, || self.cuCtxSynchronize())
    }

    /// Whether a capture, valid or invalidated, is open on `stream`.
    pub fn is_capturing(&self, stream: Stream) -> Result<bool> {
        Ok(output(|status| self.cuStreamIsCapturing(stream, status))? != 0)
    }
}

/// Streams, events and limits.
impl Driver {
    /// The context that a stream belongs to, and its device.
    pub fn stream_context(&self, stream: Stream) -> Result<(Context, Device)> {
        let context = output(|context| self.cuStreamGetCtx(stream, context))?;
        Ok((context, self.in_context(context, || output(|device| self.cuCtxGetDevice(device)))?))
    }

    /// A new event in the current context, without timing.
    pub fn event(&self) -> Result<Event> {
        output(|event| self.cuEventCreate(event, EVENT_DISABLE_TIMING))
    }

    /// Runs `work`, which may query events without ruining a capture on another stream.
    pub fn beside_captures<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut mode = CAPTURE_MODE_RELAXED;
        let exchanged = self.cuThreadExchangeStreamCaptureMode(&mut mode);
        let result = work();
        let _ = exchanged.and_then(|()| self.cuThreadExchangeStreamCaptureMode(&mut mode));
        result
    }

    /// The stack that each GPU thread of a context gets, in bytes.
    pub fn stack_size(&self, context: Context) -> Result<usize> {
        self.in_context(context, || output(|size| self.cuCtxGetLimit(size, LIMIT_STACK_SIZE)))
    }

    /// Changes [`Self::stack_size`].
    pub fn set_stack_size(&self, context: Context, size: usize) -> Result<()> {
        self.in_context(context, || self.cuCtxSetLimit(LIMIT_STACK_SIZE, size))
    }

    /// Makes every synchronous copy and memset of a context wait for its end.
    pub fn sync_memops(&self, context: Context) -> Result<()> {
        self.in_context(context, || {
            self.cuCtxSetFlags(output(|flags| self.cuCtxGetFlags(flags))? | CONTEXT_SYNC_MEMOPS)
        })
    }
}

/// Pools.
impl Driver {
    /// The pool that `cuMemAllocAsync` uses on a device.
    pub fn current_pool(&self, device: Device) -> Result<Pool> {
        output(|pool| self.cuDeviceGetMemPool(pool, device))
    }

    /// The pool that a device starts with.
    pub fn default_pool(&self, device: Device) -> Result<Pool> {
        output(|pool| self.cuDeviceGetDefaultMemPool(pool, device))
    }

    /// One of a pool's sizes.
    pub fn pool_bytes(&self, pool: Pool, attribute: PoolAttribute) -> Result<u64> {
        output(|value| self.cuMemPoolGetAttribute(pool, attribute, value))
    }

    /// The devices that may touch a pool's memory.
    pub fn pool_access(&self, pool: Pool) -> Result<Vec<Access>> {
        let access = |device: Device| {
            let location = device.into();
            let flags = output(|flags| self.cuMemPoolGetAccess(flags, pool, &location))?;
            Ok((flags != 0).then_some(Access { location, flags }))
        };
        self.devices()?.map(access).filter_map(Result::transpose).collect()
    }

    /// The memory that a device holds for the allocation nodes of graphs.
    pub fn graph_bytes(&self, device: Device) -> Result<u64> {
        output(|value| self.cuDeviceGetGraphMemAttribute(device, GRAPH_RESERVED_MEM_CURRENT, value))
    }
}

/// Memory.
impl Driver {
    /// Allocates the driver's own kind of device memory.
    pub fn allocate(&self, size: usize) -> Result<Address> {
        output(|address| self.cuMemAlloc_v2(address, size))
    }

    /// A device's memory, in bytes.
    pub fn capacity(&self, device: Device) -> Result<usize> {
        output(|size| self.cuDeviceTotalMem_v2(size, device))
    }

    /// The free bytes of a context's device, and those that any process uses.
    pub fn free_and_used(&self, context: Context) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        self.in_context(context, || self.cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok((free, total.saturating_sub(free)))
    }

    /// A new reference to the physical memory that is mapped at `address`.
    pub fn retain(&self, address: Address) -> Result<MemHandle> {
        output(|handle| self.cuMemRetainAllocationHandle(handle, address))
    }

    /// A descriptor for physical memory.
    pub fn export(&self, handle: MemHandle) -> Result<OwnedFd> {
        let exported =
            output(|fd| self.cuMemExportToShareableHandle(fd, handle, DescriptorKind::Posix, 0));
        // SAFETY: the driver has opened the descriptor for us.
        exported.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// The physical memory behind a descriptor from [`Self::export`].
    pub fn import(&self, descriptor: BorrowedFd) -> Result<MemHandle> {
        let descriptor = descriptor.as_raw_fd() as isize;
        output(|handle| {
            self.cuMemImportFromShareableHandle(handle, descriptor, DescriptorKind::Posix)
        })
    }

    /// Queues a copy between two devices' memory, which needs no peer access.
    pub fn copy_peer(
        &self,
        to: (Address, Context),
        from: (Address, Context),
        len: usize,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the driver refuses addresses that are not device memory.
        unsafe { self.cuMemcpyPeerAsync(to.0, to.1, from.0, from.1, len, stream) }
    }

    /// The unit in which such memory is created and mapped.
    pub fn granularity(&self, prop: &AllocationProp) -> Result<usize> {
        output(|size| self.cuMemGetAllocationGranularity(size, prop, 0))
    }

    /// Reserves addresses, with nothing behind them.
    pub fn reserve(&self, len: usize) -> Result<Span> {
        let address = output(|address| self.cuMemAddressReserve(address, len, 0, 0, 0))?;
        Ok(Span { address, len })
    }

    /// Creates physical memory.
    pub fn create(&self, size: usize, prop: &AllocationProp) -> Result<MemHandle> {
        output(|handle| self.cuMemCreate(handle, size, prop, 0))
    }

    /// Changes who may touch a mapped range.
    pub fn set_access(&self, span: Span, access: &[Access]) -> Result<()> {
        // SAFETY: the pointer and count describe a slice, which the driver only reads.
        unsafe { self.cuMemSetAccess(span.address, span.len, access.as_ptr(), access.len()) }
    }

    /// Whether `address` is device memory. Plain host memory is unknown to the driver.
    pub fn is_device_memory(&self, address: Address) -> bool {
        let mut kind = MemoryType::default();
        let value = (&raw mut kind).cast();
        // SAFETY: this attribute is a `CUmemorytype`.
        let known =
            unsafe { self.cuPointerGetAttribute(value, PointerAttribute::MEMORY_TYPE, address) };
        known.is_ok() && kind == MemoryType::DEVICE
    }

    /// Whether `address` is managed memory.
    pub fn is_managed(&self, address: Address) -> bool {
        let mut is_managed = 0u32;
        let value = (&raw mut is_managed).cast();
        // SAFETY: this attribute is a boolean of at most 32 bits.
        let known =
            unsafe { self.cuPointerGetAttribute(value, PointerAttribute::IS_MANAGED, address) };
        known.is_ok() && is_managed != 0
    }

    /// A plain copy to the device.
    pub fn write(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the driver has read the slice when the call returns.
        unsafe { self.cuMemcpyHtoD_v2(to, from.as_ptr(), from.len()) }
    }

    /// A plain copy from the device.
    pub fn read(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the driver has filled the slice when the call returns.
        unsafe { self.cuMemcpyDtoH_v2(to.as_mut_ptr(), from, to.len()) }
    }
}
