//! The memory that a process has borrowed from its party. The owners save it, so a cycle only unmaps
//! it and maps it again.

use crate::{Cause, Memory, Shareable, block::Block};
use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    collections::BTreeSet,
    os::fd::{AsFd, OwnedFd},
};

#[derive(Default)]
pub(crate) struct Borrowings(pub Vec<(Shareable, Block)>);

impl Borrowings {
    /// Unmaps the borrowed memory, keeps its addresses, and tells its owners.
    pub fn detach(&mut self, memory: &Memory) -> Result<(), Cause> {
        let neighbours = memory.loans.neighbours;
        self.0.iter_mut().try_for_each(|(_, block)| block.release(memory.driver))?;
        neighbours.replace_descriptors(&self.handles(), &placeholder)?;
        // Another member may have lent memory by an answer that never arrived.
        let owners = self.owners();
        let is_other = |pid: &u32| *pid != std::process::id() && !owners.contains(pid);
        for member in memory.loans.party().into_iter().filter(is_other) {
            let _ = neighbours.report_detached(member);
        }
        self.each_owner(|owner| neighbours.report_detached(owner))
    }

    /// Fails if an owner of borrowed memory has ended.
    pub fn check_owners_live(&self, memory: &Memory) -> Result<(), Cause> {
        let is_alive = |owner| memory.loans.neighbours.is_alive(owner);
        self.each_owner(|owner| {
            is_alive(owner).then_some(()).ok_or("that process has ended".into())
        })
    }

    /// Fails unless every owner of borrowed memory comes back with the `party`, or is back.
    pub fn check_owners(&self, memory: &Memory, party: &[u32]) -> Result<(), Cause> {
        let check = |owner| memory.loans.neighbours.check_is_whole(owner);
        self.each_owner(|owner| if party.contains(&owner) { Ok(()) } else { check(owner) })
    }

    /// Maps the borrowed memory that is not mapped.
    pub fn attach(&mut self, memory: &Memory) -> Result<(), Cause> {
        if self.0.is_empty() {
            return Ok(());
        }
        memory.settle_leftovers()?;
        let (driver, neighbours) = (memory.driver, memory.loans.neighbours);
        let borrow = |what: Shareable| {
            neighbours.borrow_again(what).map_err(|why| Cause::Owner { owner: what.pid, why })
        };
        memory.in_any_context(|| {
            self.0.iter_mut().try_for_each(|(what, block)| {
                block
                    .restore_from(driver, || Ok::<_, Cause>(driver.import(borrow(*what)?.as_fd())?))
            })
        })?;
        neighbours.replace_descriptors(&self.handles(), &borrow)
    }

    fn handles(&self) -> BTreeSet<(u32, u64)> {
        let exports = self.0.iter().filter(|(what, _)| what.is_export());
        exports.map(|(what, _)| (what.pid, what.id)).collect()
    }

    fn owners(&self) -> BTreeSet<u32> {
        self.0.iter().map(|(what, _)| what.pid).collect()
    }

    fn each_owner(&self, work: impl Fn(u32) -> Result<(), String>) -> Result<(), Cause> {
        self.owners()
            .into_iter()
            .try_for_each(|owner| work(owner).map_err(|why| Cause::Owner { owner, why }))
    }
}

/// Stands in for a descriptor of the application's, which would keep the memory on the GPU.
pub(crate) fn placeholder(_: Shareable) -> Result<OwnedFd, Cause> {
    memfd_create("gpuckpt-suspended", MemfdFlags::CLOEXEC)
        .map_err(|errno| Cause::Host { what: "a descriptor".into(), source: errno.into() })
}
