//! What the driver would say about a pointer, had it served the memory itself.

use super::Memory;
use gpuckpt_cuda::{Address, Code, Context, CuResult, PointerAttribute, Pool, Span};

/// A pointer into an allocation that gpuckpt serves.
#[derive(Clone, Copy, Debug)]
pub struct Pointer {
    /// The allocation, as large as the application asked for.
    pub range: Span,
    sync_memops: bool,
    origin: Origin,
}

#[derive(Clone, Copy, Debug)]
enum Origin {
    /// The driver knows one buffer for a whole slab, so a small allocation has an id of ours.
    Context {
        context: Context,
        imported: bool,
        id: Option<u64>,
    },
    Pool {
        pool: Pool,
        id: u64,
    },
}

/// An attribute's value, in the width that the driver writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerValue {
    /// A flag.
    Narrow(u32),
    /// A handle, an address, a size or a mask.
    Wide(u64),
}

impl Pointer {
    /// The value of an attribute for which the driver's answer about the mapping is not right.
    pub fn attribute(&self, attribute: PointerAttribute) -> Option<PointerValue> {
        use PointerValue::{Narrow, Wide};
        Some(match (attribute, self.origin) {
            (PointerAttribute::RANGE_START_ADDR, _) => Wide(self.range.address),
            (PointerAttribute::RANGE_SIZE, _) => Wide(self.range.len as u64),
            (PointerAttribute::SYNC_MEMOPS, _) => Narrow(self.sync_memops.into()),
            (PointerAttribute::ALLOWED_HANDLE_TYPES, _) => Wide(0),
            (PointerAttribute::IS_HW_DECOMPRESS_CAPABLE, Origin::Context { .. }) => Narrow(1),
            (PointerAttribute::CONTEXT, Origin::Context { context, .. }) => Wide(context.0 as u64),
            (PointerAttribute::IS_LEGACY_CUDA_IPC_CAPABLE, Origin::Context { imported, .. }) => {
                Narrow((!imported).into())
            }
            (PointerAttribute::MEMPOOL_HANDLE, Origin::Pool { pool, .. }) => Wide(pool.0 as u64),
            (
                PointerAttribute::BUFFER_ID,
                Origin::Pool { id, .. } | Origin::Context { id: Some(id), .. },
            ) => Wide(id),
            _ => return None,
        })
    }
}

impl Memory {
    /// Describes `address` if gpuckpt serves it. The error is for an address that is ours but in no
    /// allocation, and which the driver would not know.
    pub fn pointer(&self, address: Address) -> Option<Result<Pointer, Code>> {
        let found = if let Some(ours) = self.allocations.read().containing(address) {
            let piece = ours.slab.as_ref().and_then(|slab| Some(slab.piece_at(address)?.1));
            let (context, imported) = (ours.context, ours.sharing.is_import());
            ours.range_at(address).map(|range| Pointer {
                range,
                sync_memops: piece.map_or(ours.sync_memops, |piece| piece.sync_memops),
                origin: Origin::Context { context, imported, id: piece.map(|piece| piece.id) },
            })
        } else {
            let mut pools = self.pools.lock();
            let arena = pools.arena_at(address)?;
            arena.live.range(..=address).next_back().map(|(&address, pooled)| Pointer {
                range: Span { address, len: pooled.size },
                sync_memops: pooled.sync_memops,
                origin: Origin::Pool { pool: arena.pool.unwrap_or_default(), id: pooled.id },
            })
        };
        Some(found.filter(|pointer| address < pointer.range.end()).ok_or(Code::INVALID_VALUE))
    }

    /// Sets `SYNC_MEMOPS`. Mapped memory has no such flag, so the whole context gets it.
    pub fn set_sync_memops(&self, pointer: Pointer, on: bool) -> CuResult {
        let start = pointer.range.address;
        let context = match pointer.origin {
            Origin::Context { context, .. } => context,
            Origin::Pool { .. } => self.driver.current()?.0,
        };
        if on {
            self.driver.sync_memops(context)?;
        }
        if let Some(ours) = self.allocations.write().containing_mut(start) {
            match ours.slab.as_mut().and_then(|slab| slab.pieces.get_mut(&start)) {
                Some(piece) => piece.sync_memops = on,
                None => ours.sync_memops = on,
            }
        }
        if let Some(arena) = self.pools.lock().arena_at(start) {
            arena.live.entry(start).and_modify(|pooled| pooled.sync_memops = on);
        }
        Ok(())
    }
}
