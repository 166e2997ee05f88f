//! Stream-ordered pools. They cache nothing, so reserved memory is used memory.

use crate::{
    Host, Out, ensure,
    memory::{Owner, WRITE},
    put,
    world::{DEVICES, World, check_device, world},
};
use gpuckpt_cuda::{
    Access, Address, Code, Device, Location, Pool, PoolAttribute, PoolProps, Stream,
};

pub struct PoolState {
    device: Device,
    access: [u32; DEVICES as usize],
    threshold: u64,
    pub used: u64,
    peak: u64,
    is_managed: bool,
}

impl PoolState {
    fn on(device: Device) -> Self {
        Self {
            device,
            access: crate::memory::only(device),
            threshold: 0,
            used: 0,
            peak: 0,
            is_managed: false,
        }
    }
}

impl World {
    fn pool(&mut self, pool: Pool) -> Result<&mut PoolState, Code> {
        self.pools.get_mut(&pool).ok_or(Code::INVALID_VALUE)
    }

    fn default_pool(&mut self, device: Device) -> Result<Pool, Code> {
        check_device(device)?;
        let pool = Pool(0x200 + device.0 as usize);
        self.pools.entry(pool).or_insert(PoolState::on(device));
        Ok(pool)
    }

    fn current_pool(&mut self, device: Device) -> Result<Pool, Code> {
        self.current_pools.get(&device).copied().map_or_else(|| self.default_pool(device), Ok)
    }

    fn allocate_from(&mut self, pool: Pool, size: usize, stream: Stream) -> Result<Address, Code> {
        let captured = self.stream(stream)?.capture.is_some();
        let &mut PoolState { device, access, is_managed, .. } = self.pool(pool)?;
        if size == 0 {
            return Ok(0);
        }
        let address = self.allocate_for(
            if captured { Owner::Graph } else { Owner::Pool(pool) },
            size,
            device,
            access,
        )?;
        if !captured {
            let state = self.pool(pool)?;
            state.used += size as u64;
            state.peak = state.peak.max(state.used);
        }
        Ok(if is_managed { self.mark_managed(address) } else { address })
    }
}

api! {
    fn cuDeviceGetDefaultMemPool(pool: Out<Pool>, device: Device) {
        put(pool, world().default_pool(device)?)
    }

    fn cuDeviceGetMemPool(pool: Out<Pool>, device: Device) {
        put(pool, world().current_pool(device)?)
    }

    fn cuDeviceSetMemPool(device: Device, pool: Pool) {
        let mut world = world();
        ensure(world.pool(pool)?.device == device, Code::INVALID_VALUE)?;
        world.current_pools.insert(device, pool);
        Ok(())
    }

    fn cuMemPoolCreate(pool: Out<Pool>, props: &PoolProps) {
        let (device, mut world) = (Device(props.location.id), world());
        check_device(device)?;
        let handle = Pool(world.new_id());
        world.pools.insert(handle, PoolState { is_managed: props.kind == 2, ..PoolState::on(device) });
        put(pool, handle)
    }

    fn cuMemPoolDestroy(pool: Pool) {
        let mut world = world();
        world.current_pools.retain(|_, current| *current != pool);
        world.pools.remove(&pool).map(drop).ok_or(Code::INVALID_VALUE)
    }

    fn cuMemAllocAsync(address: Out<Address>, size: usize, stream: Stream) {
        let mut world = world();
        let context = world.stream(stream)?.context;
        let device = world.contexts[&context].device;
        let pool = world.current_pool(device)?;
        put(address, world.allocate_from(pool, size, stream)?)
    }

    fn cuMemAllocFromPoolAsync(address: Out<Address>, size: usize, pool: Pool, stream: Stream) {
        put(address, world().allocate_from(pool, size, stream)?)
    }

    fn cuMemPoolTrimTo(pool: Pool, _keep: usize) {
        world().pool(pool).map(drop)
    }

    fn cuMemPoolGetAttribute(pool: Pool, attribute: PoolAttribute, value: Out<u64>) {
        let mut world = world();
        let state = world.pool(pool)?;
        put(value, match attribute {
            PoolAttribute::RELEASE_THRESHOLD => state.threshold,
            PoolAttribute::RESERVED_MEM_CURRENT | PoolAttribute::USED_MEM_CURRENT => state.used,
            PoolAttribute::RESERVED_MEM_HIGH | PoolAttribute::USED_MEM_HIGH => state.peak,
            _ => return Err(Code::INVALID_VALUE),
        })
    }

    fn cuMemPoolSetAttribute(pool: Pool, attribute: PoolAttribute, value: &u64) {
        let mut world = world();
        let state = world.pool(pool)?;
        match (attribute, *value) {
            (PoolAttribute::RELEASE_THRESHOLD, threshold) => state.threshold = threshold,
            (PoolAttribute::RESERVED_MEM_HIGH | PoolAttribute::USED_MEM_HIGH, 0) => state.peak = state.used,
            _ => return Err(Code::INVALID_VALUE),
        }
        Ok(())
    }

    fn cuMemPoolGetAccess(flags: Out<u32>, pool: Pool, location: &Location) {
        check_device(Device(location.id))?;
        put(flags, world().pool(pool)?.access[location.id as usize])
    }

    fn cuMemPoolSetAccess(pool: Pool, list: Host, count: usize) {
        let mut world = world();
        for &Access { location, flags } in list.slice(count) {
            check_device(Device(location.id))?;
            let state = world.pool(pool)?;
            ensure(location != state.device.into() || flags == WRITE, Code::INVALID_DEVICE)?;
            state.access[location.id as usize] = flags;
            let mappings = world.mappings.values_mut().filter(|mapping| mapping.owner == Owner::Pool(pool));
            mappings.for_each(|mapping| mapping.access[location.id as usize] = flags);
        }
        Ok(())
    }

    fn cuDeviceGetGraphMemAttribute(device: Device, _attribute: u32, value: Out<u64>) {
        let world = world();
        let owned = world.mappings.values().filter(|m| m.owner == Owner::Graph && m.physical.device() == device);
        put(value, owned.map(|mapping| mapping.len as u64).sum())
    }
}
