//! Virtual memory management.

use crate::{
    Host, Out, ensure, host,
    memory::{Owner, Physical},
    put,
    world::{FIRST_ADDRESS, GRANULARITY, World, check_device, world},
};
use gpuckpt_cuda::{
    Access, Address, AllocationProp, Code, CuResult, Device, Location, MemHandle, Span,
};
use std::sync::Arc;

impl World {
    pub fn physical(&self, handle: MemHandle) -> Result<Arc<Physical>, Code> {
        Ok(self.handles.get(&handle).ok_or(Code::INVALID_VALUE)?.0.clone())
    }

    /// Gives the application one more reference. As in the real driver, a handle is an address.
    pub fn reference(&mut self, physical: Arc<Physical>) -> MemHandle {
        let handle = MemHandle(Arc::as_ptr(&physical).addr() as u64);
        self.handles.entry(handle).or_insert((physical, 0)).1 += 1;
        handle
    }

    /// The starts of the `cuMemMap` mappings that make up exactly `span`.
    fn whole_mappings(&self, span: Span) -> Result<Vec<Address>, Code> {
        let (mut starts, mut address) = (Vec::new(), span.address);
        while address < span.end() {
            starts.push(address);
            address += self
                .mappings
                .get(&address)
                .filter(|m| m.owner == Owner::Application)
                .ok_or(Code::INVALID_VALUE)?
                .len as u64;
        }
        ensure(address == span.end() && span.len > 0, Code::INVALID_VALUE).map(|()| starts)
    }
}

fn check_granular(size: usize) -> CuResult {
    ensure(size > 0 && size.is_multiple_of(GRANULARITY), Code::INVALID_VALUE)
}

api! {
    fn cuMemGetAllocationGranularity(size: Out<usize>, _prop: &AllocationProp, _option: u32) {
        put(size, GRANULARITY)
    }

    fn cuMemAddressReserve(address: Out<Address>, size: usize, _align: usize, hint: Address, _flags: u64) {
        check_granular(size)?;
        if (1..FIRST_ADDRESS).contains(&hint) {
            host::reserve(Span { address: hint, len: size })?;
            world().reservations.insert(hint, size);
            return put(address, hint);
        }
        put(address, world().reserve(size, GRANULARITY)?)
    }

    fn cuMemAddressFree(address: Address, size: usize) {
        let mut world = world();
        ensure(world.reservations.get(&address) == Some(&size), Code::INVALID_VALUE)?;
        ensure(world.mappings.range(address..address + size as u64).next().is_none(), Code::INVALID_VALUE)?;
        world.reservations.remove(&address);
        host::free(Span { address, len: size });
        Ok(())
    }

    fn cuMemCreate(handle: Out<MemHandle>, size: usize, prop: Option<&AllocationProp>, flags: u64) {
        let (prop, mut world) = (*prop.ok_or(Code::INVALID_VALUE)?, world());
        check_granular(size).and(ensure(flags == 0, Code::INVALID_VALUE))?;
        check_device(Device(prop.location.id))?;
        let physical = world.create(size, prop)?;
        put(handle, world.reference(physical))
    }

    fn cuMemRelease(handle: MemHandle) {
        let mut world = world();
        world.handles.get_mut(&handle).ok_or(Code::INVALID_VALUE)?.1 -= 1;
        world.handles.retain(|_, (_, references)| *references > 0);
        Ok(())
    }

    fn cuMemMap(address: Address, len: usize, offset: usize, handle: MemHandle, flags: u64) {
        let mut world = world();
        let physical = world.physical(handle)?;
        check_granular(len).and(ensure(flags == 0, Code::INVALID_VALUE))?;
        ensure(offset == 0 && len == physical.size, Code::NOT_SUPPORTED)?;
        let end = address + len as u64;
        let reserved = world.reservations.range(..=address).next_back();
        let inside = reserved.is_some_and(|(&start, &len)| end <= start + len as u64);
        let free = world.mapping_at(address).is_none() && world.mappings.range(address..end).next().is_none();
        ensure(inside && free && address.is_multiple_of(GRANULARITY as u64), Code::INVALID_VALUE)?;
        world.map(address, Owner::Application, physical, [0; _]);
        Ok(())
    }

    fn cuMemUnmap(address: Address, len: usize) {
        let mut world = world();
        for start in world.whole_mappings(Span { address, len })? {
            world.mappings.remove(&start);
        }
        host::unmap(Span { address, len });
        Ok(())
    }

    fn cuMemSetAccess(address: Address, len: usize, list: Host, count: usize) {
        let mut world = world();
        for start in world.whole_mappings(Span { address, len })? {
            for access in list.slice::<Access>(count) {
                if access.location.device().is_none() {
                    host::map(start, &world.mappings[&start].physical)?;
                    continue;
                }
                check_device(Device(access.location.id))?;
                world.mappings.entry(start).and_modify(|m| m.access[access.location.id as usize] = access.flags);
            }
        }
        Ok(())
    }

    fn cuMemGetAccess(flags: Out<u64>, location: &Location, address: Address) {
        check_device(Device(location.id))?;
        put(flags, world().visible_at(address).ok_or(Code::INVALID_VALUE)?.1.access[location.id as usize].into())
    }

    fn cuMemRetainAllocationHandle(handle: Out<MemHandle>, address: Address) {
        let mut world = world();
        let found = world.mapping_at(address).filter(|(_, mapping)| mapping.owner == Owner::Application);
        let physical = found.ok_or(Code::INVALID_VALUE)?.1.physical.clone();
        put(handle, world.reference(physical))
    }

    fn cuMemGetAllocationPropertiesFromHandle(prop: Out<AllocationProp>, handle: MemHandle) {
        put(prop, world().physical(handle)?.prop)
    }
}
