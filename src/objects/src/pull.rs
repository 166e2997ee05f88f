//! From S3 to a folder.

use crate::{
    PARALLEL, Progress, blocking,
    bucket::Bucket,
    listing::{self, Entry, Listing},
};
use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use gpuckpt_host::locks::lock_folder;
use object_store::ObjectStoreExt;
use std::{
    fs::{self, DirBuilder, File},
    io,
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};
use tokio::runtime::Runtime;

/// A small file's name, and a check of the folder that needs only that file.
pub type FirstLook<'a> = (&'a str, &'a dyn Fn(&Path) -> Result<(), String>);

/// How long another command may take to fill the cache.
const OTHER_PULL: Duration = Duration::from_secs(3600);

/// Copies a snapshot into a folder of its own in `cache`, unless it is there, and returns that. The cache
/// must exist, and no other user may be able to change it.
pub fn pull(
    url: &str,
    cache: &Path,
    (first, check): FirstLook,
    progress: Progress,
) -> Result<PathBuf> {
    let (bucket, runtime) = (Bucket::open(url)?, Runtime::new()?);
    let listing = runtime.block_on(read_listing(&bucket))?;
    let (folder, partial) =
        (cache.join(&listing.id), cache.join(format!("{}.partial", listing.id)));
    if folder.exists() {
        return Ok(folder);
    }
    let in_cache = || format!("cannot use {cache:?}; name another folder with --cache");
    let _lock = lock_folder(cache, OTHER_PULL)?;
    if folder.exists() {
        return Ok(folder);
    }
    create_files(&partial, &listing).with_context(in_cache)?;

    let (done, total) = (AtomicU64::new(0), listing.bytes());
    let parts = listing
        .files
        .iter()
        .flat_map(|file| file.parts().zip(&file.checksums).map(move |part| (file, part)));
    let fetch = async |(file, (range, &checksum)): (&Entry, (Range<u64>, &u32))| {
        let (object, path) =
            (bucket.at(&format!("{}/{}", listing.id, file.path))?, partial.join(&file.path));
        let get = async || bucket.store.get_range(&object, range.clone()).await;
        let bytes = bucket.unless_stalled(get).await.with_context(|| file.path.clone())?;
        let len = bytes.len() as u64;
        let write = move || {
            File::options().write(true).open(path)?.write_all_at(&bytes, range.start)?;
            Ok(crc32fast::hash(&bytes))
        };
        ensure!(
            blocking(write).await? == checksum,
            "{} is damaged; push the snapshot again",
            file.path
        );
        progress(done.fetch_add(len, Relaxed) + len, total);
        Ok(())
    };
    let fetch_all = |parts| {
        runtime.block_on(
            stream::iter(parts).map(&fetch).buffer_unordered(PARALLEL).try_collect::<()>(),
        )
    };
    let (early, rest): (Vec<_>, Vec<_>) = parts.partition(|(file, _)| file.path == first);
    let fetched = fetch_all(early)
        .and_then(|()| check(&partial).map_err(anyhow::Error::msg))
        .and_then(|()| fetch_all(rest));
    let synced = || {
        listing.files.iter().try_for_each(|file| File::open(partial.join(&file.path))?.sync_all())
    };
    match fetched.and_then(|()| Ok(synced().and_then(|()| fs::rename(&partial, &folder))?)) {
        Ok(()) => Ok(folder),
        Err(error) => {
            let _ = fs::remove_dir_all(&partial);
            Err(error)
        }
    }
}

async fn read_listing(bucket: &Bucket) -> Result<Listing> {
    let path = bucket.at(listing::NAME)?;
    let get = async || match bucket.store.get(&path).await {
        Err(object_store::Error::NotFound { .. }) => {
            Ok(Err(anyhow!("no snapshot is there; put one there with `gpuckpt push`")))
        }
        Ok(object) if object.meta.size > listing::MAX_BYTES => {
            Ok(Err(anyhow!("{} is too large to be a listing", listing::NAME)))
        }
        object => object?.bytes().await.map(Ok),
    };
    Listing::parse(&bucket.unless_stalled(get).await??).context(listing::NAME)
}

fn create_files(folder: &Path, listing: &Listing) -> io::Result<()> {
    let _ = fs::remove_dir_all(folder);
    DirBuilder::new().mode(0o711).create(folder)?;
    for path in listing.files.iter().map(|file| folder.join(&file.path)) {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(folder))?;
        File::options().write(true).create_new(true).mode(0o600).open(path)?;
    }
    Ok(())
}
