//! Handles, structures and constants with the driver's ABI.

use std::ops::Range;

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub const HANDLE_TYPE_DESCRIPTOR: u32 = 1;
/// `CU_MEM_HANDLE_TYPE_FABRIC`.
pub const HANDLE_TYPE_FABRIC: u32 = 8;

/// `CUdeviceptr`.
pub type Address = u64;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        pub struct $name(pub $inner);
    )*};
}

handles! {
    /// `CUdevice`: the ordinal among the visible devices.
    Device(i32);
    /// `CUcontext`.
    Context(usize);
    /// `CUstream`.
    Stream(usize);
    /// `CUevent`.
    Event(usize);
    /// `CUfunction`.
    Function(usize);
    /// `CUmemGenericAllocationHandle`.
    MemHandle(u64);
    /// `CUmemoryPool`.
    Pool(usize);
    /// `CUmemPool_attribute`.
    PoolAttribute(u32);
    /// `CUprocessState`.
    ProcessState(u32);
    /// `CUdevice_attribute`.
    DeviceAttribute(u32);
    /// `CUpointer_attribute`.
    PointerAttribute(u32);
    /// `CUmemorytype`.
    MemoryType(u32);
}

#[expect(missing_docs, reason = "named as in cuda.h")]
mod constants {
    use super::*;

    impl Stream {
        pub const NULL: Self = Self(0);
        pub const LEGACY: Self = Self(1);
        pub const PER_THREAD: Self = Self(2);
    }

    impl ProcessState {
        pub const RUNNING: Self = Self(0);
        pub const LOCKED: Self = Self(1);
        pub const CHECKPOINTED: Self = Self(2);
        pub const FAILED: Self = Self(3);
        pub const CHECKPOINTING: Self = Self(4);
        pub const RESTORING: Self = Self(5);
    }

    impl DeviceAttribute {
        pub const TEXTURE_ALIGNMENT: Self = Self(14);
        pub const MULTIPROCESSOR_COUNT: Self = Self(16);
        pub const MAX_THREADS_PER_MULTIPROCESSOR: Self = Self(39);
        pub const COMPUTE_CAPABILITY_MAJOR: Self = Self(75);
        pub const COMPUTE_CAPABILITY_MINOR: Self = Self(76);
        pub const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: Self = Self(102);
        pub const HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: Self = Self(103);
        pub const GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: Self = Self(110);
        pub const MEMPOOL_SUPPORTED_HANDLE_TYPES: Self = Self(119);
        pub const HANDLE_TYPE_FABRIC_SUPPORTED: Self = Self(128);
        pub const MULTICAST_SUPPORTED: Self = Self(132);
        pub const MPS_ENABLED: Self = Self(133);
        pub const MEM_DECOMPRESS_ALGORITHM_MASK: Self = Self(136);
    }

    impl PointerAttribute {
        pub const CONTEXT: Self = Self(1);
        pub const MEMORY_TYPE: Self = Self(2);
        pub const HOST_POINTER: Self = Self(4);
        pub const SYNC_MEMOPS: Self = Self(6);
        pub const BUFFER_ID: Self = Self(7);
        pub const IS_MANAGED: Self = Self(8);
        pub const IS_LEGACY_CUDA_IPC_CAPABLE: Self = Self(10);
        pub const RANGE_START_ADDR: Self = Self(11);
        pub const RANGE_SIZE: Self = Self(12);
        pub const ALLOWED_HANDLE_TYPES: Self = Self(14);
        pub const IS_GPU_DIRECT_RDMA_CAPABLE: Self = Self(15);
        pub const MEMPOOL_HANDLE: Self = Self(17);
        pub const IS_HW_DECOMPRESS_CAPABLE: Self = Self(21);
    }

    impl PoolAttribute {
        pub const RELEASE_THRESHOLD: Self = Self(4);
        pub const RESERVED_MEM_CURRENT: Self = Self(5);
        pub const RESERVED_MEM_HIGH: Self = Self(6);
        pub const USED_MEM_CURRENT: Self = Self(7);
        pub const USED_MEM_HIGH: Self = Self(8);
    }

    impl MemoryType {
        pub const HOST: Self = Self(1);
        pub const DEVICE: Self = Self(2);
        pub const UNIFIED: Self = Self(4);
    }
}

/// A range of device addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    /// The first byte.
    pub address: Address,
    /// How many bytes.
    pub len: usize,
}

impl Span {
    /// One past the last byte.
    pub fn end(self) -> Address {
        self.address.saturating_add(self.len as u64)
    }

    /// The same addresses as a range.
    pub fn range(self) -> Range<Address> {
        self.address..self.end()
    }
}

impl From<Range<Address>> for Span {
    fn from(range: Range<Address>) -> Self {
        Self { address: range.start, len: range.end.saturating_sub(range.start) as usize }
    }
}

/// `CUmemLocation`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Location {
    /// `CUmemLocationType`.
    pub kind: u32,
    /// The device's ordinal, or the NUMA node.
    pub id: i32,
}

impl Location {
    /// The device, unless this is a place on the host.
    pub fn device(self) -> Option<Device> {
        (self.kind == 1).then_some(Device(self.id))
    }
}

impl From<Device> for Location {
    fn from(device: Device) -> Self {
        Self { kind: 1, id: device.0 }
    }
}

/// `CUmemAllocationProp`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct AllocationProp {
    /// `CUmemAllocationType`.
    pub kind: u32,
    /// The `CUmemAllocationHandleType` bits that it can be exported as.
    pub handle_types: u32,
    /// Where the memory lies.
    pub location: Location,
    /// Null on Linux.
    pub win32_metadata: usize,
    /// `CUmemAllocationCompType`.
    pub compression: u8,
    /// Whether GPUDirect RDMA may use it.
    pub rdma_capable: u8,
    /// `CU_MEM_CREATE_USAGE_*` bits.
    pub usage: u16,
    /// Zero.
    pub reserved: [u8; 4],
}

impl AllocationProp {
    /// Ordinary memory on `device`.
    pub fn on(device: Device) -> Self {
        Self { kind: 1, location: device.into(), ..Self::default() }
    }
}

/// `CUmemPoolProps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct PoolProps {
    /// `CUmemAllocationType`.
    pub kind: u32,
    /// The `CUmemAllocationHandleType` bits that it can be exported as.
    pub handle_types: u32,
    /// Where the memory lies.
    pub location: Location,
    /// A size limit, a usage and so on. All zeros is the default.
    pub options: [u64; 9],
}

/// `CUmemAccessDesc`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Access {
    /// Who gets the access.
    pub location: Location,
    /// `CUmemAccess_flags`.
    pub flags: u32,
}

impl Access {
    /// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
    pub const READ_WRITE: u32 = 3;

    /// Full access for `device`.
    pub fn read_write(device: Device) -> Self {
        Self { location: device.into(), flags: Self::READ_WRITE }
    }
}

/// The 64 bytes of arguments that each `cuCheckpointProcess*` action takes. All zeros is the
/// default. For a lock, the first word is the timeout in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct CheckpointArgs(pub [u32; 16]);

/// `CUcheckpointRestoreArgs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct RestoreArgs {
    /// The address of an array of [`GpuPair`].
    pub pairs: usize,
    /// Its length.
    pub count: u32,
    /// Zero.
    pub reserved: [u32; 13],
}

/// `CUcheckpointGpuPair`: the GPU that a process left, and the one that it comes back on.
pub type GpuPair = [Uuid; 2];

/// `CUuuid`. Its text is the one that `nvidia-smi` gives a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Uuid(pub [u8; 16]);

impl Uuid {
    /// Reads a device map that names each GPU by its UUID.
    pub fn pairs(device_map: &[[String; 2]]) -> Option<Vec<GpuPair>> {
        device_map.iter().map(|[old, new]| Some([Self::parse(old)?, Self::parse(new)?])).collect()
    }

    /// The GPU that a device map puts in its place.
    pub fn moved_by(self, device_map: &[GpuPair]) -> Self {
        device_map.iter().find(|[old, _]| *old == self).map_or(self, |&[_, new]| new)
    }

    /// Reads the text.
    pub fn parse(text: &str) -> Option<Self> {
        uuid::Uuid::try_parse(text.strip_prefix("GPU-")?).ok().map(|uuid| Self(uuid.into_bytes()))
    }
}

impl std::fmt::Display for Uuid {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU-{}", uuid::Uuid::from_bytes(self.0))
    }
}
