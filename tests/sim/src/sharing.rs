//! Memory that other processes or devices reach. Shared bytes move into a memfd.

use crate::{
    Out, cards, code, ensure, host,
    memory::{Owner, Physical, WRITE, only},
    put,
    world::{DEVICES, World, world},
};
use gpuckpt_cuda::{Address, AllocationProp, Code, Context, CuResult, Device, Event, MemHandle};
use memmap2::MmapMut;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsRawFd, IntoRawFd},
        unix::fs::MetadataExt,
    },
    sync::{Arc, OnceLock},
};

const PEER_ACCESS_ALREADY_ENABLED: Code = code(704);
const PEER_ACCESS_NOT_ENABLED: Code = code(705);
/// The name of the memfd of shared host memory.
const ON_HOST: &str = "simcuda-host";
const IPC_MAGIC: u64 = 0x51d;

#[derive(Clone, Copy)]
#[repr(C)]
struct IpcHandle([u64; 8]);

fn map(file: &File) -> io::Result<MmapMut> {
    // SAFETY: as with device memory, it is up to the programs not to race on the bytes.
    unsafe { MmapMut::map_mut(file) }
}

impl Physical {
    pub fn share(&self) -> &File {
        self.file.get_or_init(|| {
            let card = |device| format!("simcuda-{}", cards::card_of(device));
            let name = self.prop.location.device().map_or(ON_HOST.into(), card);
            let mut file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).unwrap());
            self.inode.get_or_init(|| file.metadata().unwrap().ino());
            let mut bytes = self.bytes.lock();
            file.write_all(&bytes).unwrap();
            *bytes = map(&file).unwrap();
            file
        })
    }
}

impl World {
    /// As in the real driver, an import cannot be exported, and has lost its other properties.
    fn import(&mut self, pid: u64, descriptor: u64) -> Result<Arc<Physical>, Code> {
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let file =
            File::options().read(true).write(true).open(&path).or(Err(Code::INVALID_HANDLE))?;
        let bytes = map(&file).or(Err(Code::INVALID_HANDLE))?;
        let name = std::fs::read_link(path).unwrap_or_default().display().to_string();
        let is_its =
            |device: &Device| name.contains(&format!("simcuda-{}", cards::card_of(*device)));
        let mut prop =
            AllocationProp::on((0..DEVICES).map(Device).find(is_its).unwrap_or_default());
        if name.contains(ON_HOST) {
            prop.location = host::LOCATION;
        }
        let physical = Arc::new(Physical {
            prop,
            size: bytes.len(),
            bytes: Mutex::new(bytes),
            file: OnceLock::new(),
            imported: true,
            inode: file.metadata().unwrap().ino().into(),
        });
        self.physicals.push(Arc::downgrade(&physical));
        Ok(physical)
    }
}

fn set_peer_access(owner: Context, enable: bool) -> CuResult {
    let mut world = world();
    let (context, device) = world.current()?;
    ensure(
        world.contexts.get(&owner).ok_or(Code::INVALID_CONTEXT)?.device != device,
        Code::INVALID_DEVICE,
    )?;
    match enable {
        true => ensure(world.peers.insert((context, owner)), PEER_ACCESS_ALREADY_ENABLED),
        false => ensure(world.peers.remove(&(context, owner)), PEER_ACCESS_NOT_ENABLED),
    }?;
    let owned =
        world.mappings.values_mut().filter(|mapping| mapping.owner == Owner::Context(owner));
    owned.for_each(|mapping| mapping.access[device.0 as usize] = WRITE * u32::from(enable));
    Ok(())
}

api! {
    fn cuCtxEnablePeerAccess(owner: Context, _flags: u32) {
        set_peer_access(owner, true)
    }

    fn cuCtxDisablePeerAccess(owner: Context) {
        set_peer_access(owner, false)
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, handle: MemHandle, kind: u32, _flags: u64) {
        let physical = world().physical(handle)?;
        ensure(physical.prop.handle_types & kind != 0, Code::INVALID_VALUE)?;
        // As in the real driver, each export is an open file of its own.
        let file = File::open(format!("/proc/self/fd/{}", physical.share().as_raw_fd()));
        put(descriptor, file.unwrap().into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(handle: Out<MemHandle>, descriptor: u64, _kind: u32) {
        let mut world = world();
        let physical = world.import(std::process::id().into(), descriptor)?;
        put(handle, world.reference(physical))
    }

    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: Address) {
        let world = world();
        let found = world.visible_at(address).filter(|(_, mapping)| matches!(mapping.owner, Owner::Context(_)));
        let descriptor = found.ok_or(Code::INVALID_VALUE)?.1.physical.share().as_raw_fd() as u64;
        put(handle, IpcHandle([IPC_MAGIC, std::process::id().into(), descriptor, 0, 0, 0, 0, 0]))
    }

    fn cuIpcOpenMemHandle_v2(address: Out<Address>, handle: IpcHandle, _flags: u32) {
        let ([magic, pid, descriptor, ..], mut world) = (handle.0, world());
        let (context, device) = world.current()?;
        ensure(magic == IPC_MAGIC, Code::INVALID_VALUE)?;
        ensure(pid != std::process::id().into(), Code::INVALID_CONTEXT)?;
        let physical = world.import(pid, descriptor)?;
        put(address, world.place(Owner::Import(context), physical, only(device))?)
    }

    fn cuIpcCloseMemHandle(address: Address) {
        let mut world = world();
        ensure(matches!(world.owner_of(address)?, Owner::Import(_)), Code::INVALID_VALUE)?;
        world.remove(address)
    }

    /// The rest only hand out something that stands for the real thing.
    fn cuMemGetHandleForAddressRange(descriptor: Out<i32>, address: Address, _len: usize, _kind: u32, _flags: u64) {
        world().visible_at(address).ok_or(Code::INVALID_VALUE).and_then(|_| put(descriptor, -1))
    }

    fn cuIpcGetEventHandle(handle: Out<IpcHandle>, _event: Event) {
        put(handle, IpcHandle([IPC_MAGIC; 8]))
    }

    fn cuIpcOpenEventHandle(event: Out<Event>, _handle: IpcHandle) {
        let mut world = world();
        let handle = Event(world.new_id());
        world.events.insert(handle, None);
        put(event, handle)
    }

    fn cuMulticastCreate(handle: Out<MemHandle>, _prop: usize) {
        let mut world = world();
        let physical = world.create(1, AllocationProp::on(Device(0)))?;
        put(handle, world.reference(physical))
    }

    fn cuMulticastBindMem(object: MemHandle, _at: usize, handle: MemHandle, _offset: usize, _len: usize, _flags: u64) {
        let world = world();
        world.physical(object).and(world.physical(handle)).map(drop)
    }

    /// It takes the handle of the first `CUarrayMapInfo`.
    fn cuMemMapArrayAsync(list: &[u64; 12], _count: u32, _stream: usize) {
        world().physical(MemHandle(list[8])).map(drop)
    }

    fn cuGraphicsGLRegisterBuffer(resource: Out<usize>, _buffer: u32, _flags: u32) {
        put(resource, world().new_id())
    }

    fn cuGraphicsUnregisterResource(resource: usize) {
        ensure(resource != 0, Code::INVALID_HANDLE)
    }
}
