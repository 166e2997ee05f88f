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
        call.allocating(address, |memory, by_driver| by_driver().inspect(|&address| memory.allocated_managed(address, size)))
    }

    fn free["cuMemFree_v2"](call; address: Address) {
        call.with_memory(|memory| memory.free(address, || call.real()))
    }

    fn free_async["cuMemFreeAsync"](call; address: Address, stream: Stream) {
        call.with_memory(|memory| memory.free_on_stream(address, call.stream(stream), || call.real()))
    }
}
