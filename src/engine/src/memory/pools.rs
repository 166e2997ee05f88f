//! Stream-ordered pools. The driver's pool keeps the settings and the small allocations, and an
//! [`Arena`] beside it takes the large ones.

use super::{
    LeftToDriver, Memory, Reason,
    arena::{Arena, Pooled},
};
use crate::block::Block;
use gpuckpt_cuda::{
    Address, AllocationProp, Code, CuResult, Device, Pool, PoolAttribute, PoolProps, Stream,
};
use parking_lot::{Mutex, MutexGuard};
use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

#[derive(Default)]
pub(super) struct Table {
    pub arenas: Vec<Arena>,
    created: BTreeMap<Pool, PoolProps>,
}

#[derive(Default)]
pub(super) struct Pools {
    pub table: Mutex<Table>,
    /// Whether a synchronise might find memory to release. It spares the others the lock.
    may_release: AtomicBool,
}

impl Pools {
    pub fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }
}

impl Table {
    fn arena_of(&mut self, pool: Pool) -> Option<&mut Arena> {
        self.arenas.iter_mut().find(|arena| arena.pool == Some(pool))
    }

    pub fn arena_at(&mut self, address: Address) -> Option<&mut Arena> {
        self.arenas.iter_mut().find(|arena| arena.span.range().contains(&address))
    }
}

impl Memory {
    /// `cuMemAllocFromPoolAsync`, or without a pool `cuMemAllocAsync`.
    pub fn allocate_on_stream(
        &self,
        size: usize,
        pool: Option<Pool>,
        stream: Stream,
        by_driver: impl Fn() -> Result<Address, Code>,
    ) -> Result<Address, Code> {
        let driver = self.driver;
        // Under a capture the allocation is the graph's.
        let (Ok(false), Ok((_, device))) =
            (driver.is_capturing(stream), driver.stream_context(stream))
        else {
            return by_driver();
        };
        let pool = pool.map_or_else(|| driver.current_pool(device), Ok).unwrap_or_default();
        let described = self.describe(pool);
        let (device, ordinary) = described.unwrap_or((device, false));
        let reason = match self.mapped_size(size, device) {
            Ok(_) if !ordinary => Reason::SpecialPool,
            Ok(_) => match self.allocate_pooled(size, pool, device, stream) {
                Ok(address) => return Ok(address),
                Err(Code::DEINITIALIZED) => return Err(Code::DEINITIALIZED),
                Err(_) => Reason::NotRemappable,
            },
            Err(reason) => reason,
        };
        let address = self.allocate_by_driver(size, device, by_driver)?;
        // A managed pool may be one of the driver's defaults, and may have no location.
        if !ordinary && address != 0 && driver.is_managed(address) {
            self.note_drivers(
                address,
                LeftToDriver { size, device, reason: Reason::Managed },
                None,
            );
        } else if address != 0 && described.is_some() {
            self.note_drivers(address, LeftToDriver { size, device, reason }, None);
        }
        Ok(address)
    }

    /// Notes a pool from `cuMemPoolCreate`.
    pub fn pool_created(&self, pool: Pool, props: PoolProps) {
        self.pools.lock().created.insert(pool, props);
    }

    /// `cuMemPoolDestroy`. The pool's allocations live on until they are freed.
    pub fn destroy_pool(&self, pool: Pool, destroy: impl FnOnce() -> CuResult) -> CuResult {
        let mut pools = self.pools.lock();
        destroy()?;
        pools.created.remove(&pool);
        if let Some(arena) = pools.arena_of(pool) {
            arena.pool = None;
        }
        self.release_above_thresholds(&mut pools);
        Ok(())
    }

    /// Follows a `cuMemPoolTrimTo` that the driver has carried out for its part.
    pub fn trim_pool(&self, pool: Pool, keep: u64) {
        if let Some(arena) = self.pools.lock().arena_of(pool) {
            arena.trim(self.our_share(pool, keep));
        }
    }

    /// Follows a `cuMemPoolSetAccess` that the driver has accepted.
    pub fn pool_access_changed(&self, pool: Pool) -> CuResult {
        Ok(self.pools.lock().arena_of(pool).map_or(Ok(()), |arena| arena.update_access(pool))?)
    }

    /// Follows a `cuMemPoolSetAttribute` that the driver has accepted. It resets a high mark.
    pub fn pool_attribute_set(&self, pool: Pool, attribute: PoolAttribute) {
        if let Some(arena) = self.pools.lock().arena_of(pool) {
            match attribute {
                PoolAttribute::USED_MEM_HIGH => arena.peaks[0] = arena.used(),
                PoolAttribute::RESERVED_MEM_HIGH => arena.peaks[1] = arena.reserved(),
                _ => self.pools.may_release.store(true, Relaxed),
            }
        }
    }

    /// What to add to the driver's answer for one of a pool's sizes.
    pub fn pool_bytes(&self, pool: Pool, attribute: PoolAttribute) -> Option<u64> {
        let mut pools = self.pools.lock();
        let arena = pools.arena_of(pool)?;
        match attribute {
            PoolAttribute::USED_MEM_CURRENT => Some(arena.used()),
            PoolAttribute::RESERVED_MEM_CURRENT => Some(arena.reserved()),
            PoolAttribute::USED_MEM_HIGH => Some(arena.peaks[0]),
            PoolAttribute::RESERVED_MEM_HIGH => Some(arena.peaks[1]),
            _ => None,
        }
    }

    /// Notes a stream's, an event's or a context's synchronise, at which pools release memory.
    #[inline]
    pub fn synchronized(&self) {
        if self.pools.may_release.load(Relaxed) {
            self.release_above_thresholds(&mut self.pools.lock());
        }
    }

    pub(super) fn is_pooled(&self, address: Address) -> bool {
        self.pools.lock().arena_at(address).is_some()
    }

    pub(super) fn free_pooled(&self, address: Address, stream: Option<Stream>) -> CuResult {
        let mut pools = self.pools.lock();
        let arena = pools.arena_at(address).ok_or(Code::INVALID_VALUE)?;
        self.forget(arena.free(address, stream, self.new_id())?);
        self.pools.may_release.store(true, Relaxed);
        if stream.is_none() {
            self.release_above_thresholds(&mut pools);
        }
        Ok(())
    }

    /// Waits for the pending frees, and releases all spare memory. Returns whether there was any.
    pub(super) fn empty_pools(&self) -> bool {
        let mut released = false;
        for arena in &mut self.pools.lock().arenas {
            let before = arena.reserved();
            let wait = |event| _ = self.driver.cuEventSynchronize(event);
            self.driver.beside_captures(|| arena.pending_events().for_each(wait));
            arena.trim(0);
            released |= arena.reserved() < before;
        }
        released
    }

    pub(super) fn pool_blocks(&self) -> Vec<Block> {
        self.pools.lock().arenas.iter().flat_map(Arena::blocks).collect()
    }

    /// A pool's device, and whether an arena can stand in for it. `None` for a pool on the host.
    fn describe(&self, pool: Pool) -> Option<(Device, bool)> {
        if let Some(props) = self.pools.lock().created.get(&pool) {
            let device = props.location.device()?;
            let plain = (AllocationProp::on(device).kind, 0, [0; _]);
            return Some((device, (props.kind, props.handle_types, props.options) == plain));
        }
        // Asking for a default pool may start a context, so only devices that have one are asked.
        let mut devices = self.contexts.live().ok()?.into_iter().map(|(_, device)| device);
        let device = devices.find(|&device| self.driver.default_pool(device) == Ok(pool))?;
        let AllocationProp { kind, location, .. } = AllocationProp::on(device);
        self.pool_created(pool, PoolProps { kind, handle_types: 0, location, options: [0; _] });
        Some((device, true))
    }

    fn allocate_pooled(
        &self,
        size: usize,
        pool: Pool,
        device: Device,
        stream: Stream,
    ) -> Result<Address, Code> {
        let allocation = Pooled { size, id: self.new_id(), sync_memops: false };
        let allocate = |may_grow| {
            let mut pools = self.pools.lock();
            if pools.arena_of(pool).is_none() {
                pools.arenas.push(Arena::new(self.driver, pool, device)?);
            }
            let arena = pools.arena_of(pool).ok_or(Code::UNKNOWN)?;
            match arena.allocate(allocation, stream, false, may_grow) {
                Err(code) if code != Arena::MUST_GROW => {
                    arena.allocate(allocation, stream, true, may_grow)
                }
                served => served,
            }
        };
        self.with_spare_memory(|| match allocate(false) {
            Err(Arena::MUST_GROW) => self.taking_room(device, size, || allocate(true)),
            served => served,
        })
    }

    /// Of the bytes that a pool is to keep, those that the driver's part does not account for.
    fn our_share(&self, pool: Pool, keep: u64) -> u64 {
        keep.saturating_sub(
            self.driver.pool_bytes(pool, PoolAttribute::RESERVED_MEM_CURRENT).unwrap_or(0),
        )
    }

    fn release_above_thresholds(&self, pools: &mut Table) {
        let mut may_release = false;
        pools.arenas.retain_mut(|arena| {
            let threshold =
                |pool| self.driver.pool_bytes(pool, PoolAttribute::RELEASE_THRESHOLD).unwrap_or(0);
            let keep = arena.pool.map_or(0, |pool| self.our_share(pool, threshold(pool)));
            if arena.has_spare() && arena.reserved() > keep {
                arena.trim(keep);
                may_release |= arena.pending_events().next().is_some();
            }
            let is_over = arena.pool.is_none() && arena.reserved() == 0;
            !(is_over && self.driver.cuMemAddressFree(arena.span.address, arena.span.len).is_ok())
        });
        self.pools.may_release.store(may_release, Relaxed);
    }
}
