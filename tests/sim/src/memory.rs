//! Device memory, and the driver's own allocations.

use crate::{
    Out, context, ensure, put,
    world::{CAPACITY, DEVICES, FIRST_ADDRESS, GRANULARITY, World, world},
};
use gpuckpt_cuda::{Address, AllocationProp, Code, Context, CuResult, Device, Pool, Span, Stream};
use memmap2::MmapMut;
use parking_lot::Mutex;
use std::{
    fs::File,
    ops::Range,
    sync::{Arc, OnceLock},
};

/// What released memory holds, and so what new memory holds.
const POISON: u8 = 0xdb;
const ALIGNMENT: usize = 512;
pub const READ: u32 = 1;
pub const WRITE: u32 = 3;

/// The flags of each device.
pub type Rights = [u32; DEVICES as usize];

pub fn only(device: Device) -> Rights {
    std::array::from_fn(|index| if index == device.0 as usize { WRITE } else { 0 })
}

pub struct Physical {
    pub prop: AllocationProp,
    pub size: usize,
    pub bytes: Mutex<MmapMut>,
    /// What holds the bytes once they are shared.
    pub file: OnceLock<File>,
    pub imported: bool,
    /// That of the shared bytes, by which they count once however many hold them.
    pub inode: OnceLock<u64>,
}

impl Physical {
    pub fn device(&self) -> Device {
        Device(self.prop.location.id)
    }
}

/// Who made a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// `cuMemMap`.
    Application,
    /// `cuMemAlloc`.
    Context(Context),
    /// `cuIpcOpenMemHandle`.
    Import(Context),
    Pool(Pool),
    Graph,
    /// It is freed, and goes when a stream gets there.
    Freed,
}

pub struct Mapping {
    pub len: usize,
    pub physical: Arc<Physical>,
    pub access: Rights,
    pub owner: Owner,
    pub id: u64,
    pub sync_memops: bool,
    pub is_managed: bool,
}

/// The bytes behind a range of addresses.
pub struct Pieces(Vec<(Arc<Physical>, Range<usize>)>);

impl Pieces {
    /// Runs `work` on the bytes, if they are in one piece.
    pub fn whole<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let [(physical, range)] = &self.0[..] else { return None };
        Some(work(&mut physical.bytes.lock()[range.clone()]))
    }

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

    /// The mapping at `address`, as the API sees it.
    pub fn visible_at(&self, address: Address) -> Option<(Address, &Mapping)> {
        self.mapping_at(address).filter(|(_, mapping)| mapping.owner != Owner::Freed)
    }

    /// Takes the lowest free addresses, so that freed ones come back.
    pub fn reserve(&mut self, len: usize, alignment: usize) -> Result<Address, Code> {
        ensure(len < 1 << 44, Code::OUT_OF_MEMORY)?;
        let mut address = FIRST_ADDRESS;
        for (&start, &taken) in self.reservations.range(FIRST_ADDRESS..) {
            if address + len as u64 <= start {
                break;
            }
            address = (start + taken as u64).next_multiple_of(alignment as u64);
        }
        self.reservations.insert(address, len);
        Ok(address)
    }

    pub fn create(&mut self, size: usize, prop: AllocationProp) -> Result<Arc<Physical>, Code> {
        ensure(
            prop.location.device().is_none_or(|device| size <= self.free(device)),
            Code::OUT_OF_MEMORY,
        )?;
        let mut bytes = MmapMut::map_anon(size).or(Err(Code::OUT_OF_MEMORY))?;
        bytes.fill(POISON);
        let physical = Arc::new(Physical {
            prop,
            size,
            bytes: Mutex::new(bytes),
            file: OnceLock::new(),
            imported: false,
            inode: OnceLock::new(),
        });
        self.physicals.push(Arc::downgrade(&physical));
        Ok(physical)
    }

    pub fn map(&mut self, address: Address, owner: Owner, physical: Arc<Physical>, access: Rights) {
        let (len, id) = (physical.size, self.new_id() as u64);
        self.mappings.insert(
            address,
            Mapping { len, physical, access, owner, id, sync_memops: false, is_managed: false },
        );
    }

    /// Maps memory at addresses of the driver's choice.
    pub fn place(
        &mut self,
        owner: Owner,
        physical: Arc<Physical>,
        access: Rights,
    ) -> Result<Address, Code> {
        let address = self.reserve(
            physical.size,
            if physical.size < GRANULARITY { ALIGNMENT } else { GRANULARITY },
        )?;
        self.map(address, owner, physical, access);
        Ok(address)
    }

    pub fn allocate_for(
        &mut self,
        owner: Owner,
        len: usize,
        device: Device,
        access: Rights,
    ) -> Result<Address, Code> {
        let physical = self.create(len, AllocationProp::on(device))?;
        self.place(owner, physical, access)
    }

    fn allocate(&mut self, len: usize) -> Result<Address, Code> {
        let (context, device) = self.current()?;
        self.check_capture_mode()?;
        ensure(len > 0, Code::INVALID_VALUE)?;
        let mut access = only(device);
        for (peer, _) in self.peers.iter().filter(|(_, owner)| *owner == context) {
            access[self.contexts[peer].device.0 as usize] = WRITE;
        }
        self.allocate_for(Owner::Context(context), len, device, access)
    }

    /// Labels an allocation, which stays ordinary device memory here.
    pub fn mark_managed(&mut self, address: Address) -> Address {
        self.mappings.entry(address).and_modify(|mapping| mapping.is_managed = true);
        address
    }

    fn allocate_managed(&mut self, len: usize) -> Result<Address, Code> {
        self.allocate(len).map(|address| self.mark_managed(address))
    }

    pub fn owner_of(&self, address: Address) -> Result<Owner, Code> {
        self.mappings.get(&address).map(|mapping| mapping.owner).ok_or(Code::INVALID_VALUE)
    }

    /// Marks an allocation as freed, and returns whose it was.
    fn disown(&mut self, address: Address) -> Result<Owner, Code> {
        let mapping = self.mappings.get_mut(&address).ok_or(Code::INVALID_VALUE)?;
        match mapping.owner {
            Owner::Pool(pool) => {
                _ = self.pools.entry(pool).and_modify(|state| state.used -= mapping.len as u64)
            }
            Owner::Context(_) | Owner::Graph => {}
            _ => return Err(Code::INVALID_VALUE),
        }
        Ok(std::mem::replace(&mut mapping.owner, Owner::Freed))
    }

    /// Undoes [`Self::place`].
    pub fn remove(&mut self, address: Address) -> CuResult {
        self.reservations.remove(&address);
        self.mappings.remove(&address).map(drop).ok_or(Code::INVALID_VALUE)
    }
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

    fn cuMemAllocManaged(address: Out<Address>, size: usize, _flags: u32) {
        put(address, world().allocate_managed(size)?)
    }

    /// Each lookup finds a new variable, which lives as long as the context.
    fn cuLibraryGetManaged(address: Out<Address>, _size: usize, _library: usize, _name: usize) {
        put(address, world().allocate_managed(8)?)
    }

    /// Likewise. The variable is managed if its name says so.
    fn cuModuleGetGlobal_v2(address: Out<Address>, _size: usize, _module: usize, name: crate::Text) {
        let mut world = world();
        put(address, if name.read() == "managed" { world.allocate_managed(8) } else { world.allocate(8) }?)
    }

    fn cuMemFree_v2(address: Address) {
        world().check_capture_mode()?;
        if address == 0 {
            return Ok(());
        }
        let owner = world().disown(address)?;
        if let Owner::Context(context) = owner {
            context::drain(context);
        }
        world().remove(address)
    }

    fn cuMemFreeAsync(address: Address, stream: Stream) {
        let mut locked = world();
        if locked.stream(stream)?.capture.is_some() {
            return ensure(locked.owner_of(address)? == Owner::Graph, Code::INVALID_VALUE);
        }
        if address == 0 {
            return Ok(());
        }
        locked.disown(address)?;
        locked.submit(stream, Arc::new(move || world().remove(address)))
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let mut world = world();
        let (_, device) = world.current()?;
        put(free, world.free(device)).and(put(total, CAPACITY))
    }
}
