//! Memory and events that the process shares with others.

pub(super) mod events;
pub(super) mod holders;
pub(super) mod ipc;
mod lending;
pub(crate) mod loans;
