//! What goes over the keeper's socket. Only one release talks to itself, so any of it may change.

use gpuckpt_image::{ImageId, Index};
use gpuckpt_transfer::{Traffic, UploadRequest};
use serde::{Deserialize, Serialize, de::DeserializeOwned, de::IgnoredAny};
use std::{borrow::Cow, path::PathBuf};

/// The number after the release changes with the messages and with the kernels' code.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+1");

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request<'a> {
    /// Pin the buffer whose descriptor comes with it.
    Hold(Hold<'a>),
    /// Say how much of this GPU is free.
    Free(String),
    /// Start an upload, and answer with its first batch.
    Order(UploadRequest),
    /// The same, for one that is prepared.
    Claim(UploadRequest),
    /// Answer with the next batch.
    Next,
    /// Start an upload if it leaves so much free, and keep it for a claim while the connection lasts.
    Prepare {
        order: UploadRequest,
        leave_bytes: u64,
    },
    /// Read these image files into pinned memory, each near the GPU that comes with it.
    Stage(Vec<(PathBuf, String)>),
    /// Drop the staged files at or below this path.
    Unstage(PathBuf),
    Status,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hold<'a> {
    pub image: ImageId,
    pub gpu: String,
    pub generation: u64,
    pub index: Cow<'a, Index>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Done,
    Free(Option<u64>),
    /// So many descriptors come with it.
    #[serde(rename = "parcel")]
    Batch {
        gpu: String,
        blocks: usize,
        copied: u64,
        done: Option<Traffic>,
    },
    Status(Status),
    Error(String),
}

/// What a keeper holds.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// Its process.
    pub pid: u32,
    /// The GPUs on which it has a context.
    pub gpus: Vec<GpuStatus>,
    /// The most that the staged images may take.
    pub budget_bytes: u64,
    /// The processes' images, then the staged ones from the least recently used on.
    pub images: Vec<ImageStatus>,
}

impl Status {
    /// What counts against the budget.
    pub fn staged_bytes(&self) -> u64 {
        self.images.iter().filter(|image| image.file.is_some()).map(|image| image.bytes).sum()
    }
}

/// A keeper's place on one GPU.
#[derive(Serialize, Deserialize)]
pub struct GpuStatus {
    /// The GPU.
    pub uuid: String,
    /// How much less was free there after the keeper had started.
    pub bytes: u64,
}

/// One image that a keeper holds.
#[derive(Serialize, Deserialize)]
pub struct ImageStatus {
    /// The process that shares it, unless it is staged. It is 0 for one in an outer namespace.
    pub pid: Option<u32>,
    /// The file, if it is staged.
    pub file: Option<PathBuf>,
    /// Its size.
    pub bytes: u64,
    /// How much of that is pinned.
    pub pinned_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Versioned<'a, T> {
    version: Cow<'a, str>,
    body: T,
}

/// One line.
pub(crate) fn encode(body: &impl Serialize) -> Result<Vec<u8>, String> {
    let line = serde_json::to_vec(&Versioned { version: VERSION.into(), body });
    line.map(|line| [line, b"\n".into()].concat()).map_err(|error| error.to_string())
}

/// `writer` says in an error whose line it is.
pub(crate) fn decode<T: DeserializeOwned>(line: &[u8], writer: &str) -> Result<T, String> {
    let read = serde_json::from_slice::<Versioned<T>>(line);
    let version = match &read {
        Ok(message) => Ok(message.version.clone()),
        Err(_) => serde_json::from_slice::<Versioned<IgnoredAny>>(line).map(|it| it.version),
    };
    match (version, read) {
        (Ok(version), _) if version != VERSION => Err(format!(
            "{writer} is of version {version:?}, not {VERSION:?}; use one release for both"
        )),
        (_, read) => {
            read.map(|it| it.body).map_err(|error| format!("{writer} is garbled: {error}"))
        }
    }
}
