//! Handles, structures and constants with the driver's ABI.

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
    /// `CUmemGenericAllocationHandle`.
    MemHandle(u64);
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
    }

    impl DeviceAttribute {
        pub const TEXTURE_ALIGNMENT: Self = Self(14);
        pub const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: Self = Self(102);
    }

    impl PointerAttribute {
        pub const MEMORY_TYPE: Self = Self(2);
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
}

/// `CUmemLocation`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Location {
    /// `CUmemLocationType`.
    pub kind: u32,
    /// The device's ordinal, or the NUMA node.
    pub id: i32,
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
