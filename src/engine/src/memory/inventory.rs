//! Accounts for a process's device memory: on the fast path, or left to the driver and why.

use super::{Memory, Shareable, sharing::loans::Loans};
use gpuckpt_cuda::{Device, ProcessState, Span};
use std::time::Duration;
use strum::IntoStaticStr;

/// How memory on the fast path came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// One `cuMemAlloc`.
    Allocation,
    /// One `cuMemCreate`.
    Handle,
    /// All large allocations of one pool.
    Pool,
}

/// Memory that gpuckpt moves itself.
#[derive(Clone, Copy, Debug)]
pub struct Tracked {
    /// How it came to be.
    pub kind: Kind,
    /// Its addresses. For a handle they are its first mapping's, and empty if it has none.
    pub span: Span,
    /// The bytes that the application asked for.
    pub size: usize,
    /// The device memory that it takes.
    pub mapped: usize,
    /// Where it lies.
    pub device: Device,
}

/// Why memory stays with the driver. Of several reasons, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    /// It is below the mapping granularity.
    Small,
    /// The device has no virtual memory management, or the driver refused such memory.
    NotRemappable,
    /// Remapping is turned off.
    RemapOff,
    /// It belongs to a context whose end gpuckpt would not see.
    UnknownContext,
    /// Its pool can be exported, has a size limit, or is special in another way.
    SpecialPool,
    /// A graph owns it.
    Graph,
    /// It backs a CUDA array.
    Array,
    /// It is managed memory.
    Managed,
    /// Another process may be using it.
    Exported,
    /// It is another process's.
    Imported,
    /// It is shared through a fabric handle.
    Fabric,
    /// It is a multicast object, or bound to one.
    Multicast,
    /// It is exported as a dma-buf.
    DmaBuf,
}

/// Memory that gpuckpt does not move.
#[derive(Clone, Copy, Debug)]
pub struct LeftToDriver {
    /// Its size, or 0 where the driver does not tell.
    pub size: usize,
    /// Where it lies.
    pub device: Device,
    /// Why gpuckpt stepped aside.
    pub reason: Reason,
}

impl LeftToDriver {
    /// Whether it takes GPU memory for good, and counts as this process's.
    pub fn takes_own_room(&self) -> bool {
        ![Reason::Imported, Reason::Managed].contains(&self.reason)
    }
}

/// Host memory from `cuMemCreate`. The driver's restore of a process that has any fails for good.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OnHost {
    pub size: usize,
    /// Whether gpuckpt can take it out of the driver's way.
    pub moves: bool,
}

/// What a suspend does with an allocation or a handle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Moves,
    /// Its owner moves it, and this process only unmaps it.
    Detaches,
    /// With the preloaded process that keeps it on the GPU, if one does.
    Stays(Reason, Option<u32>),
}

impl Standing {
    pub fn of(id: u64, pinned: Option<Reason>, borrowed: Option<Shareable>, loans: &Loans) -> Self {
        match (pinned, borrowed) {
            (Some(reason), _) => Self::Stays(reason, None),
            (_, Some(what)) if loans.is_in_party(what.pid) => Self::Detaches,
            (_, Some(what)) => Self::Stays(Reason::Imported, Some(what.pid)),
            _ => loans
                .outsider(id)
                .map_or(Self::Moves, |pid| Self::Stays(Reason::Exported, Some(pid))),
        }
    }
}

/// All device memory that the hooks have seen and that is not freed.
#[derive(Default)]
pub struct Inventory {
    /// What gpuckpt moves.
    pub tracked: Vec<Tracked>,
    /// What it does not.
    pub left: Vec<LeftToDriver>,
    /// A preloaded process that some of that is shared with.
    pub outsider: Option<u32>,
    pub(crate) on_host: Vec<OnHost>,
}

impl Inventory {
    pub(super) fn add(&mut self, memory: Tracked, standing: Standing) {
        match standing {
            Standing::Stays(reason, outsider) => {
                self.outsider = self.outsider.or(outsider);
                self.left.push(LeftToDriver { size: memory.mapped, device: memory.device, reason })
            }
            Standing::Moves => self.tracked.push(memory),
            Standing::Detaches => {}
        }
    }
}

impl Memory {
    /// Takes stock, without a driver call.
    pub fn inventory(&self) -> Inventory {
        std::iter::repeat(Duration::from_secs(60))
            .find_map(|wait| self.try_inventory(wait))
            .unwrap_or_default()
    }

    /// The same, unless a table stays locked for `wait`, as it does across some driver calls.
    pub fn try_inventory(&self, wait: Duration) -> Option<Inventory> {
        let mut inventory = Inventory::default();
        let allocations = self.allocations.try_read_for(wait)?;
        for ours in allocations.ours.values() {
            let (span, size, device) = (ours.span, ours.size, ours.device());
            if let Some(slab) = ours.slab.as_ref().filter(|_| ours.is_left_as_small()) {
                let sizes = slab.pieces.values().map(|piece| piece.size);
                inventory.left.extend(sizes.map(|size| LeftToDriver {
                    size,
                    device,
                    reason: Reason::Small,
                }));
                continue;
            }
            inventory.add(
                Tracked { kind: Kind::Allocation, span, size, mapped: span.len, device },
                ours.standing(&self.loans),
            );
        }
        inventory.left.extend(allocations.drivers.values().map(|&(left, _)| left));
        drop(allocations);
        self.handles.try_lock_for(wait)?.take_stock(&mut inventory, &self.loans);
        inventory.tracked.extend(
            self.pools.table.try_lock_for(wait)?.arenas.iter().filter_map(|arena| arena.summary()),
        );
        Some(inventory)
    }

    /// Whether the driver's own checkpoint would break: anything is imported, exported or on the host.
    pub fn is_beyond_the_driver(&self, inventory: &Inventory) -> bool {
        self.has_imported_events()
            || !inventory.on_host.is_empty()
            || self.has_foreign()
            || inventory.left.iter().any(|left| left.reason >= Reason::Exported)
    }

    /// Asks the driver what it holds for graphs. The caller must be inside the gate.
    pub fn graph_memory(&self) -> Vec<LeftToDriver> {
        // An outside caller may have locked the process, and then the questions would wait.
        if self.driver.own_process().state().is_ok_and(|state| state != ProcessState::RUNNING) {
            return Vec::new();
        }
        let held = |device| {
            let size = self.driver.graph_bytes(device).ok().filter(|&size| size > 0)? as usize;
            Some(LeftToDriver { size, device, reason: Reason::Graph })
        };
        self.driver.devices().into_iter().flatten().filter_map(held).collect()
    }
}
