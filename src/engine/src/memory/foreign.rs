//! Memory that the keeper has made. To the driver it is imported, so it cannot be exported or left
//! to a checkpoint, and some of its attributes read as unset.

use super::{Memory, PointerValue, allocations::USAGE_HW_DECOMPRESS, handle_table::id_of};
use gpuckpt_cuda::{Address, AllocationProp, MemHandle, PointerAttribute, Span};
use std::collections::BTreeSet;

/// One piece of such memory.
#[derive(Clone, Copy, Debug)]
pub struct Foreign {
    pub(crate) id: u64,
    pub(crate) size: usize,
    /// What it was asked for with.
    pub prop: AllocationProp,
}

impl Memory {
    /// Those that are mapped in `span`.
    pub fn foreign_in(&self, span: Span) -> Vec<Foreign> {
        if !self.has_foreign() {
            return Vec::new();
        }
        let allocations = self.allocations.read();
        let before_end = allocations.ours.range(..span.end()).rev().map(|(_, ours)| ours);
        let inside = before_end.take_while(|ours| ours.span.end() > span.address);
        let mut found = Vec::from_iter(inside.map(|ours| Foreign {
            id: ours.id,
            size: ours.span.len,
            prop: ours.prop,
        }));
        drop(allocations);
        found.retain(|memory| self.foreign.read().contains(&memory.id));
        let mapped = Vec::from_iter(self.handles.lock().overlapping(span).map(|it| it.handle));
        found.extend(mapped.into_iter().filter_map(|handle| self.foreign_behind(handle)));
        found
    }

    /// The one behind a handle of the application's, if it is one.
    pub fn foreign_behind(&self, handle: MemHandle) -> Option<Foreign> {
        let id = Some(id_of(handle)).filter(|id| self.foreign.read().contains(id))?;
        let handles = self.handles.lock();
        handles.entries.get(&handle).map(|entry| Foreign { id, size: entry.size, prop: entry.prop })
    }

    /// What the driver would say of `address` if the process had made the memory itself.
    pub fn foreign_attribute(
        &self,
        address: Address,
        attribute: PointerAttribute,
    ) -> Option<PointerValue> {
        let prop = || Some(self.foreign_in(Span { address, len: 1 }).first()?.prop);
        Some(match attribute {
            PointerAttribute::ALLOWED_HANDLE_TYPES => {
                PointerValue::Wide(prop()?.handle_types.into())
            }
            PointerAttribute::IS_GPU_DIRECT_RDMA_CAPABLE => {
                PointerValue::Narrow(prop()?.rdma_capable.into())
            }
            PointerAttribute::IS_HW_DECOMPRESS_CAPABLE => {
                PointerValue::Narrow((prop()?.usage & USAGE_HW_DECOMPRESS != 0).into())
            }
            _ => return None,
        })
    }

    /// Whether the latest resume has brought any.
    pub fn has_foreign(&self) -> bool {
        !self.foreign.read().is_empty()
    }

    pub(crate) fn set_foreign(&self, ids: BTreeSet<u64>) {
        *self.foreign.write() = ids;
    }

    pub(crate) fn note_own(&self, id: u64) {
        self.foreign.write().remove(&id);
    }
}
