//! The suspend and resume signals, and how they live beside the program's own handlers.

pub(crate) mod actions;
pub(crate) mod events;
pub(crate) mod handler_owner;
pub(crate) mod sigaction;
pub(crate) mod triggers;
