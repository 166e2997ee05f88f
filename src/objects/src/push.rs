//! From a folder to S3.

use crate::{
    PARALLEL, Progress, blocking,
    bucket::Bucket,
    listing::{self, Entry, Listing, VERSION},
};
use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectStoreExt, multipart::MultipartStore};
use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};
use tokio::{runtime::Runtime, sync::Semaphore};

struct Push<'a> {
    bucket: Bucket,
    folder: &'a Path,
    id: &'a str,
    /// One for each part in memory.
    permits: Semaphore,
    count: &'a (dyn Fn(u64) + Sync),
}

/// Copies the snapshot with this `id`, and returns its size.
pub fn push(folder: &Path, id: &str, url: &str, progress: Progress) -> Result<u64> {
    let mut listing = Listing { version: VERSION, id: id.into(), files: entries(folder, "")? };
    let (done, total) = (AtomicU64::new(0), listing.bytes());
    let count = |bytes| progress(done.fetch_add(bytes, Relaxed) + bytes, total);
    let push = Push {
        bucket: Bucket::open(url)?,
        folder,
        id,
        permits: Semaphore::new(PARALLEL),
        count: &count,
    };
    Runtime::new()?.block_on(async {
        // Each file runs to its end, so that one that fails can give its parts up.
        let files =
            stream::iter(&mut listing.files).map(|file| push.file(file)).buffer_unordered(PARALLEL);
        files.collect::<Vec<_>>().await.into_iter().collect::<Result<()>>()?;
        let text = serde_json::to_vec(&listing)?;
        push.bucket.store.put(&push.bucket.at(listing::NAME)?, text.into()).await?;
        Ok(total)
    })
}

/// The files under `inner`, which is empty or ends in a slash.
fn entries(folder: &Path, inner: &str) -> Result<Vec<Entry>> {
    let mut found = Vec::new();
    let listed =
        fs::read_dir(folder.join(inner)).with_context(|| format!("cannot list {inner:?}"))?;
    for entry in listed {
        let entry = entry?;
        let (path, file) = (format!("{inner}{}", entry.file_name().display()), entry.metadata()?);
        match file.is_dir() {
            true if path != "lost+found" => found.extend(entries(folder, &format!("{path}/"))?),
            false if file.is_file() => found.push(Entry::new(path, file.len())),
            _ => {}
        }
    }
    Ok(found)
}

impl Push<'_> {
    async fn file(&self, entry: &mut Entry) -> Result<()> {
        let sent = self.send(entry).await;
        if sent.is_err() {
            self.permits.close();
        }
        match sent {
            // Another file has failed, and has the reason.
            Err(error) if error.is::<tokio::sync::AcquireError>() => Ok(()),
            sent => sent
                .map(|checksums| entry.checksums = checksums)
                .with_context(|| entry.path.clone()),
        }
    }

    async fn send(&self, entry: &Entry) -> Result<Vec<u32>> {
        let (store, object) =
            (&self.bucket.store, self.bucket.at(&format!("{}/{}", self.id, entry.path))?);
        let (permit, file) =
            (self.permits.acquire().await?, Arc::new(File::open(self.folder.join(&entry.path))?));
        if entry.size <= entry.part_size {
            let (bytes, checksum) = read(file, 0..entry.size).await?;
            store.put(&object, bytes.into()).await?;
            (self.count)(entry.size);
            return Ok(entry.parts().map(|_| checksum).collect());
        }
        let upload = store.create_multipart(&object).await?;
        drop(permit);
        let part = async |(number, range): (usize, Range<u64>)| {
            let _permit = self.permits.acquire().await?;
            let (bytes, checksum) = read(file.clone(), range.clone()).await?;
            let part = store.put_part(&object, &upload, number, bytes.into()).await?;
            (self.count)(range.end - range.start);
            anyhow::Ok((part, checksum))
        };
        match stream::iter(entry.parts().enumerate())
            .map(part)
            .buffered(2 * PARALLEL)
            .try_collect()
            .await
        {
            Ok((parts, checksums)) => {
                Ok(store.complete_multipart(&object, &upload, parts).await.map(|_| checksums)?)
            }
            Err(error) => {
                let _ = store.abort_multipart(&object, &upload).await;
                Err(error)
            }
        }
    }
}

async fn read(file: Arc<File>, range: Range<u64>) -> Result<(Vec<u8>, u32)> {
    blocking(move || {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start)?;
        let checksum = crc32fast::hash(&bytes);
        Ok((bytes, checksum))
    })
    .await
}
