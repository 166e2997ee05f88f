//! From a folder to S3.

use crate::{
    PARALLEL, Progress, blocking,
    bucket::Bucket,
    listing::{self, Entry, Listing, VERSION},
};
use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use gpuckpt_host::OpenFolder;
use object_store::{ObjectStoreExt, PutPayload, multipart::MultipartStore};
use rustix::fs::FileType;
use std::{
    fs::File,
    io,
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
    folder: &'a OpenFolder,
    id: &'a str,
    /// One for each part in memory.
    permits: Semaphore,
    count: &'a (dyn Fn(u64) + Sync),
}

/// Copies the snapshot with this `id`, and returns its size.
pub fn push(folder: &Path, id: &str, url: &str, progress: Progress) -> Result<u64> {
    let folder = &OpenFolder::open_to_read(folder)?;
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
        let (text, object) =
            (PutPayload::from(serde_json::to_vec(&listing)?), push.bucket.at(listing::NAME)?);
        push.bucket
            .unless_stalled(async || push.bucket.store.put(&object, text.clone()).await)
            .await?;
        Ok(total)
    })
}

/// The files in `folder`, whose path in the snapshot is `inner`: empty, or ending in a slash.
fn entries(folder: &OpenFolder, inner: &str) -> Result<Vec<Entry>> {
    let mut found = Vec::new();
    for name in folder.names().with_context(|| format!("cannot list {inner:?}"))? {
        let (path, file) = (format!("{inner}{}", name.display()), folder.stat(&name)?);
        match FileType::from_raw_mode(file.st_mode) {
            FileType::Directory if path != "lost+found" => {
                found.extend(entries(&folder.folder(&name)?, &format!("{path}/"))?);
            }
            FileType::RegularFile => found.push(Entry::new(path, file.st_size.cast_unsigned())),
            _ => {}
        }
    }
    Ok(found)
}

/// It follows no link, with which the server's user could have root push another file.
fn open(folder: &OpenFolder, path: &str) -> io::Result<File> {
    match path.split_once('/') {
        Some((inner, rest)) => open(&folder.folder(inner)?, rest),
        None => folder.file(path),
    }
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
            (self.permits.acquire().await?, Arc::new(open(self.folder, &entry.path)?));
        if entry.size <= entry.part_size {
            let (bytes, checksum) = read(file, 0..entry.size).await?;
            self.bucket.unless_stalled(async || store.put(&object, bytes.clone()).await).await?;
            (self.count)(entry.size);
            return Ok(entry.parts().map(|_| checksum).collect());
        }
        let upload =
            self.bucket.unless_stalled(async || store.create_multipart(&object).await).await?;
        drop(permit);
        let part = async |(number, range): (usize, Range<u64>)| {
            let _permit = self.permits.acquire().await?;
            let (bytes, checksum) = read(file.clone(), range.clone()).await?;
            let put = async || store.put_part(&object, &upload, number, bytes.clone()).await;
            let part = self.bucket.unless_stalled(put).await?;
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
                let _ = self
                    .bucket
                    .unless_stalled(async || store.abort_multipart(&object, &upload).await)
                    .await;
                Err(error)
            }
        }
    }
}

async fn read(file: Arc<File>, range: Range<u64>) -> Result<(PutPayload, u32)> {
    blocking(move || {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start)?;
        let checksum = crc32fast::hash(&bytes);
        Ok((bytes.into(), checksum))
    })
    .await
}
