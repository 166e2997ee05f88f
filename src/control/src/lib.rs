//! How a controller talks to a preloaded process. `docs/protocol.md` describes the messages.

#![forbid(unsafe_code)]

mod client;
mod messages;
mod server;
mod target;
pub mod units;

pub use client::{Client, ClientError};
pub use messages::*;
pub use server::{Answer, Handler, Server};
pub use target::{Absence, NO_DRIVER, Target, preloaded_processes};
