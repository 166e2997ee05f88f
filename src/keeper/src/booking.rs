//! A note beside an image file, by which its upload can start before its process exists. A resume
//! does not need it.

use crate::{
    KeeperEndpoint,
    messages::{decode, encode},
};
use gpuckpt_transfer::UploadRequest;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

const MAX_BYTES: u64 = 64 << 20;

/// What the process of an image file will ask for.
#[derive(Serialize, Deserialize)]
pub struct Booking {
    /// Of which keeper.
    pub place: KeeperEndpoint,
    /// The memory.
    pub order: UploadRequest,
    /// What must stay free on that GPU for the driver's restore.
    pub restore_bytes: u64,
}

impl Booking {
    /// That of the file `image`.
    pub fn read(image: &Path) -> Result<Self, String> {
        let mut line = Vec::new();
        let flags = OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options().read(true).custom_flags(flags).open(beside(image));
        match file.and_then(|file| file.take(MAX_BYTES).read_to_end(&mut line)) {
            Ok(_) => decode(&line, "its process's library"),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err("its process runs without GPUCKPT_KEEPER=1, so it would not use the keeper"
                    .into())
            }
            Err(error) => Err(format!("cannot read {:?}: {error}", beside(image))),
        }
    }

    pub(crate) fn write(&self, image: &Path) -> Result<(), String> {
        let (path, line) = (beside(image), encode(self)?);
        // A repeated suspend must not replace the booking of a finished snapshot.
        if Self::read(image).and_then(|stored| encode(&stored)).is_ok_and(|stored| stored == line) {
            return Ok(());
        }
        let _ = fs::remove_file(&path);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&line))
            .map_err(|error| format!("cannot write {path:?}: {error}"))
    }
}

fn beside(image: &Path) -> PathBuf {
    image.with_extension("booking")
}
