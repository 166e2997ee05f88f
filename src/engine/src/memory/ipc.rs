//! Legacy IPC, which the driver refuses for mapped memory.
//!
//! A handle names the owner and the allocation. Whoever opens it asks the owner for a descriptor of
//! the physical memory, so a handle stays good across the owner's cycles.

use super::{LeftToDriver, Memory, Reason, Shareable, loans::Borrowed};
use crate::block::with_reservation;
use gpuckpt_cuda::{Address, AllocationProp, Code, CuResult};
use std::os::fd::AsFd;

const MAGIC: u64 = u64::from_le_bytes(*b"gpuckpt1");

/// `CUipcMemHandle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle([u64; 8]);

impl IpcHandle {
    fn shareable(self) -> Option<Shareable> {
        let [magic, pid, address, id, ..] = self.0;
        (magic == MAGIC).then_some(Shareable { pid: pid as u32, address, id })
    }
}

/// What else holds one of our allocations, beside those that have borrowed it.
#[derive(Default)]
pub(super) struct Sharing {
    /// Set once something holds the physical memory that will not tell when it lets go.
    pub pinned: Option<Reason>,
    /// Whether the application has taken its IPC handle.
    pub has_handle: bool,
    /// For another process's memory: the loan, and how often it was opened.
    import: Option<(Borrowed, usize)>,
}

impl Sharing {
    pub fn is_import(&self) -> bool {
        self.import.is_some()
    }

    /// For another process's memory, its name.
    pub fn borrowed(&self) -> Option<Shareable> {
        self.import.as_ref().map(|(borrowed, _)| borrowed.what)
    }
}

impl Memory {
    /// `cuIpcGetMemHandle`.
    pub fn ipc_handle(
        &self,
        address: Address,
        by_driver: impl FnOnce() -> Result<IpcHandle, Code>,
    ) -> Result<IpcHandle, Code> {
        if let Some(ours) = self.allocations.write().containing_mut(address) {
            ours.sharing.has_handle = true;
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

    /// `cuIpcOpenMemHandle`.
    pub fn open_ipc(
        &self,
        handle: IpcHandle,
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
                ours.sharing.import.as_mut().filter(|(open, _)| open.what == shareable)
            {
                *opens += 1;
                return Ok(ours.span.address);
            }
        }
        let (export, borrowed) = self.loans.borrow(shareable)?;
        let physical = self.driver.import(export.descriptor.as_fd())?;
        let peers = self.peers.read();
        let mapped = with_reservation(self.driver, export.mapped, |span| {
            peers.view(span, context, device).map(self.driver, physical).map(|()| span)
        });
        let _ = self.driver.cuMemRelease(physical);
        let span = mapped?;
        let sharing = Sharing { import: Some((borrowed, 1)), ..Sharing::default() };
        Ok(self.insert(span, export.size, AllocationProp::on(device), context, sharing))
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

    /// Notes memory from `cuMemPoolImportPointer`.
    pub fn pool_memory_imported(&self, address: Address) {
        let device = self.driver.current().unwrap_or_default().1;
        self.note_drivers(
            address,
            LeftToDriver { size: 0, device, reason: Reason::Imported },
            None,
        );
    }
}
