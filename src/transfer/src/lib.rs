//! Copies between ranges of one device's memory and an image.
//!
//! A process runs a [`Transfer`]. The keeper runs the same [`plan`] and [`Feed`] on memory of its own, and
//! hands that over as a [`Delivery`].

#![forbid(unsafe_code)]

mod buffers;
mod config;
mod delivery;
mod download;
mod error;
mod feed;
mod frontier;
mod placement;
pub mod plan;
mod surveyor;
pub mod timeline;
mod traffic;
mod transfer;
mod upload;

pub use buffers::Buffers;
pub use config::CopyConfig;
pub use delivery::{BlockBatch, Delivery, Keeper, Shape, UploadRequest};
pub use error::TransferError;
pub use feed::Feed;
pub use frontier::Frontier;
pub use placement::{RING_CORES, node_of};
pub use traffic::Traffic;
pub use transfer::Transfer;
pub use upload::fill;
