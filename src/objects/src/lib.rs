//! Copies a snapshot's folder to S3 and back, in parallel parts that are retried and checked.
//!
//! ```text
//! PREFIX/listing.json     the snapshot's id, and each file with the checksums of its parts
//! PREFIX/ID/PATH          each file
//! ```
//!
//! The listing goes last, so a push that is cut short leaves an earlier snapshot as it was. A repository
//! uses [`Objects`] instead.

#![forbid(unsafe_code)]

mod blocking;
mod bucket;
mod listing;
mod pull;
mod push;

pub use blocking::{Object, Objects};
pub use bucket::is_url;
pub use pull::{FirstLook, pull};
pub use push::push;

/// Is told how many bytes are done, and how many there are.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// How many parts are on their way at once.
const PARALLEL: usize = 16;

/// Runs file work where it does not hold up the transfers.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    Ok(tokio::task::spawn_blocking(work).await??)
}
