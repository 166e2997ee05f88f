//! How a controller talks to a preloaded process. The messages are in `gpuckpt_protocol`.

#![forbid(unsafe_code)]

mod access;
mod client;
pub mod daemon;
mod framing;
mod link;
mod listener;
mod relay;
mod server;
mod socket_file;
mod socket_name;
pub mod wire;

pub use access::outer_user;
pub use client::{Client, ClientError, Joined, reach_through_the_daemon_in};
pub use framing::VERSION;
pub use link::{Link, REDIAL};
pub use listener::knock;
pub use relay::relay;
pub use server::{Answer, Caller, Handler, Server};
pub use socket_file::SocketFile;
pub use socket_name::{Absence, NO_DRIVER, own_socket_name, socket_name};
