//! What processes and controllers say to each other. `docs/reference/protocol.md` has the JSON.
//!
//! ```text
//! controller                        process
//!   Request                ---->
//!                          <----    Reply, or Reply::Error(Failure)
//!
//! coordinator                       each member
//!   Request::Join          ---->
//!                          <----    Reply::Status
//!   Step                   ---->    (repeated; after a failure the steps lead back)
//!                          <----    Reply::Needs, Reply::WaitingFor or Reply::Error
//!   Step::Leave            ---->
//!                          <----    Reply::Status
//! ```
//!
//! A member whose coordinator dies or falls silent ends the command by itself. `lifecycle.rs` has
//! the order of the steps.

#![forbid(unsafe_code)]

pub mod broker;
pub mod daemon;
mod failure;
mod lifecycle;
mod messages;
mod phase;
mod route;
mod status;
mod steps;
pub mod units;

pub use failure::{ErrorKind, Failure};
pub use lifecycle::{Barrier, Stage};
pub use messages::*;
pub use phase::Phase;
pub use route::{Command, Route};
pub use status::*;
pub use steps::*;
