//! The table of real entry points. Calls through it bypass every hook.

use crate::{
    Access, Address, AllocationProp, CallError, CheckpointArgs, Code, Context, CuResult, Device,
    DeviceAttribute, Event, Function, Location, MemHandle, PointerAttribute, Pool, PoolAttribute,
    ProcessState, RestoreArgs, Stream, Uuid,
};
use std::ffi::{CStr, c_char, c_void};

/// The driver's soname.
pub const LIBRARY: &str = "libcuda.so.1";

/// The one handle type for which export and import take an integer and no structure.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum DescriptorKind {
    Posix = crate::HANDLE_TYPE_DESCRIPTOR,
}

/// Declares the table. An entry is `safe` if its types alone keep the driver inside host memory
/// that it may touch. One that the driver lacks returns `NOT_SUPPORTED`.
macro_rules! entry_points {
    (
        safe { $($name:ident($($arg:ident: $ty:ty),*);)* }
        unsafe { $($raw:ident($($raw_arg:ident: $raw_ty:ty),*);)* }
    ) => {
        /// The loaded driver.
        #[expect(non_snake_case, reason = "named as in cuda.h")]
        pub struct Driver {
            pub(crate) leftovers: crate::leftovers::Leftovers,
            $($name: Option<unsafe extern "C" fn($($ty),*) -> CuResult>,)*
            $($raw: Option<unsafe extern "C" fn($($raw_ty),*) -> CuResult>,)*
        }

        #[expect(non_snake_case, clippy::too_many_arguments, reason = "as in cuda.h")]
        impl Driver {
            /// Fills the table through `lookup`, which returns null for a missing name.
            ///
            /// # Safety
            /// Each address must be that function of a CUDA driver that stays loaded.
            #[expect(clippy::missing_transmute_annotations, reason = "the fields give the types")]
            pub unsafe fn from_lookup(lookup: impl Fn(&CStr) -> *mut c_void) -> Self {
                let find = |name: &str| {
                    CStr::from_bytes_with_nul(name.as_bytes()).map_or(std::ptr::null_mut(), &lookup)
                };
                // SAFETY: the caller vouches for the signatures, and null becomes `None`.
                unsafe {
                    Self {
                        leftovers: Default::default(),
                        $($name: std::mem::transmute(find(concat!(stringify!($name), "\0"))),)*
                        $($raw: std::mem::transmute(find(concat!(stringify!($raw), "\0"))),)*
                    }
                }
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`.")]
                pub fn $name(&self, $($arg: $ty),*) -> Result<(), CallError> {
                    // SAFETY: host memory is passed only by reference, and is not kept.
                    checked(stringify!($name), self.$name.map(|f| unsafe { f($($arg),*) }))
                }
            )*

            $(
                #[doc = concat!("Calls `", stringify!($raw), "`.")]
                ///
                /// # Safety
                /// Host pointers must be valid for as long as the driver uses them.
                pub unsafe fn $raw(&self, $($raw_arg: $raw_ty),*) -> Result<(), CallError> {
                    // SAFETY: the caller vouches for the pointers.
                    checked(stringify!($raw), self.$raw.map(|f| unsafe { f($($raw_arg),*) }))
                }
            )*
        }
    };
}

fn checked(call: &'static str, result: Option<CuResult>) -> Result<(), CallError> {
    result.unwrap_or(Err(Code::NOT_SUPPORTED)).map_err(|code| CallError { call, code })
}

entry_points! {
    safe {
        cuInit(flags: u32);
        cuDriverGetVersion(version: &mut i32);
        cuGetErrorString(code: Code, text: &mut *const c_char);
        cuDeviceGetCount(count: &mut i32);
        cuDeviceGetAttribute(value: &mut i32, attribute: DeviceAttribute, device: Device);
        cuDevicePrimaryCtxGetState(device: Device, flags: &mut u32, active: &mut i32);
        cuDevicePrimaryCtxRetain(context: &mut Context, device: Device);
        cuDevicePrimaryCtxRelease_v2(device: Device);
        cuCtxCreate_v2(context: &mut Context, flags: u32, device: Device);
        cuCtxDestroy_v2(context: Context);
        cuCtxGetCurrent(context: &mut Context);
        cuCtxGetDevice(device: &mut Device);
        cuCtxSetCurrent(context: Context);
        cuCtxPushCurrent_v2(context: Context);
        cuCtxPopCurrent_v2(context: &mut Context);
        cuCtxSynchronize();
        cuCtxRecordEvent(context: Context, event: Event);
        cuCtxGetFlags(flags: &mut u32);
        cuCtxSetFlags(flags: u32);
        cuCtxGetLimit(value: &mut usize, limit: u32);
        cuCtxSetLimit(limit: u32, value: usize);
        cuDeviceTotalMem_v2(size: &mut usize, device: Device);
        cuDeviceGetUuid_v2(uuid: &mut Uuid, device: Device);
        cuMemGetInfo_v2(free: &mut usize, total: &mut usize);
        cuDeviceGetMemPool(pool: &mut Pool, device: Device);
        cuDeviceGetDefaultMemPool(pool: &mut Pool, device: Device);
        cuDeviceGetGraphMemAttribute(device: Device, attribute: u32, value: &mut u64);
        cuMemPoolGetAttribute(pool: Pool, attribute: PoolAttribute, value: &mut u64);
        cuMemPoolGetAccess(flags: &mut u32, pool: Pool, location: &Location);
        cuMemRetainAllocationHandle(handle: &mut MemHandle, address: Address);
        cuMemImportFromShareableHandle(handle: &mut MemHandle, descriptor: isize, kind: DescriptorKind);
        cuMemExportToShareableHandle(descriptor: &mut i32, handle: MemHandle, kind: DescriptorKind, flags: u64);
        cuThreadExchangeStreamCaptureMode(mode: &mut u32);
        cuStreamGetCtx(stream: Stream, context: &mut Context);
        cuStreamWaitEvent(stream: Stream, event: Event, flags: u32);
        cuEventQuery(event: Event);
        cuCheckpointProcessGetRestoreThreadId(pid: i32, thread: &mut i32);
        cuMemAlloc_v2(address: &mut Address, size: usize);
        cuMemFree_v2(address: Address);
        cuMemGetAllocationGranularity(size: &mut usize, prop: &AllocationProp, option: u32);
        cuMemAddressReserve(address: &mut Address, size: usize, align: usize, hint: Address, flags: u64);
        cuMemAddressFree(address: Address, size: usize);
        cuMemCreate(handle: &mut MemHandle, size: usize, prop: &AllocationProp, flags: u64);
        cuMemRelease(handle: MemHandle);
        cuMemMap(address: Address, size: usize, offset: usize, handle: MemHandle, flags: u64);
        cuMemUnmap(address: Address, size: usize);
        cuMemsetD8Async(address: Address, byte: u8, count: usize, stream: Stream);
        cuMemsetD32Async(address: Address, word: u32, count: usize, stream: Stream);
        cuModuleUnload(module: usize);
        cuLinkComplete(link: usize, code: &mut *const u8, size: &mut usize);
        cuLinkDestroy(link: usize);
        cuStreamCreate(stream: &mut Stream, flags: u32);
        cuStreamDestroy_v2(stream: Stream);
        cuStreamSynchronize(stream: Stream);
        cuStreamIsCapturing(stream: Stream, status: &mut u32);
        cuEventCreate(event: &mut Event, flags: u32);
        cuEventDestroy_v2(event: Event);
        cuEventRecord(event: Event, stream: Stream);
        cuEventSynchronize(event: Event);
        cuCheckpointProcessGetState(pid: i32, state: &mut ProcessState);
        cuCheckpointProcessLock(pid: i32, args: &CheckpointArgs);
        cuCheckpointProcessUnlock(pid: i32, args: &CheckpointArgs);
    }
    unsafe {
        cuDeviceGetName(text: *mut u8, len: i32, device: Device);
        cuDeviceGetPCIBusId(text: *mut u8, len: i32, device: Device);
        cuMemSetAccess(address: Address, size: usize, access: *const Access, count: usize);
        cuMemHostRegister_v2(host: *mut u8, size: usize, flags: u32);
        cuMemHostUnregister(host: *mut u8);
        cuMemHostGetDevicePointer_v2(address: &mut Address, host: *const u8, flags: u32);
        cuMemcpyHtoD_v2(to: Address, from: *const u8, size: usize);
        cuMemcpyDtoH_v2(to: *mut u8, from: Address, size: usize);
        cuMemcpyHtoDAsync_v2(to: Address, from: *const u8, size: usize, stream: Stream);
        cuMemcpyDtoHAsync_v2(to: *mut u8, from: Address, size: usize, stream: Stream);
        cuMemcpyPeerAsync(to: Address, to_context: Context, from: Address, from_context: Context, size: usize, stream: Stream);
        cuModuleLoadData(module: &mut usize, code: *const u8);
        cuModuleGetFunction(function: &mut Function, module: usize, name: *const c_char);
        cuLinkCreate_v2(count: u32, options: *const u32, values: *const usize, link: &mut usize);
        cuLinkAddData_v2(link: usize, kind: u32, data: *const c_char, size: usize, name: *const c_char, count: u32, options: *const u32, values: *const usize);
        cuLaunchKernel(kernel: Function, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32, stream: Stream, parameters: *const *const c_void, extra: usize);
        cuPointerGetAttribute(value: *mut c_void, attribute: PointerAttribute, address: Address);
        cuCheckpointProcessCheckpoint(pid: i32, args: &CheckpointArgs);
        cuCheckpointProcessRestore(pid: i32, args: &RestoreArgs);
    }
}

impl Driver {
    /// Loads the driver for the life of the process.
    pub fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the driver's initialisers have no preconditions.
        let library = std::mem::ManuallyDrop::new(unsafe { libloading::Library::new(LIBRARY) }?);
        let lookup = |name: &CStr| {
            // SAFETY: the symbol is only read as an address.
            let symbol = unsafe { library.get::<*mut c_void>(name.to_bytes_with_nul()) };
            symbol.map_or(std::ptr::null_mut(), |symbol| *symbol)
        };
        // SAFETY: the addresses come from the driver, which is never closed.
        Ok(unsafe { Self::from_lookup(lookup) })
    }

    /// Whether the driver can checkpoint a process. All six calls came with CUDA 12.8, in driver 570.
    pub fn can_checkpoint(&self) -> bool {
        self.cuCheckpointProcessCheckpoint.is_some()
    }
}
