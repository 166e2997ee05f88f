//! Sharing through loans: the owner's answers, and handles that travel as descriptors.

use crate::memory::{
    Export, Memory, Reason, Shareable,
    allocations::Allocation,
    handle_table::{Entry, virtual_handle},
};
use crate::{Obstacle, block::Block};
use gpuckpt_cuda::{AllocationProp, CallError, Code, MemHandle, Resource};
use std::{collections::BTreeSet, os::fd::AsFd};

impl Memory {
    /// Lends memory to process `borrower`. The caller must be inside the gate.
    pub fn lend(&self, what: Shareable, borrower: u32) -> Result<Export, Code> {
        // The loan comes first, so that the memory outlives a free that comes in between.
        self.loans.add(what.id, borrower);
        let export = self.export(what).inspect_err(|_| self.loans.remove(what.id, borrower))?;
        self.handles.lock().claim(what);
        Ok(export)
    }

    /// Gives a borrower that has detached the memory of its loan. `NOT_READY` means that it is away.
    pub fn lend_again(&self, what: Shareable, borrower: u32) -> Result<Export, Code> {
        self.loans.attach(what.id, borrower).and_then(|()| self.export(what))
    }

    /// Notes that process `borrower` has none of our memory mapped.
    pub fn borrower_detached(&self, borrower: u32) {
        self.loans.detach(borrower);
    }

    /// Ends a loan. [`Self::release_orphans`] should follow.
    pub fn take_back(&self, what: Shareable, borrower: u32) {
        self.loans.remove(what.id, borrower);
    }

    /// Releases what was only kept for loans that have ended, and returns whether there was any.
    /// The caller must be inside the gate.
    pub fn release_orphans(&self) -> bool {
        self.loans.forget_the_dead();
        let orphans = self.handles.lock().take_unused(&self.loans);
        let any = !orphans.is_empty();
        orphans.into_iter().for_each(|orphan| _ = orphan.release(self.driver));
        any
    }

    /// Notes that the application has exported a handle as a descriptor. `mark` writes its name on
    /// the descriptor, and says whether that worked.
    ///
    /// The memory stays on the GPU until a preloaded process has borrowed it by that name.
    pub fn handle_exported(&self, handle: MemHandle, mark: impl FnOnce(Shareable) -> bool) {
        let mut handles = self.handles.lock();
        if !handles.new_export(handle).is_some_and(mark) {
            handles.pin(handle, Reason::Exported);
        }
    }

    /// `cuMemImportFromShareableHandle` of a descriptor that has a name. `None` if the owner does not
    /// know it, and the driver is to import the descriptor.
    pub fn import_handle(&self, what: Shareable) -> Option<Result<MemHandle, Code>> {
        if what.pid == std::process::id() {
            return self.handles.lock().import_own(what).map(Ok);
        }
        let (export, borrowed) = match self.loans.borrow(what) {
            Ok(loan) => loan,
            // The descriptor may be older than the memory, so only the owner's word counts.
            Err(code) => return (code != Code::INVALID_HANDLE).then_some(Err(code)),
        };
        Some(self.driver.import(export.descriptor.as_fd()).map_err(Code::from).map(|real| {
            let prop = AllocationProp::on(self.driver.current().unwrap_or_default().1);
            let entry = Entry::of(real, prop, export.mapped).borrowed(borrowed);
            let handle = virtual_handle(self.new_id());
            self.handles.lock().insert(handle, entry);
            handle
        }))
    }

    /// A new descriptor of our own memory.
    pub(crate) fn export(&self, what: Shareable) -> Result<Export, Code> {
        let (driver, allocations) = (self.driver, self.allocations.read());
        let found = allocations.ours.get(&what.address);
        if let Some(ours) = found.filter(|ours| ours.id == what.id && !ours.sharing.is_import()) {
            let descriptor = driver.in_context(ours.context, || {
                let handle = driver.retain(what.address)?;
                let descriptor = driver.export(handle);
                driver.give_back(Resource::Handle(handle)).and(descriptor)
            })?;
            return Ok(Export { descriptor, size: ours.size, mapped: ours.span.len });
        }
        drop(allocations);
        self.in_any_context(|| {
            let handles = self.handles.lock();
            let (real, size) = handles.own(virtual_handle(what.id)).ok_or(Code::INVALID_HANDLE)?;
            Ok(Export { descriptor: driver.export(real)?, size, mapped: size })
        })
    }

    /// Keeps the memory of an allocation that is being freed for those that have borrowed it.
    pub(in crate::memory) fn keep_for_borrowers(
        &self,
        allocation: &Allocation,
    ) -> Result<(), CallError> {
        if self.loans.is_lent(allocation.id) {
            let real = self.driver.retain(allocation.span.address)?;
            let entry = Entry::of(real, allocation.prop, allocation.span.len).orphaned();
            self.handles.lock().insert(virtual_handle(allocation.id), entry);
        }
        Ok(())
    }

    /// What is borrowed from the party. The application must be at rest.
    pub(crate) fn borrowed_blocks(&self) -> Result<Vec<(Shareable, Block)>, Obstacle> {
        let mut all = self.borrowed_allocations();
        all.extend(self.handles.lock().borrowed());
        all.retain(|(what, _)| self.loans.is_in_party(what.pid));
        all.into_iter()
            .map(|(what, block)| Ok((what, block.ok_or(Obstacle::PinnedImport)?)))
            .collect()
    }

    /// Whether it has lent memory, or has borrowed any from its party.
    pub(crate) fn has_loans(&self) -> bool {
        self.loans.has_borrowers() || !self.borrowed_blocks().is_ok_and(|all| all.is_empty())
    }

    /// The handles that move, and of which the application may have descriptors.
    pub(crate) fn exported_handles(&self) -> BTreeSet<(u32, u64)> {
        self.handles.lock().exported(&self.loans)
    }

    /// Runs `work` with one of the application's contexts current, if it has one.
    pub(crate) fn in_any_context<T, E: From<CallError>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        match self.contexts.live()?.first() {
            Some(&(context, _)) => self.driver.in_context(context, work),
            None => work(),
        }
    }
}
