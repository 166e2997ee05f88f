//! Stream-ordered pools, and the synchronises at which they release memory.

use super::Ptr;
use gpuckpt_cuda::{Address, Pool, PoolAttribute, PoolProps, Stream};
use gpuckpt_engine::Memory;

hooks! {
    fn allocate["cuMemAllocAsync"](call; address: Ptr<Address>, size: usize, stream: Stream) {
        call.allocating(address, |memory, by_driver| memory.allocate_on_stream(size, None, call.stream(stream), by_driver))
    }

    fn allocate_from["cuMemAllocFromPoolAsync"](call; address: Ptr<Address>, size: usize, pool: Pool, stream: Stream) {
        call.allocating(address, |memory, by_driver| memory.allocate_on_stream(size, Some(pool), call.stream(stream), by_driver))
    }

    fn create["cuMemPoolCreate"](call; pool: Ptr<Pool>, props: Ptr<PoolProps>) {
        super::capabilities::check_handle_types(props.get().map_or(0, |props| props.handle_types))?;
        call.with_memory(|memory| {
            memory.pool_created(call.output(pool)?, props.get()?);
            Ok(())
        })
    }

    fn destroy["cuMemPoolDestroy"](call; pool: Pool) {
        call.with_memory(|memory| memory.destroy_pool(pool, || call.real()))
    }

    fn trim["cuMemPoolTrimTo"](call; pool: Pool, keep: u64) {
        call.then(|memory| memory.trim_pool(pool, keep))
    }

    fn set_access["cuMemPoolSetAccess"](call; pool: Pool, list: usize, count: usize) {
        call.with_memory(|memory| call.real().and_then(|()| memory.pool_access_changed(pool)))
    }

    fn set_attribute["cuMemPoolSetAttribute"](call; pool: Pool, attribute: PoolAttribute, value: usize) {
        call.then(|memory| memory.pool_attribute_set(pool, attribute))
    }

    /// The attributes that we add to are the 64-bit ones.
    fn get_attribute["cuMemPoolGetAttribute"](call; pool: Pool, attribute: PoolAttribute, value: Ptr<u64>) {
        call.with_memory(|memory| {
            call.real()?;
            memory.pool_bytes(pool, attribute).map_or(Ok(()), |ours| value.set(value.get()? + ours))
        })
    }

    /// `cuCtxSynchronize` has no argument, and ignores this one.
    fn synchronize[
        "cuCtxSynchronize", "cuCtxSynchronize_v2", "cuEventSynchronize", "cuStreamSynchronize"
    ](call; handle: usize) {
        call.then(Memory::synchronized)
    }
}
