//! Acts for the process: answers the control socket, takes the signals, and suspends it when it is idle.

pub(crate) mod alarm;
pub(crate) mod callbacks;
pub(crate) mod commands;
pub(crate) mod descriptors;
pub(crate) mod ending;
pub(crate) mod hand_over;
pub(crate) mod handler_owner;
pub(crate) mod member;
pub(crate) mod ownership;
pub(crate) mod report;
pub(crate) mod restores;
pub(crate) mod room;
pub(crate) mod sharing;
pub(crate) mod sigaction;
pub(crate) mod signal_name;
pub(crate) mod signals;
pub(crate) mod spare_descriptors;
pub(crate) mod triggers;
pub(crate) mod wake;
