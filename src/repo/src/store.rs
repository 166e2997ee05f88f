//! Where a repository's objects are: in a folder, or in a bucket.

use anyhow::Result;
use gpuckpt_objects::{Object, Objects};
use std::{fmt, path::PathBuf};

/// What the user calls a repository.
#[derive(Clone, Debug)]
pub enum Place {
    /// An absolute path.
    Folder(PathBuf),
    /// `s3://BUCKET/PREFIX`.
    Url(String),
    /// Whichever the machine's daemon has. Only its broker can open that.
    Daemon,
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(out),
            Self::Url(url) => write!(out, "s3{}", url[2..].trim_end_matches('/')),
            Self::Daemon => write!(out, "the daemon's repository"),
        }
    }
}

/// Objects by their keys. Whatever has been written shows in every later read and listing.
pub(crate) trait Store: Send + Sync {
    /// An object's bytes, which may be at most `limit`.
    fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>>;
    /// Others see the object whole or not at all.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()>;
    fn size(&self, key: &str) -> Result<Option<u64>>;
    /// All objects below a folder.
    fn list(&self, folder: &str) -> Result<Vec<Object>>;
    /// An object that does not exist is no failure.
    fn delete(&self, key: &str) -> Result<()>;
    /// Makes what was put below a folder, or deleted there, outlast a power cut.
    fn sync(&self, folder: &str) -> Result<()>;
    /// How many requests at once keep it busy.
    fn threads(&self) -> usize;
}

impl Store for Objects {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        self.get(key, limit)
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.put(key, bytes)
    }

    fn size(&self, key: &str) -> Result<Option<u64>> {
        self.size(key)
    }

    fn list(&self, folder: &str) -> Result<Vec<Object>> {
        self.list(folder)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.delete(key)
    }

    fn sync(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn threads(&self) -> usize {
        64
    }
}
