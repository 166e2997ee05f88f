//! What the driver has failed to take back.
//!
//! Nothing can be undone to make up for such a failure, and it may last. But a mapping that stays bars
//! the next one at its address, an imported handle that stays ruins the driver's restore, and memory must
//! not go while a copy may still use it. So each is noted, and settled before memory moves again.

use crate::{CallError, Code, Context, Device, Driver, MemHandle, Span, Stream, retry_once};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    ops::DerefMut,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

/// Something to give back. None of them ends with a context, so a later try cannot meet a stale handle.
pub enum Resource {
    /// A reference to physical memory.
    Handle(MemHandle),
    /// A mapping.
    Mapping(Span),
    /// Reserved addresses.
    Addresses(Span),
    /// A reference to a device's primary context.
    PrimaryContext(Device),
    /// Pinned host memory. The driver would take whatever came to its addresses for the old pages.
    Pinned(Box<dyn DerefMut<Target = [u8]> + Send>),
}

#[derive(Default)]
pub(crate) struct Leftovers {
    /// In the order in which they must go.
    queue: Mutex<VecDeque<Resource>>,
    /// Whether the wait for one of our streams has failed, so that its work may still run.
    has_work: AtomicBool,
}

impl Driver {
    /// Gives `resource` back, or else keeps it for [`Self::settle_leftovers`].
    pub fn give_back(&self, mut resource: Resource) -> Result<(), CallError> {
        let may_be_in_use = self.has_unfinished_work()
            && matches!(
                resource,
                Resource::Mapping(_) | Resource::Addresses(_) | Resource::Pinned(_)
            );
        let result = match may_be_in_use {
            true => Ok(()),
            false => retry_once(|| self.release(&mut resource)),
        };
        if may_be_in_use || result.is_err() {
            self.leftovers.queue.lock().push_back(resource);
        }
        result
    }

    /// Waits for the work that gpuckpt has queued on `stream`.
    pub fn finish(&self, stream: Stream) -> Result<(), CallError> {
        retry_once(|| self.cuStreamSynchronize(stream)).inspect_err(|error| {
            self.leftovers.has_work.fetch_or(!error.code.ends_the_context(), SeqCst);
        })
    }

    /// Whether a [`Self::finish`] has failed since the leftovers were settled.
    pub fn has_unfinished_work(&self) -> bool {
        self.leftovers.has_work.load(SeqCst)
    }

    /// Whether [`Self::settle_leftovers`] has anything to do.
    pub fn has_leftovers(&self) -> bool {
        self.has_unfinished_work() || !self.leftovers.queue.lock().is_empty()
    }

    /// Waits for unfinished work in all `contexts`, which must be at rest otherwise, and gives back what is
    /// left over. After a failure it can be called again.
    pub fn settle_leftovers(&self, contexts: &[Context]) -> Result<(), CallError> {
        if self.has_unfinished_work() {
            contexts.iter().try_for_each(|&context| self.synchronize(context))?;
            self.leftovers.has_work.store(false, SeqCst);
        }
        let release_all = || {
            let mut queue = self.leftovers.queue.lock();
            while let Some(resource) = queue.front_mut() {
                match self.release(resource) {
                    Err(error) if !error.code.says_it_is_gone() => return Err(error),
                    _ => queue.pop_front(),
                };
            }
            Ok(())
        };
        contexts.first().map_or_else(release_all, |&context| self.in_context(context, release_all))
    }

    fn release(&self, resource: &mut Resource) -> Result<(), CallError> {
        match resource {
            Resource::Handle(handle) => self.cuMemRelease(*handle),
            Resource::Mapping(span) => self.cuMemUnmap(span.address, span.len),
            Resource::Addresses(span) => self.cuMemAddressFree(span.address, span.len),
            Resource::PrimaryContext(device) => self.cuDevicePrimaryCtxRelease_v2(*device),
            // SAFETY: the driver only looks the address up, and no copy uses the memory any more.
            Resource::Pinned(memory) => unsafe { self.cuMemHostUnregister(memory.as_mut_ptr()) },
        }
    }
}

impl Code {
    /// Whether it is a kernel's fault or the like, after which the context runs nothing more.
    fn ends_the_context(self) -> bool {
        matches!(self.0.get(), 700 | 702 | 709 | 710 | 714..=719)
    }

    fn says_it_is_gone(self) -> bool {
        let unknown =
            [Self::INVALID_VALUE, Self::INVALID_CONTEXT, Self::HOST_MEMORY_NOT_REGISTERED];
        unknown.contains(&self) || self.ends_the_context()
    }
}
