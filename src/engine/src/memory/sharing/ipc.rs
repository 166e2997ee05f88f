//! Legacy IPC, which the driver refuses for mapped memory.
//!
//! A handle names the owner and the allocation. Whoever opens it asks the owner for a descriptor of
//! the physical memory, so a handle stays good across the owner's cycles.

use crate::memory::{
    LeftToDriver, Memory, Reason, Shareable, allocations::Allocation, sharing::holders::Sharing,
    slab::Piece,
};

use gpuckpt_cuda::{Address, AllocationProp, Code, Context, CuResult, Span, with_reservation};
use std::os::fd::AsFd;

const MAGIC: u64 = u64::from_le_bytes(*b"gpuckpt1");
/// That of an allocation in a slab. An older library refuses it, where it would overlook the offset.
const SLAB_MAGIC: u64 = u64::from_le_bytes(*b"gpuckpt2");

/// `CUipcMemHandle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle([u64; 8]);

impl IpcHandle {
    /// The handle of the application's allocation `range`, which lies in `ours`.
    fn of(ours: &Allocation, range: Span) -> Self {
        let (pid, start) = (std::process::id().into(), ours.span.address);
        Self(match ours.slab {
            Some(_) => {
                [SLAB_MAGIC, pid, start, ours.id, range.address - start, range.len as u64, 0, 0]
            }
            None => [MAGIC, pid, start, ours.id, 0, 0, 0, 0],
        })
    }

    fn shareable(self) -> Option<Shareable> {
        let [magic, pid, address, id, ..] = self.0;
        [MAGIC, SLAB_MAGIC].contains(&magic).then_some(Shareable { pid: pid as u32, address, id })
    }

    /// Where the allocation lies in its slab, if it does.
    fn in_slab(self) -> Option<Span> {
        let [magic, _, _, _, offset, size, ..] = self.0;
        (magic == SLAB_MAGIC).then_some(Span { address: offset, len: size as usize })
    }
}

impl Allocation {
    /// Counts one more open of another process's memory, and returns the address that `handle` names.
    fn open(&mut self, handle: IpcHandle, id: u64) -> Option<Address> {
        let (_, opens) = self.sharing.import.as_mut()?;
        *opens += 1;
        let Some(Span { address: offset, len: size }) = handle.in_slab() else {
            return Some(self.span.address);
        };
        let address = self.span.address + offset;
        let piece = self.slab.get_or_insert_default().pieces.entry(address);
        let piece = piece.or_insert(Piece::new(size, id));
        (piece.size, piece.opens) = (size, piece.opens + 1);
        Some(address)
    }

    /// Undoes one [`Self::open`], and returns how many are left.
    fn close(&mut self, address: Address) -> Option<usize> {
        let (_, opens) = self.sharing.import.as_mut()?;
        match &mut self.slab {
            Some(slab) => {
                let piece = slab.pieces.get_mut(&address)?;
                piece.opens -= 1;
                if piece.opens == 0 {
                    slab.pieces.remove(&address);
                }
            }
            None if address != self.span.address => return None,
            None => {}
        }
        *opens -= 1;
        Some(*opens)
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
            let range = ours.range_at(address).filter(|_| !ours.sharing.is_import());
            ours.sharing.has_handle |= range.is_some();
            return range.map(|range| IpcHandle::of(ours, range)).ok_or(Code::INVALID_VALUE);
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
        if let Some(address) = self.open_imported(handle, context) {
            return Ok(address);
        }
        let (export, borrowed) = self.loans.borrow(shareable)?;
        if handle.in_slab().is_some_and(|piece| piece.end() > export.mapped as u64) {
            return Err(Code::INVALID_VALUE);
        }
        let physical = self.driver.import(export.descriptor.as_fd())?;
        let peers = self.peers.read();
        let mapped = with_reservation(self.driver, export.mapped, |span| {
            peers.view(span, context, device).map(self.driver, physical).map(|()| span)
        });
        let _ = self.driver.cuMemRelease(physical);
        let sharing = Sharing { import: Some((borrowed, 0)), ..Sharing::default() };
        let start = self.insert(mapped?, export.size, AllocationProp::on(device), context, sharing);
        let mut allocations = self.allocations.write();
        let ours = allocations.ours.get_mut(&start);
        ours.and_then(|ours| ours.open(handle, self.new_id())).ok_or(Code::INVALID_VALUE)
    }

    /// Opens a handle whose memory `context` has mapped already.
    fn open_imported(&self, handle: IpcHandle, context: Context) -> Option<Address> {
        let mut allocations = self.allocations.write();
        let mut here = allocations.ours.values_mut().filter(|ours| ours.context == context);
        here.find(|ours| ours.sharing.borrowed() == handle.shareable())?.open(handle, self.new_id())
    }

    /// `cuIpcCloseMemHandle`.
    pub fn close_ipc(&self, address: Address, by_driver: impl FnOnce() -> CuResult) -> CuResult {
        let mut allocations = self.allocations.write();
        let Some(ours) = allocations.containing_mut(address) else {
            drop(allocations);
            by_driver()?;
            // The driver counts the opens.
            if !self.driver.is_device_memory(address) {
                self.allocations.write().drivers.remove(&address);
            }
            return Ok(());
        };
        let (opens, start) = (ours.close(address).ok_or(Code::INVALID_VALUE)?, ours.span.address);
        let closed = (opens == 0).then(|| allocations.ours.remove(&start)).flatten();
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
