//! Virtual memory management: every function that takes or gives a handle.

use super::{
    Call, Ptr,
    capabilities::{check_handle_types, check_multicast},
};
use crate::{
    agent::{descriptors, ownership},
    runtime,
};
use gpuckpt_cuda::{
    Access, Address, AllocationProp, Code, CuResult, Device, HANDLE_TYPE_DESCRIPTOR,
    HANDLE_TYPE_FABRIC, MemHandle, Span,
};
use gpuckpt_engine::{Foreign, Reason};
use std::os::fd::RawFd;

hooks! {
    fn create["cuMemCreate"](call; handle: Ptr<MemHandle>, size: usize, prop: Ptr<AllocationProp>, flags: u64) {
        let Ok(prop) = prop.get() else { return call.real() };
        check_handle_types(prop.handle_types)?;
        call.with_memory(|memory| handle.set(memory.create_handle(size, prop, || call.output(handle))?))
    }

    fn release["cuMemRelease"](call; handle: MemHandle) {
        call.with_memory(|memory| memory.release_handle(handle))
    }

    fn retain["cuMemRetainAllocationHandle"](call; handle: Ptr<MemHandle>, address: Address) {
        call.with_memory(|memory| handle.set(memory.retain_handle(address, || call.output(handle))?))
    }

    fn map["cuMemMap"](call; address: Address, len: usize, offset: usize, handle: MemHandle, flags: u64) {
        let map = |real| (call.function)(address, len, offset, real, flags);
        call.with_memory(|memory| memory.map_handle(Span { address, len }, offset, handle, map))
    }

    fn unmap["cuMemUnmap"](call; address: Address, len: usize) {
        call.with_memory(|memory| memory.unmap_range(Span { address, len }, || call.real()))
    }

    fn set_access["cuMemSetAccess"](call; address: Address, len: usize, list: Ptr<Access>, count: usize) {
        // SAFETY: the list has `count` elements.
        let set = || call.real().and_then(|()| unsafe { list.all(count) });
        call.with_memory(|memory| memory.set_access(Span { address, len }, set))
    }

    fn free_addresses["cuMemAddressFree"](call; address: Address, len: usize) {
        call.with_memory(|memory| memory.check_not_served(Span { address, len }).and_then(|()| call.real()))
    }

    fn properties["cuMemGetAllocationPropertiesFromHandle"](call; prop: Ptr<AllocationProp>, handle: MemHandle) {
        call.with_memory(|memory| {
            (call.function)(prop, memory.real_handle(handle)?)?;
            let Some(Foreign { prop: asked, .. }) = memory.foreign_behind(handle) else { return Ok(()) };
            let (handle_types, rdma_capable) = (asked.handle_types, asked.rdma_capable);
            prop.set(AllocationProp { handle_types, rdma_capable, ..prop.get()? })
        })
    }

    fn export["cuMemExportToShareableHandle"](call; shareable: Ptr<RawFd>, handle: MemHandle, kind: u32, flags: u64) {
        let export = |real| (call.function)(shareable, real, kind, flags);
        if kind == HANDLE_TYPE_FABRIC {
            return pinning(&call, handle, Reason::Fabric, export);
        }
        ownership::of_handle(handle)?;
        call.with_memory(|memory| {
            let descriptor = export(memory.real_handle(handle)?).and_then(|()| shareable.get())?;
            memory.handle_exported(handle, |name| descriptors::mark(descriptor, name).is_ok());
            Ok(())
        })
    }

    fn import["cuMemImportFromShareableHandle"](call; handle: Ptr<MemHandle>, shareable: usize, kind: u32) {
        let is_descriptor = kind == HANDLE_TYPE_DESCRIPTOR && !handle.is_null();
        let name = is_descriptor.then(|| descriptors::name(shareable as RawFd)).flatten();
        match name.and_then(|name| runtime::get()?.memory.import_handle(name)) {
            Some(borrowed) => handle.set(borrowed?),
            None => adopting(&call, handle, if kind == HANDLE_TYPE_FABRIC { Reason::Fabric } else { Reason::Imported }),
        }
    }

    fn export_range["cuMemGetHandleForAddressRange"](call; shareable: usize, address: Address, len: usize, kind: u32, flags: u64) {
        pinning_range(&call, Span { address, len }, Reason::DmaBuf)
    }

    fn map_array["cuMemMapArrayAsync"](call; list: Ptr<ArrayMapInfo>, count: u32, stream: usize) {
        // SAFETY: the list has `count` elements.
        let Ok(list) = (unsafe { list.all(count as usize) }) else { return call.real() };
        let mapped = || list.iter().filter(|info| info.operation == MAP).map(|info| info.handle);
        mapped().try_for_each(ownership::of_handle)?;
        call.with_memory(|memory| {
            let translate = |info: &ArrayMapInfo| match info.operation {
                MAP => Ok(ArrayMapInfo { handle: memory.real_handle(info.handle)?, ..*info }),
                _ => Ok(*info),
            };
            let mut translated = list.iter().map(translate).collect::<Result<Vec<_>, Code>>()?;
            // SAFETY: the vector has `count` elements, and outlives the call.
            (call.function)(unsafe { Ptr::new(translated.as_mut_ptr()) }, count, stream)?;
            mapped().for_each(|handle| memory.pin_handle(handle, Reason::Array));
            Ok(())
        })
    }

    fn create_multicast["cuMulticastCreate"](call; handle: Ptr<MemHandle>, prop: usize) {
        check_multicast()?;
        adopting(&call, handle, Reason::Multicast)
    }

    /// This is how an imported handle shows that it is a multicast object.
    fn join_multicast["cuMulticastAddDevice"](call; object: MemHandle, device: Device) {
        pinning(&call, object, Reason::Multicast, |_| call.real())
    }

    fn bind_multicast["cuMulticastBindMem"](
        call; object: MemHandle, at: usize, handle: MemHandle, offset: usize, len: usize, flags: u64
    ) {
        pinning(&call, handle, Reason::Multicast, |real| (call.function)(object, at, real, offset, len, flags))
    }

    /// An endpoint's id takes the place of the multicast object.
    fn bind_on_device["cuMulticastBindMem_v2", "cuLogicalEndpointBindMem"](
        call; object: u64, device: Device, at: usize, handle: MemHandle, offset: usize, len: usize, flags: u64
    ) {
        pinning(&call, handle, Reason::Multicast, |real| (call.function)(object, device, at, real, offset, len, flags))
    }

    fn bind_range["cuMulticastBindAddr"](call; object: MemHandle, at: usize, address: Address, len: usize, flags: u64) {
        pinning_range(&call, Span { address, len }, Reason::Multicast)
    }

    fn bind_range_on_device["cuMulticastBindAddr_v2", "cuLogicalEndpointBindAddr"](
        call; object: u64, device: Device, at: usize, address: Address, len: usize, flags: u64
    ) {
        pinning_range(&call, Span { address, len }, Reason::Multicast)
    }
}

/// `CU_MEM_OPERATION_TYPE_MAP`.
const MAP: u32 = 1;

/// `CUarrayMapInfo`.
#[derive(Clone, Copy)]
#[repr(C)]
struct ArrayMapInfo {
    region: [u64; 7],
    operation: u32,
    handle_type: u32,
    handle: MemHandle,
    rest: [u64; 3],
}

/// Makes a call after which something else holds the handle's memory.
fn pinning<R>(
    call: &Call<impl Fn() -> CuResult, R>,
    handle: MemHandle,
    reason: Reason,
    with_real: impl FnOnce(MemHandle) -> CuResult,
) -> CuResult {
    ownership::of_handle(handle)?;
    call.with_memory(|memory| {
        with_real(memory.real_handle(handle)?).map(|()| memory.pin_handle(handle, reason))
    })
}

/// The same for the memory in a range.
pub(super) fn pinning_range<R>(
    call: &Call<impl Fn() -> CuResult, R>,
    span: Span,
    reason: Reason,
) -> CuResult {
    ownership::of_range(span)?;
    call.then(|memory| memory.pin_range(span, reason))
}

fn adopting<R>(
    call: &Call<impl Fn() -> CuResult, R>,
    handle: Ptr<MemHandle>,
    reason: Reason,
) -> CuResult {
    call.with_memory(|memory| call.output(handle).map(|handle| memory.adopt_handle(handle, reason)))
}
