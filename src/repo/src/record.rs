//! A record, which lists the chunks of one snapshot, and the key that it is stored under.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    fmt,
    path::{Component, Path},
};

/// The version of the format that this release writes.
pub(crate) const VERSION: u32 = 1;
/// The most bytes that a snapshot's name has.
pub const MAX_NAME: usize = 256;
pub(crate) const MAX_CHUNK: u64 = 4 << 20;
/// Enough for some TiB.
pub(crate) const MAX_RECORD: u64 = 512 << 20;
pub(crate) const SNAPSHOTS: &str = "snapshots";
pub(crate) const CHUNKS: &str = "chunks";

/// The BLAKE3 of some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Hash([u8; 32]);

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).into())
    }

    /// The key of the chunk that has it.
    pub fn key(self) -> String {
        format!("{CHUNKS}/{:02x}/{self}", self.0[0])
    }

    /// The hash that a key ends with.
    pub fn in_key(key: &str) -> Option<Self> {
        key.rsplit('/').next()?.to_owned().try_into().ok()
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        blake3::Hash::from(self.0).fmt(out)
    }
}

impl TryFrom<String> for Hash {
    type Error = blake3::HexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        blake3::Hash::from_hex(text).map(|hash| Self(hash.into()))
    }
}

impl From<Hash> for String {
    fn from(hash: Hash) -> Self {
        hash.to_string()
    }
}

/// Sixteen hexadecimal digits that stand for some bytes.
pub fn short_hash(bytes: impl AsRef<[u8]>) -> String {
    Hash::of(bytes.as_ref()).to_string()[..16].into()
}

/// A piece of a file: its hash and its length.
pub(crate) type Chunk = (Hash, u32);

/// What a listing shows of a snapshot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    /// The id in its manifest.
    pub id: String,
    /// The release that took it, if that has said.
    pub gpuckpt_version: Option<String>,
    /// The driver's version.
    pub driver: String,
    /// Is the same for the snapshots that can stand in for each other: those of one command on one kind of machine.
    pub lineage: String,
}

/// One snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub(crate) version: u32,
    /// The name that it has with its history.
    pub name: String,
    /// When it was stored, in milliseconds since 1970. It is later than all before it under that name.
    pub created_ms: u64,
    /// Its description.
    #[serde(flatten)]
    pub about: About,
    /// The chunks of each file, by its path in the snapshot's folder.
    pub(crate) files: BTreeMap<String, Vec<Chunk>>,
}

/// Where a record is. It has all that orders a history, and the hash that checks the record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// As in the record.
    pub created_ms: u64,
    /// Likewise.
    pub id: String,
    name_hash: String,
    hash: Hash,
}

impl Key {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let words = Vec::from_iter(text.rsplit('/').next()?.strip_suffix(".json")?.split('-'));
        let [name_hash, created_ms, id, hash] = words[..] else { return None };
        let is_hex = |word: &str| word.bytes().all(|digit| digit.is_ascii_hexdigit());
        (is_hex(name_hash) && is_hex(id)).then_some(Self {
            created_ms: created_ms.parse().ok()?,
            id: id.into(),
            name_hash: name_hash.into(),
            hash: hash.to_owned().try_into().ok()?,
        })
    }

    /// Whether it is in the history of this name.
    pub fn has_name(&self, name: &str) -> bool {
        self.name_hash == short_hash(name)
    }

    /// The start of its id, by which messages name it.
    pub fn short_id(&self) -> &str {
        self.id.get(..12).unwrap_or(&self.id)
    }

    pub(crate) fn file_name(&self) -> String {
        format!("{}-{}-{}-{}.json", self.name_hash, self.created_ms, self.id, self.hash)
    }

    pub(crate) fn path(&self) -> String {
        format!("{SNAPSHOTS}/{}", self.file_name())
    }
}

impl Record {
    /// The size of its folder.
    pub fn bytes(&self) -> u64 {
        self.files.values().flatten().map(|chunk| u64::from(chunk.1)).sum()
    }

    /// Each of its chunks once, with its length.
    pub(crate) fn chunks(&self) -> BTreeMap<Hash, u32> {
        self.files.values().flatten().copied().collect()
    }

    /// Each chunk with its file and its offset there.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (&str, u64, Chunk)> {
        self.files.iter().flat_map(|(path, chunks)| {
            chunks.iter().scan(0, move |end, &chunk| {
                *end += u64::from(chunk.1);
                Some((&**path, *end - u64::from(chunk.1), chunk))
            })
        })
    }

    pub(crate) fn encode(&self) -> Result<(Key, Vec<u8>)> {
        let (bytes, id) = (serde_json::to_vec(self)?, self.about.id.clone());
        let (created_ms, name_hash) = (self.created_ms, short_hash(&self.name));
        let key = Key { created_ms, id, name_hash, hash: Hash::of(&bytes) };
        ensure!(Key::parse(&key.path()).is_some(), "the snapshot's id is not hexadecimal");
        Ok((key, bytes))
    }

    pub(crate) fn decode(key: &Key, bytes: &[u8]) -> Result<Self> {
        let damaged = || format!("{} is damaged", key.path());
        ensure!(Hash::of(bytes) == key.hash, "{}: its hash is wrong", damaged());
        let record: Self = serde_json::from_slice(bytes).with_context(damaged)?;
        ensure!(record.version <= VERSION, "{} needs a newer gpuckpt", key.path());
        let stays_inside = |path: &String| {
            let parts = Vec::from_iter(Path::new(path).components());
            (1..=2).contains(&parts.len())
                && parts.iter().all(|it| matches!(it, Component::Normal(_)))
        };
        let is_sane = key.has_name(&record.name)
            && record.files.keys().all(stays_inside)
            && record.files.values().flatten().all(|chunk| u64::from(chunk.1) <= MAX_CHUNK);
        ensure!(is_sane, "{}: it names a file or a size that no snapshot has", damaged());
        Ok(record)
    }
}
