//! Allocating and freeing.

use super::Ptr;
use gpuckpt_cuda::{Address, Stream};

hooks! {
    fn allocate["cuMemAlloc_v2"](call; address: Ptr<Address>, size: usize) {
        if address.is_null() {
            return call.real();
        }
        call.with_memory(|memory| {
            address.set(memory.allocate(size, || call.real().and_then(|()| address.get()))?)
        })
    }

    fn allocate_pitched["cuMemAllocPitch_v2"](
        call; address: Ptr<Address>, pitch: Ptr<usize>, width: usize, height: usize, element: u32
    ) {
        if address.is_null() || pitch.is_null() || !matches!(element, 4 | 8 | 16) {
            return call.real();
        }
        call.with_memory(|memory| {
            let Some(row) = memory.pitch(width) else { return call.real() };
            pitch.set(row)?;
            let by_driver = || call.real().and_then(|()| address.get());
            address.set(memory.allocate(row.saturating_mul(height), by_driver)?)
        })
    }

    fn free["cuMemFree_v2"](call; address: Address) {
        call.with_memory(|memory| memory.free(address, || call.real()))
    }

    fn free_async["cuMemFreeAsync"](call; address: Address, stream: Stream) {
        call.with_memory(|memory| memory.free_on_stream(address, call.stream(stream), || call.real()))
    }
}
