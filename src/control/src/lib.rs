//! How a controller talks to a preloaded process. `docs/protocol.md` describes the messages.

#![forbid(unsafe_code)]

mod client;
mod listener;
mod messages;
mod server;
mod status;
mod steps;
mod target;
pub mod units;
pub mod wire;

pub use client::{Client, ClientError, Joined};
pub use listener::knock;
pub use messages::*;
pub use server::{Answer, Caller, Handler, Server};
pub use status::*;
pub use steps::*;
pub use target::{Absence, NO_DRIVER, Target, preloaded_processes};
