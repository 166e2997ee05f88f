//! Serves the application's memory calls so that the memory can leave the GPU and be mapped again.
//!
//! There is a module for each family of calls. Where a method takes the driver's own call as a
//! closure, it runs that call if it steps aside.

mod allocations;
mod arena;
mod ceilings;
mod contexts;
mod foreign;
mod handle_table;
mod handles;
mod inventory;
mod managed;
mod marks;
mod peers;
mod pointers;
mod pools;
mod room;
mod sharing;
mod slab;
mod small;
pub(crate) mod sync_lock;
mod teardown;
mod uploads;

pub use foreign::Foreign;
pub use inventory::{Inventory, Kind, LeftToDriver, Reason, Tracked};
pub(crate) use marks::Marked;
pub use pointers::{Pointer, PointerValue};
pub use room::{Restores, RoomMaker};
pub use sharing::ipc::IpcHandle;
pub use sharing::loans::{Export, Neighbours, NewDescriptor, Shareable};

use crate::block::Block;
use gpuckpt_cuda::{Address, CallError, Code, Context, Device, Driver, Event, Span};
use parking_lot::{Mutex, RwLock};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{SystemTime, UNIX_EPOCH},
};

/// Which memory is served so that it can be remapped. The driver serves the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remap {
    /// None. The driver's allocations are only counted.
    Off,
    /// All but the allocations under the mapping granularity.
    Large,
    /// Those too.
    All,
}

/// A process's device memory.
pub struct Memory {
    pub(crate) driver: &'static Driver,
    pub(crate) contexts: contexts::Contexts,
    pub(crate) loans: sharing::loans::Loans,
    pub(crate) restores: &'static dyn Restores,
    /// `None` unless the process shares its GPUs.
    room_maker: Option<&'static dyn RoomMaker>,
    /// No other lock is taken while it is held.
    used_gpus: Mutex<BTreeMap<Device, room::UsedGpu>>,
    /// How much it could have of each shared GPU. Likewise.
    ceilings: Mutex<BTreeMap<Device, usize>>,
    /// By how much the driver's allocations have grown since one last waited for `restores`.
    unasked_bytes: AtomicUsize,
    remap: Remap,
    /// Locked before `allocations`, where both are.
    peers: RwLock<peers::Peers>,
    allocations: RwLock<allocations::Allocations>,
    /// Freed by the application, but perhaps still in use on the GPU.
    deferred: Mutex<Vec<allocations::Allocation>>,
    handles: Mutex<handle_table::Handles>,
    pools: pools::Pools,
    uploads: uploads::Uploads,
    /// No other lock is taken while it is held.
    marks: marks::Marks,
    graphics_resources: AtomicUsize,
    managed_variables: Mutex<BTreeSet<Address>>,
    shared_events: RwLock<BTreeMap<Event, sharing::events::SharedEvent>>,
    /// The ids of the blocks that the keeper has made. No other lock is taken while it is held.
    foreign: RwLock<BTreeSet<u64>>,
    last_id: AtomicU64,
}

impl Memory {
    /// Starts with no allocations.
    pub fn new(
        driver: &'static Driver,
        neighbours: &'static dyn Neighbours,
        restores: &'static dyn Restores,
        room_maker: Option<&'static dyn RoomMaker>,
        remap: Remap,
    ) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self {
            driver,
            contexts: contexts::Contexts::new(driver),
            loans: sharing::loans::Loans::new(neighbours),
            restores,
            room_maker,
            ceilings: Mutex::default(),
            used_gpus: Mutex::default(),
            unasked_bytes: AtomicUsize::new(0),
            remap,
            peers: RwLock::default(),
            allocations: RwLock::default(),
            deferred: Mutex::default(),
            handles: Mutex::default(),
            pools: pools::Pools::default(),
            uploads: uploads::Uploads::default(),
            marks: marks::Marks::default(),
            graphics_resources: AtomicUsize::new(0),
            managed_variables: Mutex::default(),
            shared_events: RwLock::default(),
            foreign: RwLock::default(),
            last_id: AtomicU64::new(now.as_nanos() as u64),
        }
    }

    /// Notes that a resource of a graphics API was registered, or else unregistered.
    pub fn count_graphics_resource(&self, registered: bool) {
        let change = |count: usize| count.checked_add_signed(if registered { 1 } else { -1 });
        let _ = self.graphics_resources.fetch_update(Relaxed, Relaxed, change);
    }

    pub(crate) fn has_graphics_resources(&self) -> bool {
        self.graphics_resources.load(Relaxed) > 0
    }

    /// Fails the calls that wait in the engine for the gate to open, and those that come to wait.
    pub fn refuse_waiting_calls(&self) {
        self.contexts.sync_lock.refuse();
    }

    /// Frees what is only cached, and describes the rest. The application must be at rest.
    pub(crate) fn blocks(&self) -> Vec<Block> {
        self.release_deferred_held();
        self.release_orphans();
        self.empty_pools();
        let mut blocks = self.allocation_blocks();
        blocks.extend(self.handles.lock().blocks(&self.loans));
        blocks.extend(self.pool_blocks());
        let foreign = self.foreign.read();
        blocks.iter_mut().for_each(|block| block.is_foreign = foreign.contains(&block.id));
        blocks
    }

    /// Gives the driver what it has failed to take back. The application must be at rest.
    pub(crate) fn settle_leftovers(&self) -> Result<(), CallError> {
        if !self.driver.has_leftovers() {
            return Ok(());
        }
        let contexts =
            Vec::from_iter(self.contexts.live()?.into_iter().map(|(context, _)| context));
        self.driver.settle_leftovers(&contexts)
    }

    /// The device and the context of each that the application has. It must not be suspended.
    pub fn contexts(&self) -> Vec<(Context, Device)> {
        self.contexts.live().unwrap_or_default()
    }

    /// The processes that this one has left the GPU with.
    pub fn party(&self) -> Vec<u32> {
        self.loans.party()
    }

    /// Drops what is noted about addresses whose memory is freed, or new.
    fn forget(&self, span: Span) {
        self.uploads.forget(span);
        self.marks.forget(span);
    }

    /// A number that is neither one of the driver's ids, nor an earlier process's with this pid.
    fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Runs an allocation. As the driver does, it takes spare memory before it gives up.
    fn with_spare_memory<T, E: Copy + Into<Code>>(
        &self,
        allocate: impl Fn() -> Result<T, E>,
    ) -> Result<T, E> {
        match allocate() {
            Err(error)
                if error.into() == Code::OUT_OF_MEMORY
                    && (self.empty_pools() | self.release_orphans()) =>
            {
                allocate()
            }
            result => result,
        }
    }
}
