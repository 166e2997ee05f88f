//! Legacy IPC, which the driver refuses for mapped memory.
//!
//! A handle names the owner and the allocation. Whoever opens it asks the owner for a descriptor of
//! the physical memory, so a handle stays good across the owner's cycles.

use super::{LeftToDriver, Memory, Reason};
use crate::block::with_reservation;
use gpuckpt_cuda::{Address, AllocationProp, Code, CuResult};
use std::os::fd::{AsFd, OwnedFd};

const MAGIC: u64 = u64::from_le_bytes(*b"gpuckpt1");

/// `CUipcMemHandle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle([u64; 8]);

/// What one of our handles names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shareable {
    /// The owner.
    pub pid: u32,
    /// The allocation's address in the owner.
    pub address: Address,
    /// Tells it from earlier allocations at that address.
    pub id: u64,
}

impl IpcHandle {
    fn shareable(self) -> Option<Shareable> {
        let [magic, pid, address, id, ..] = self.0;
        (magic == MAGIC).then_some(Shareable { pid: pid as u32, address, id })
    }
}

/// What the owner sends to a process that opens a handle.
pub struct Export {
    /// The physical memory.
    pub descriptor: OwnedFd,
    /// The size that the owner asked for.
    pub size: usize,
    /// The size of the physical memory.
    pub mapped: usize,
}

/// Stands for a process's use of an allocation: in the owner as a way to watch that process, in
/// the other as a way to tell the owner when it is dropped.
pub trait Lease: Send + Sync {
    /// The other process.
    fn pid(&self) -> u32;
    /// False once the other process has ended.
    fn is_held(&self) -> bool;
}

/// An [`Export`] as it arrives, with the lease to drop when it is closed.
pub type Import = (Export, Box<dyn Lease>);

/// Who else has one of our allocations.
#[derive(Default)]
pub(super) struct Sharing {
    /// Set once something holds the physical memory that will not tell when it lets go.
    pub pinned: Option<Reason>,
    leases: Vec<Box<dyn Lease>>,
    /// For another process's memory: what was opened, and how often.
    import: Option<(Shareable, usize)>,
}

impl Sharing {
    pub fn is_import(&self) -> bool {
        self.import.is_some()
    }

    /// Why the memory cannot move now.
    pub fn reason(&self) -> Option<Reason> {
        let exported =
            || self.leases.iter().any(|lease| lease.is_held()).then_some(Reason::Exported);
        self.pinned.or(self.import.map(|_| Reason::Imported)).or_else(exported)
    }
}

impl Memory {
    /// `cuIpcGetMemHandle`.
    pub fn ipc_handle(
        &self,
        address: Address,
        by_driver: impl FnOnce() -> Result<IpcHandle, Code>,
    ) -> Result<IpcHandle, Code> {
        if let Some(ours) = self.allocations.read().containing(address) {
            let valid = !ours.sharing.is_import() && address - ours.span.address < ours.size as u64;
            let handle = IpcHandle([
                MAGIC,
                std::process::id().into(),
                ours.span.address,
                ours.id,
                0,
                0,
                0,
                0,
            ]);
            return valid.then_some(handle).ok_or(Code::INVALID_VALUE);
        }
        by_driver().inspect(|_| self.allocations.write().relabel(address, Reason::Exported))
    }

    /// Lends an allocation to the process of `lease`. The caller must be inside the gate.
    pub fn lend(&self, address: Address, id: u64, lease: Box<dyn Lease>) -> Result<Export, Code> {
        let mut allocations = self.allocations.write();
        let ours = allocations
            .ours
            .get_mut(&address)
            .filter(|ours| ours.id == id && !ours.sharing.is_import());
        let ours = ours.ok_or(Code::INVALID_HANDLE)?;
        let descriptor = self.driver.in_context(ours.context, || self.driver.export(address))?;
        ours.sharing.leases.retain(|lease| lease.is_held());
        ours.sharing.leases.push(lease);
        Ok(Export { descriptor, size: ours.size, mapped: ours.span.len })
    }

    /// Notes that process `pid` has closed what [`Self::lend`] gave it.
    pub fn take_back(&self, address: Address, id: u64, pid: u32) {
        if let Some(ours) =
            self.allocations.write().ours.get_mut(&address).filter(|ours| ours.id == id)
            && let Some(index) = ours.sharing.leases.iter().position(|lease| lease.pid() == pid)
        {
            ours.sharing.leases.swap_remove(index);
        }
    }

    /// `cuIpcOpenMemHandle`. `borrow` asks the owner for the memory.
    pub fn open_ipc(
        &self,
        handle: IpcHandle,
        borrow: impl FnOnce(Shareable) -> Result<Import, Code>,
        by_driver: impl FnOnce() -> Result<Address, Code>,
    ) -> Result<Address, Code> {
        let (context, device) = self.driver.current()?;
        let Some(shareable) = handle.shareable() else {
            let left = LeftToDriver { size: 0, device, reason: Reason::Imported };
            return by_driver().inspect(|&address| self.note_drivers(address, left, Some(context)));
        };
        if shareable.pid == std::process::id() {
            return Err(Code::INVALID_CONTEXT);
        }
        for ours in
            self.allocations.write().ours.values_mut().filter(|ours| ours.context == context)
        {
            if let Some((_, opens)) =
                ours.sharing.import.as_mut().filter(|(open, _)| *open == shareable)
            {
                *opens += 1;
                return Ok(ours.span.address);
            }
        }
        let (export, lease) = borrow(shareable)?;
        let physical = self.driver.import(export.descriptor.as_fd())?;
        let peers = self.peers.read();
        let mapped = with_reservation(self.driver, export.mapped, |span| {
            peers.view(span, context, device).map(self.driver, physical).map(|()| span)
        });
        let _ = self.driver.cuMemRelease(physical);
        let sharing = Sharing { pinned: None, leases: vec![lease], import: Some((shareable, 1)) };
        Ok(self.insert(mapped?, export.size, AllocationProp::on(device), context, sharing))
    }

    /// `cuIpcCloseMemHandle`.
    pub fn close_ipc(&self, address: Address, by_driver: impl FnOnce() -> CuResult) -> CuResult {
        let mut allocations = self.allocations.write();
        let Some(ours) = allocations.ours.get_mut(&address) else {
            drop(allocations);
            by_driver()?;
            // The driver counts the opens.
            if !self.driver.is_device_memory(address) {
                self.allocations.write().drivers.remove(&address);
            }
            return Ok(());
        };
        let (_, opens) = ours.sharing.import.as_mut().ok_or(Code::INVALID_VALUE)?;
        *opens -= 1;
        let closed = (*opens == 0).then(|| allocations.ours.remove(&address)).flatten();
        drop(allocations);
        closed.map_or(Ok(()), |allocation| self.retire(allocation))
    }
}
