//! How a controller talks to a preloaded process. The messages are in `gpuckpt_protocol`.

#![forbid(unsafe_code)]

mod access;
mod client;
mod framing;
mod listener;
mod relay;
mod server;
mod socket_name;
pub mod wire;

pub use client::{Client, ClientError, Joined};
pub use framing::VERSION;
pub use listener::knock;
pub use relay::relay;
pub use server::{Answer, Caller, Handler, Server};
pub use socket_name::{Absence, NO_DRIVER, own_socket_name, socket_name};
