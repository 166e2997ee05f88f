//! Acts for the process: answers the control socket, acts on the signals, and suspends it when it is idle.

mod commander;
pub(crate) mod commands;
pub(crate) mod daemon;
pub(crate) mod descriptors;
mod hand_over;
mod last_resume;
mod member;
pub(crate) mod ownership;
pub(crate) mod report;
mod restores;
mod room;
mod sharing;
pub(crate) mod spare_descriptors;
pub(crate) mod start;
mod waiting;
mod wake;
