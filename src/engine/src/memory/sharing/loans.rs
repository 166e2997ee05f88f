//! Who has borrowed which of our memory, and how memory is borrowed from others.
//!
//! The owner saves shared memory, and keeps it for as long as anybody has borrowed it. Two rules keep
//! the processes on the same bytes, whatever becomes of their controller: the owner lets go of the
//! memory only after every borrower has, and lends it again only once every byte is back.

use crate::Cause;
use gpuckpt_cuda::{Address, Code};
use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::OwnedFd,
};

/// Names one allocation or handle of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shareable {
    /// The owner.
    pub pid: u32,
    /// An allocation's address in the owner. For a handle, the number of the export.
    pub address: Address,
    /// Tells it from everything else that the owner has had.
    pub id: u64,
}

impl Shareable {
    /// The exports of a handle are numbered below this, and device addresses lie above it.
    pub const EXPORTS: u64 = 1 << 24;

    /// Whether it is a handle's, and so travels as a descriptor.
    pub fn is_export(self) -> bool {
        self.address < Self::EXPORTS
    }
}

/// What the owner sends to a borrower.
pub struct Export {
    /// The physical memory.
    pub descriptor: OwnedFd,
    /// The size that the owner asked for.
    pub size: usize,
    /// The size of the physical memory.
    pub mapped: usize,
}

/// Makes a descriptor to stand for an export.
pub type NewDescriptor<'a> = &'a dyn Fn(Shareable) -> Result<OwnedFd, Cause>;

/// Reaches the other preloaded processes. An error's text says why one could not help.
pub trait Neighbours: Sync {
    /// Whether a process has not ended.
    fn is_alive(&self, pid: u32) -> bool;
    /// Fails unless a process has its memory on the GPU.
    fn check_is_whole(&self, pid: u32) -> Result<(), String>;
    /// Starts a loan. That waits while the owner is suspended. `INVALID_HANDLE` means that there is no
    /// such memory, and another code that the owner has not answered.
    fn borrow(&self, what: Shareable) -> Result<Export, Code>;
    /// Ends a loan.
    fn give_back(&self, what: Shareable);
    /// Tells an owner that nothing of its is mapped here any more.
    fn report_detached(&self, owner: u32) -> Result<(), String>;
    /// Asks for the memory of a loan again.
    fn borrow_again(&self, what: Shareable) -> Result<OwnedFd, String>;
    /// Puts a new descriptor in the place of each that the application has of these handles, which
    /// are given by their owners and ids.
    fn replace_descriptors(
        &self,
        handles: &BTreeSet<(u32, u64)>,
        new: NewDescriptor,
    ) -> Result<(), Cause>;
}

/// In the borrower: a loan, which ends when this is dropped. That waits for the owner, so no table
/// may be locked then.
pub(in crate::memory) struct Borrowed {
    pub what: Shareable,
    neighbours: &'static dyn Neighbours,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.neighbours.give_back(self.what);
    }
}

#[derive(Default)]
struct Table {
    /// The borrowers of each id, once for each loan.
    lent: BTreeMap<u64, Vec<u32>>,
    /// The borrowers that have none of our memory mapped.
    detached: BTreeSet<u32>,
    /// The processes that leave the GPU together with this one.
    party: Vec<u32>,
    /// Whether the device may lack some of our bytes.
    away: bool,
    /// Whether a borrower may have written to the device since the image was begun.
    disturbed: bool,
}

/// No other lock is taken while this one is held.
pub(crate) struct Loans {
    pub neighbours: &'static dyn Neighbours,
    table: Mutex<Table>,
}

impl Loans {
    pub fn new(neighbours: &'static dyn Neighbours) -> Self {
        Self { neighbours, table: Mutex::default() }
    }

    /// Sets the processes that leave the GPU together with this one.
    pub fn set_party(&self, party: Vec<u32>) {
        self.table.lock().party = party;
    }

    pub fn is_in_party(&self, pid: u32) -> bool {
        self.table.lock().party.contains(&pid)
    }

    pub fn party(&self) -> Vec<u32> {
        self.table.lock().party.clone()
    }

    pub fn set_disturbed(&self, disturbed: bool) {
        self.table.lock().disturbed = disturbed;
    }

    /// Makes sure that no borrower uses the memory that is about to go, or gets it from now on.
    /// Returns whether one may have written to it since the image was begun.
    pub fn seal(&self) -> Result<bool, Cause> {
        let mut table = self.table.lock();
        let borrowers = table.lent.values().flatten().copied();
        let attached: BTreeSet<_> = borrowers
            .filter(|pid| table.party.contains(pid) && !table.detached.contains(pid))
            .collect();
        if let Some(&pid) = attached.iter().find(|&&pid| self.neighbours.is_alive(pid)) {
            return Err(Cause::StillBorrowed(pid));
        }
        table.away = true;
        Ok(table.disturbed || !attached.is_empty())
    }

    /// Notes that every byte is back.
    pub fn unseal(&self) {
        self.table.lock().away = false;
    }

    pub(in crate::memory) fn borrow(&self, what: Shareable) -> Result<(Export, Borrowed), Code> {
        let neighbours = self.neighbours;
        neighbours.borrow(what).map(|export| (export, Borrowed { what, neighbours }))
    }

    pub(in crate::memory) fn has_borrowers(&self) -> bool {
        !self.table.lock().lent.is_empty()
    }

    pub(in crate::memory) fn is_lent(&self, id: u64) -> bool {
        self.find_borrower(id, |_, _| true).is_some()
    }

    /// A borrower of `id` that is not in the party, and so keeps the memory on the GPU.
    pub(in crate::memory) fn outsider(&self, id: u64) -> Option<u32> {
        self.find_borrower(id, |table, pid| !table.party.contains(&pid))
    }

    pub(in crate::memory) fn add(&self, id: u64, borrower: u32) {
        let mut table = self.table.lock();
        table.lent.entry(id).or_default().push(borrower);
        table.detached.remove(&borrower);
    }

    pub(in crate::memory) fn remove(&self, id: u64, borrower: u32) {
        let mut table = self.table.lock();
        table.disturbed = true;
        let borrowers = table.lent.entry(id).or_default();
        if let Some(index) = borrowers.iter().position(|&pid| pid == borrower) {
            borrowers.swap_remove(index);
        }
        if borrowers.is_empty() {
            table.lent.remove(&id);
        }
    }

    /// Ends the loans of the processes that have ended.
    pub(in crate::memory) fn forget_the_dead(&self) {
        let Table { lent, detached, .. } = &mut *self.table.lock();
        let mut alive: BTreeSet<_> = lent.values().flatten().copied().collect();
        alive.retain(|&pid| self.neighbours.is_alive(pid));
        detached.retain(|pid| alive.contains(pid));
        lent.retain(|_, borrowers| {
            borrowers.retain(|pid| alive.contains(pid));
            !borrowers.is_empty()
        });
    }

    pub(in crate::memory) fn detach(&self, borrower: u32) {
        self.table.lock().detached.insert(borrower);
    }

    /// Lets a borrower have the memory of its loan again, if that is on the GPU.
    pub(in crate::memory) fn attach(&self, id: u64, borrower: u32) -> Result<(), Code> {
        let mut table = self.table.lock();
        if !table.lent.get(&id).is_some_and(|borrowers| borrowers.contains(&borrower)) {
            return Err(Code::INVALID_HANDLE);
        }
        if table.away {
            return Err(Code::NOT_READY);
        }
        table.detached.remove(&borrower);
        table.disturbed = true;
        Ok(())
    }

    fn find_borrower(&self, id: u64, counts: impl Fn(&Table, u32) -> bool) -> Option<u32> {
        let table = self.table.lock();
        let mut borrowers = table.lent.get(&id)?.iter().copied();
        borrowers.find(|&pid| counts(&table, pid) && self.neighbours.is_alive(pid))
    }
}
