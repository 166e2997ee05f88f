//! The files outside a snapshot that its server has open or mapped. CRIU opens each again by its path.
//!
//! | The server | The snapshot has | If the file differs at a restore |
//! | --- | --- | --- |
//! | Reads it | Its fingerprint | Refused |
//! | Has it as gpuckpt's library | A copy | The copy stands in |
//! | Only writes it | A copy, unless it is large | It is put back, and what was there gets another name |
//! | Only appends to it | Likewise | The same, if it is missing or shorter |
//! | Reads and writes it | Likewise | It is put back only if it is missing |

mod put_back;
mod save;

pub(crate) use put_back::{StandIn, check, put_back};
pub(crate) use save::{save, warnings};

use crate::{
    Folder, Manifest,
    criu_images::{Images, UsedFile},
};
use rustix::{
    fs::{Gid, Mode, OFlags, Uid},
    thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    thread,
};

/// A fingerprint covers so much of each end. The start of a program has its build id.
const END: u64 = 128 << 10;

/// What the manifest says of one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OuterFile {
    path: String,
    size: u64,
    fingerprint: u32,
    /// The name of its copy in the snapshot.
    pub copy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Use {
    Read,
    Library,
    Write,
    Append,
    Update,
}

impl Use {
    fn of(file: &UsedFile) -> Self {
        let name = file.path.file_name().unwrap_or_default().to_string_lossy();
        if file.flags.contains(OFlags::RDWR) {
            Self::Update
        } else if file.flags.contains(OFlags::WRONLY | OFlags::APPEND) {
            Self::Append
        } else if file.flags.contains(OFlags::WRONLY) {
            Self::Write
        } else if name.starts_with("libgpuckpt") && name.contains(".so") {
            Self::Library
        } else {
            Self::Read
        }
    }
}

/// Each once. The standard streams are left out, since a restored server gets new ones.
fn used_files(folder: &Folder, manifest: &Manifest) -> io::Result<Vec<(UsedFile, Use)>> {
    let mut files = BTreeMap::<PathBuf, (UsedFile, Use)>::new();
    let is_outlet = |file: &UsedFile| {
        // CRIU has an external file under the name that it was given, and any other under its path.
        let path = file.path.strip_prefix("/").unwrap_or(&file.path);
        manifest.outlets.iter().any(|it| path == Path::new(&it.name))
    };
    for file in Images(folder.criu()).files()?.into_iter().filter(|file| !is_outlet(file)) {
        let usage = Use::of(&file);
        let entry = files.entry(file.path.clone()).or_insert((file.clone(), usage));
        let is_opened_twice = usage == Use::Write && entry.0.position != file.position;
        if entry.1 != usage || is_opened_twice {
            *entry = (UsedFile { size: entry.0.size.or(file.size), ..file }, Use::Update);
        }
    }
    Ok(files.into_values().collect())
}

/// The first release noted none.
fn noted<'a>(manifest: &'a Manifest, file: &UsedFile) -> Option<&'a OuterFile> {
    manifest.outer_files.iter().find(|it| file.path == Path::new(&it.path))
}

/// That of the file's first `size` bytes.
fn fingerprint(file: &File, size: u64) -> io::Result<u32> {
    let (mut hasher, mut bytes) = (crc32fast::Hasher::new(), vec![0; END.min(size) as usize]);
    for offset in [0, size - bytes.len() as u64] {
        file.read_exact_at(&mut bytes, offset)?;
        hasher.update(&bytes);
    }
    Ok(hasher.finalize())
}

/// A named pipe in the file's place would otherwise wait for a writer.
fn open(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?
        .into())
}

/// Runs `work` with the rights of the server's user, who could otherwise steer root with a link.
fn as_owner<T: Send>(
    manifest: &Manifest,
    work: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let (user, group) = (Uid::from_raw(manifest.owner.0), Gid::from_raw(manifest.owner.1));
    let with_their_rights = || {
        if user != rustix::process::geteuid() {
            set_thread_groups(&Vec::from_iter(
                manifest.groups.iter().map(|&it| Gid::from_raw(it)),
            ))?;
            set_thread_res_gid(None, group, None)?;
            set_thread_res_uid(None, user, None)?;
        }
        work()
    };
    thread::scope(|scope| scope.spawn(with_their_rights).join()).expect("it does not panic")
}
