//! Allocating and freeing.

use super::Ptr;
use gpuckpt_cuda::{Address, Stream};

hooks! {
    fn allocate["cuMemAlloc_v2"](call; address: Ptr<Address>, size: usize) {
        call.allocating(address, |memory, by_driver| memory.allocate(size, by_driver))
    }

    fn allocate_pitched["cuMemAllocPitch_v2"](
        call; address: Ptr<Address>, pitch: Ptr<usize>, width: usize, height: usize, element: u32
    ) {
        call.allocating(address, |memory, by_driver| match memory.pitch(width) {
            Some(row) if matches!(element, 4 | 8 | 16) && pitch.set(row).is_ok() => {
                memory.allocate(row.saturating_mul(height), by_driver)
            }
            _ => by_driver(),
        })
    }

    fn allocate_managed["cuMemAllocManaged"](call; address: Ptr<Address>, size: usize, flags: u32) {
        call.allocating(address, |memory, by_driver| {
            memory.taking_room_here(by_driver).inspect(|&address| memory.allocated_managed(address, size))
        })
    }

    fn find_variable[
        "cuLibraryGetGlobal", "cuLibraryGetManaged", "cuModuleGetGlobal_v2"
    ](call; address: Ptr<Address>, size: usize, owner: usize, name: usize) {
        call.then(|memory| address.get().into_iter().for_each(|address| memory.variable_found(address)))
    }

    /// These take device memory that only the driver knows of. The widest has five arguments.
    fn take_room[
        "cuArray3DCreate_v2", "cuArrayCreate_v2", "cuCtxSetLimit", "cuGraphInstantiateWithFlags",
        "cuGraphInstantiateWithParams", "cuGraphInstantiate_v2", "cuGraphUpload", "cuMipmappedArrayCreate"
    ](call; a: usize, b: usize, c: usize, d: usize, e: usize) {
        call.with_memory(|memory| memory.taking_room_here(|| call.real()))
    }

    /// A module takes little room, and compiling it can take minutes. So it waits for a resume, and no
    /// resume waits for it.
    fn load_module[
        "cuModuleLoad", "cuModuleLoadData", "cuModuleLoadDataEx", "cuModuleLoadFatBinary"
    ](call; a: usize, b: usize, c: usize, d: usize, e: usize) {
        call.with_memory(|memory| memory.taking_room_here(|| Ok(())).and_then(|()| call.real()))
    }

    fn memory_info["cuMemGetInfo_v2"](call; free: Ptr<usize>, total: Ptr<usize>) {
        call.with_memory(|memory| {
            memory.measure_ceiling()?;
            call.real()?;
            // Either output may be null.
            free.get().map_or(Ok(()), |real| free.set(memory.shown_free_bytes_here(real)))
        })
    }

    fn free["cuMemFree_v2"](call; address: Address) {
        call.with_memory(|memory| memory.free(address, || call.real()))
    }

    fn free_async["cuMemFreeAsync"](call; address: Address, stream: Stream) {
        call.with_memory(|memory| memory.free_on_stream(address, call.stream(stream), || call.real()))
    }
}
