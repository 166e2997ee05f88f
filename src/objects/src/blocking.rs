//! Single objects under a prefix, for callers that bring their own threads.

use crate::bucket::Bucket;
use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use object_store::{Error::NotFound, ObjectStore, ObjectStoreExt, PutPayload};
use std::time::SystemTime;
use tokio::runtime::Runtime;

/// One object of a listing.
#[derive(Clone, Debug)]
pub struct Object {
    /// Its key, without the place's prefix.
    pub key: String,
    /// Its length.
    pub size: u64,
    /// When it was written, by the store's clock.
    pub modified: SystemTime,
}

/// A place in S3. Each request is repeated if it fails or stalls.
pub struct Objects {
    bucket: Bucket,
    runtime: Runtime,
}

impl Objects {
    /// Makes no request yet.
    pub fn open(url: &str) -> Result<Self> {
        // A signal that the caller holds back later must not find one of these threads.
        let runtime = gpuckpt_host::with_signals_blocked(Runtime::new)?;
        Ok(Self { bucket: Bucket::open(url)?, runtime })
    }

    /// `None` if the object does not exist.
    fn ask<T>(&self, request: impl AsyncFn() -> object_store::Result<T>) -> Result<Option<T>> {
        self.runtime.block_on(self.bucket.unless_stalled(async || match request().await {
            Err(NotFound { .. }) => Ok(None),
            answer => answer.map(Some),
        }))
    }

    /// An object's bytes, which may be at most `limit`.
    pub fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let path = self.bucket.at(key)?;
        let found = self.ask(async || {
            let object = self.bucket.store.get(&path).await?;
            if object.meta.size > limit { Ok(None) } else { object.bytes().await.map(Some) }
        })?;
        ensure!(!matches!(found, Some(None)), "{key} is larger than {limit} bytes");
        Ok(found.flatten().map(Vec::from))
    }

    /// Writes an object, which others see whole or not at all.
    pub fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let (path, payload) = (self.bucket.at(key)?, PutPayload::from(bytes.to_vec()));
        let put = async || self.bucket.store.put(&path, payload.clone()).await;
        self.runtime.block_on(self.bucket.unless_stalled(put)).map(drop)
    }

    /// An object's length.
    pub fn size(&self, key: &str) -> Result<Option<u64>> {
        let path = self.bucket.at(key)?;
        Ok(self.ask(async || self.bucket.store.head(&path).await)?.map(|object| object.size))
    }

    /// All objects below a folder.
    pub fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let path = self.bucket.at(folder)?;
        let list = async || self.bucket.store.list(Some(&path)).try_collect::<Vec<_>>().await;
        let found = self.runtime.block_on(self.bucket.unless_stalled(list))?;
        let object = |it: object_store::ObjectMeta| {
            let key = format!("{folder}{}", it.location.as_ref().strip_prefix(path.as_ref())?);
            Some(Object { key, size: it.size, modified: it.last_modified.into() })
        };
        Ok(found.into_iter().filter_map(object).collect())
    }

    /// Removes an object, if it exists.
    pub fn delete(&self, key: &str) -> Result<()> {
        let path = self.bucket.at(key)?;
        self.ask(async || self.bucket.store.delete(&path).await).map(drop)
    }
}
