//! How a controller talks to a preloaded process. The messages are in `gpuckpt_protocol`.

#![forbid(unsafe_code)]

mod access;
mod client;
mod framing;
mod listener;
mod proc_files;
mod relay;
mod server;
mod target;
pub mod wire;

pub use client::{Client, ClientError, Joined};
pub use framing::VERSION;
pub use listener::knock;
pub use relay::relay;
pub use server::{Answer, Caller, Handler, Server};
pub use target::{Absence, CONTROL_THREAD, NO_DRIVER, Target, preloaded_processes};
