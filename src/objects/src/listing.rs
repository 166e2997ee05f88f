//! The object that says what a pushed snapshot is made of.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    ops::Range,
    path::{Component, Path},
};

pub(crate) const NAME: &str = "listing.json";
pub(crate) const VERSION: u32 = 1;
pub(crate) const MAX_BYTES: u64 = 16 << 20;
const PART_SIZES: Range<u64> = 16 << 20..1 << 30;
/// S3's limit.
const MAX_PARTS: u64 = 10_000;

#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub version: u32,
    pub id: String,
    pub files: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Inside the snapshot's folder.
    pub path: String,
    pub size: u64,
    pub part_size: u64,
    /// The CRC-32 of each part.
    pub checksums: Vec<u32>,
}

impl Entry {
    pub fn new(path: String, size: u64) -> Self {
        let part_size = PART_SIZES.start.max(size.div_ceil(MAX_PARTS));
        Self { path, size, part_size, checksums: Vec::new() }
    }

    pub fn parts(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let Self { size, part_size, .. } = *self;
        (0..size).step_by(part_size as usize).map(move |start| start..size.min(start + part_size))
    }
}

impl Listing {
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(text)?;
        let version = &value["version"];
        ensure!(*version == VERSION, "it has version {version}; use the gpuckpt that pushed it");
        let listing: Self = serde_json::from_value(value)?;
        let stays_inside = |path: &str| {
            !path.is_empty()
                && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
        };
        ensure!(stays_inside(&listing.id) && !listing.id.contains('/'), "its id is damaged");
        for Entry { path, size, part_size, checksums } in &listing.files {
            let is_sane = PART_SIZES.contains(part_size)
                && size.div_ceil(*part_size) == checksums.len() as u64;
            ensure!(is_sane && stays_inside(path), "its entry for {path:?} is damaged");
        }
        Ok(listing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_names_nothing_outside_its_folder_and_no_absurd_size() {
        let is_read = |id: &str, path: &str, size| {
            let files = vec![Entry { checksums: vec![0], size, ..Entry::new(path.into(), 1) }];
            let listing = Listing { version: VERSION, id: id.into(), files };
            Listing::parse(&serde_json::to_vec(&listing).unwrap()).is_ok()
        };
        assert!(is_read("a", "gpu/b", 1));
        for (id, path, size) in
            [("..", "b", 1), ("a", "../b", 1), ("a", "/b", 1), ("a", "b", u64::MAX)]
        {
            assert!(!is_read(id, path, size), "{id} {path} {size}");
        }
    }
}
