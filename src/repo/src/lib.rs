//! Named snapshots with their history, over chunks that are stored once under their hash.
//!
//! ```text
//! repository.json    the format's version
//! chunks/ab/HASH     a piece of a file
//! snapshots/KEY      a record: one snapshot's files, as lists of chunks. It is written last
//! claims/ID          the chunks that a running command uses, or is about to delete
//! damaged/HASH       marks a chunk that the next writer is to store again
//! ```
//!
//! `docs/reference/repository-format.md` has the fields. A restore needs a snapshot's folder, which the
//! [`Cache`] puts together from the chunks.

#![forbid(unsafe_code)]

mod announcements;
mod cache;
mod checkout;
mod chunker;
mod claims;
mod folder;
mod record;
mod repository;
mod store;
#[cfg(test)]
mod tests;
mod upkeep;
mod write;

pub use cache::Cache;
pub use checkout::Checkout;
pub use claims::Claim;
pub use gpuckpt_objects::Progress;
pub use record::{About, Key, MAX_NAME, Record, short_hash};
pub use repository::{Missing, Repository};
pub use store::Place;
pub use upkeep::{Collected, Verdict};
pub use write::Stored;
