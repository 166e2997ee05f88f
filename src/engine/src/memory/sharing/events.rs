//! The events that the process shares with others.

use crate::memory::Memory;
use gpuckpt_cuda::{Context, Event};

pub(in crate::memory) struct SharedEvent {
    pub context: Context,
    is_imported: bool,
}

impl Memory {
    /// Notes an event from `cuIpcOpenEventHandle`, or else one given to `cuIpcGetEventHandle`.
    pub fn event_shared(&self, event: Event, is_imported: bool) {
        let context = self.driver.current().unwrap_or_default().0;
        self.shared_events.write().entry(event).or_insert(SharedEvent { context, is_imported });
    }

    /// Comes before `cuEventDestroy`, after which another event may get the same handle.
    pub fn forget_event(&self, event: Event) {
        if self.shares_event(event) {
            self.shared_events.write().remove(&event);
        }
    }

    /// Whether another process may record it.
    pub fn shares_event(&self, event: Event) -> bool {
        self.shared_events.read().contains_key(&event)
    }

    pub(crate) fn has_imported_events(&self) -> bool {
        self.shared_events.read().values().any(|event| event.is_imported)
    }
}
