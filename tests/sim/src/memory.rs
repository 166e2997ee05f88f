//! Device memory: the driver's own allocations, and virtual memory management.

use crate::{
    Host, Out, context, ensure, put,
    world::{CAPACITY, DEVICES, FIRST_ADDRESS, GRANULARITY, World, check_device, world},
};
use gpuckpt_cuda::{
    Access, Address, AllocationProp, Code, Context, CuResult, Device, MemHandle, Span, Stream,
};
use memmap2::MmapMut;
use parking_lot::Mutex;
use std::{ops::Range, sync::Arc};

/// What released memory holds, and so what new memory holds.
const POISON: u8 = 0xdb;
const ALIGNMENT: usize = 512;
pub const READ: u32 = 1;
pub const WRITE: u32 = 3;

pub struct Physical {
    pub prop: AllocationProp,
    pub size: usize,
    pub bytes: Mutex<MmapMut>,
}

pub struct Mapping {
    pub len: usize,
    pub physical: Arc<Physical>,
    /// The flags of each device.
    pub access: [u32; DEVICES as usize],
    /// The context of a `cuMemAlloc`.
    pub owner: Option<Context>,
}

/// The bytes behind a range of addresses.
pub struct Pieces(Vec<(Arc<Physical>, Range<usize>)>);

impl Pieces {
    /// Calls `visit` with each piece, and with where it starts in the range.
    pub fn each(&self, mut visit: impl FnMut(usize, &mut [u8])) {
        let mut offset = 0;
        for (physical, range) in &self.0 {
            visit(offset, &mut physical.bytes.lock()[range.clone()]);
            offset += range.len();
        }
    }
}

impl World {
    pub fn mapping_at(&self, address: Address) -> Option<(Address, &Mapping)> {
        let (&start, mapping) = self.mappings.range(..=address).next_back()?;
        (address - start < mapping.len as u64).then_some((start, mapping))
    }

    /// The bytes of `span`, if all are mapped and `device` has the access `needed`.
    pub fn resolve(&self, span: Span, device: Device, needed: u32) -> Option<Pieces> {
        let (mut pieces, mut address) = (Vec::new(), span.address);
        while address < span.end() {
            let (start, mapping) = self.mapping_at(address)?;
            (mapping.access[device.0 as usize] & needed == needed).then_some(())?;
            let end = mapping.len.min((span.end() - start) as usize);
            pieces.push((mapping.physical.clone(), (address - start) as usize..end));
            address = start + end as u64;
        }
        Some(Pieces(pieces))
    }

    /// Takes the lowest free addresses, so that freed ones come back.
    fn reserve(&mut self, len: usize, alignment: usize) -> Result<Address, Code> {
        ensure(len < 1 << 44, Code::OUT_OF_MEMORY)?;
        let mut address = FIRST_ADDRESS;
        for (&start, &taken) in &self.reservations {
            if address + len as u64 <= start {
                break;
            }
            address = (start + taken as u64).next_multiple_of(alignment as u64);
        }
        self.reservations.insert(address, len);
        Ok(address)
    }

    fn create(&mut self, size: usize, prop: AllocationProp) -> Result<Arc<Physical>, Code> {
        ensure(
            size <= CAPACITY.saturating_sub(self.used(Device(prop.location.id))),
            Code::OUT_OF_MEMORY,
        )?;
        let mut bytes = MmapMut::map_anon(size).or(Err(Code::OUT_OF_MEMORY))?;
        bytes.fill(POISON);
        let physical = Arc::new(Physical { prop, size, bytes: Mutex::new(bytes) });
        self.physicals.push(Arc::downgrade(&physical));
        Ok(physical)
    }

    fn allocate(&mut self, len: usize) -> Result<Address, Code> {
        let (context, device) = self.current()?;
        self.check_capture_mode()?;
        ensure(len > 0, Code::INVALID_VALUE)?;
        let physical = self.create(len, AllocationProp::on(device))?;
        let address = self.reserve(len, if len < GRANULARITY { ALIGNMENT } else { GRANULARITY })?;
        let access =
            std::array::from_fn(|index| if index == device.0 as usize { WRITE } else { 0 });
        self.mappings.insert(address, Mapping { len, physical, access, owner: Some(context) });
        Ok(address)
    }

    fn owner_of(&self, address: Address) -> Result<Context, Code> {
        self.mappings.get(&address).and_then(|mapping| mapping.owner).ok_or(Code::INVALID_VALUE)
    }

    fn free(&mut self, address: Address) -> CuResult {
        self.reservations.remove(&address);
        self.mappings.remove(&address).map(drop).ok_or(Code::INVALID_VALUE)
    }

    /// The starts of the `cuMemMap` mappings that make up exactly `span`.
    fn whole_mappings(&self, span: Span) -> Result<Vec<Address>, Code> {
        let (mut starts, mut address) = (Vec::new(), span.address);
        while address < span.end() {
            starts.push(address);
            address += self
                .mappings
                .get(&address)
                .filter(|m| m.owner.is_none())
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
    fn cuMemAlloc_v2(address: Out<Address>, size: usize) {
        let address = address.ok_or(Code::INVALID_VALUE)?;
        world().allocate(size).map(|allocated| *address = allocated)
    }

    fn cuMemAllocPitch_v2(address: Out<Address>, pitch: Out<usize>, width: usize, height: usize, element: u32) {
        ensure(matches!(element, 4 | 8 | 16) && address.is_some(), Code::INVALID_VALUE)?;
        put(pitch, width.next_multiple_of(ALIGNMENT))?;
        put(address, world().allocate(width.next_multiple_of(ALIGNMENT).saturating_mul(height))?)
    }

    fn cuMemFree_v2(address: Address) {
        world().check_capture_mode()?;
        if address == 0 {
            return Ok(());
        }
        let owner = world().owner_of(address)?;
        context::drain(owner);
        world().free(address)
    }

    fn cuMemFreeAsync(address: Address, stream: Stream) {
        let mut locked = world();
        locked.owner_of(address)?;
        ensure(locked.stream(stream)?.capture.is_none(), Code::INVALID_VALUE)?;
        locked.submit(stream, Arc::new(move || world().free(address)))
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let mut world = world();
        let (_, device) = world.current()?;
        put(free, CAPACITY.saturating_sub(world.used(device))).and(put(total, CAPACITY))
    }

    fn cuMemGetAllocationGranularity(size: Out<usize>, _prop: &AllocationProp, _option: u32) {
        put(size, GRANULARITY)
    }

    fn cuMemAddressReserve(address: Out<Address>, size: usize, _align: usize, _hint: Address, _flags: u64) {
        check_granular(size)?;
        put(address, world().reserve(size, GRANULARITY)?)
    }

    fn cuMemAddressFree(address: Address, size: usize) {
        let mut world = world();
        ensure(world.reservations.get(&address) == Some(&size), Code::INVALID_VALUE)?;
        ensure(world.mappings.range(address..address + size as u64).next().is_none(), Code::INVALID_VALUE)?;
        world.reservations.remove(&address);
        Ok(())
    }

    fn cuMemCreate(handle: Out<MemHandle>, size: usize, prop: Option<&AllocationProp>, flags: u64) {
        let (prop, mut world) = (*prop.ok_or(Code::INVALID_VALUE)?, world());
        check_granular(size).and(ensure(flags == 0, Code::INVALID_VALUE))?;
        check_device(Device(prop.location.id))?;
        let (physical, id) = (world.create(size, prop)?, MemHandle(world.new_id() as u64));
        put(handle, id)?;
        world.handles.insert(id, (physical, 1));
        Ok(())
    }

    fn cuMemRelease(handle: MemHandle) {
        let mut world = world();
        world.handles.get_mut(&handle).ok_or(Code::INVALID_VALUE)?.1 -= 1;
        world.handles.retain(|_, (_, references)| *references > 0);
        Ok(())
    }

    fn cuMemMap(address: Address, len: usize, offset: usize, handle: MemHandle, flags: u64) {
        let mut world = world();
        let physical = world.handles.get(&handle).ok_or(Code::INVALID_VALUE)?.0.clone();
        check_granular(len).and(ensure(flags == 0, Code::INVALID_VALUE))?;
        ensure(offset == 0 && len == physical.size, Code::NOT_SUPPORTED)?;
        let end = address + len as u64;
        let reserved = world.reservations.range(..=address).next_back();
        let inside = reserved.is_some_and(|(&start, &len)| end <= start + len as u64);
        let free = world.mapping_at(address).is_none() && world.mappings.range(address..end).next().is_none();
        ensure(inside && free && address.is_multiple_of(GRANULARITY as u64), Code::INVALID_VALUE)?;
        world.mappings.insert(address, Mapping { len, physical, access: [0; _], owner: None });
        Ok(())
    }

    fn cuMemUnmap(address: Address, len: usize) {
        let mut world = world();
        for start in world.whole_mappings(Span { address, len })? {
            world.mappings.remove(&start);
        }
        Ok(())
    }

    fn cuMemSetAccess(address: Address, len: usize, list: Host, count: usize) {
        let mut world = world();
        for start in world.whole_mappings(Span { address, len })? {
            for access in list.slice::<Access>(count) {
                check_device(Device(access.location.id))?;
                world.mappings.entry(start).and_modify(|m| m.access[access.location.id as usize] = access.flags);
            }
        }
        Ok(())
    }

    fn cuPointerGetAttribute(value: Host, attribute: u32, address: Address) {
        ensure(attribute == 2 && world().mapping_at(address).is_some(), Code::INVALID_VALUE)?;
        value.slice_mut(1)[0] = 2u32;
        Ok(())
    }
}
