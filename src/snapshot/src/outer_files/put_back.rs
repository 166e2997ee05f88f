//! Compares the outer files with the snapshot's, and mends what can be mended without losing a byte.

use super::{Use, as_owner, fingerprint, noted, open, used_files};
use crate::{Folder, Manifest, cannot, criu_images::UsedFile, links::descriptors};
use gpuckpt_host::{Target, all_processes};
use gpuckpt_image::each_in_parallel;
use gpuckpt_protocol::{ErrorKind, Failure};
use rustix::{
    fs::{MemfdFlags, Mode, OFlags, memfd_create},
    io::{FdFlags, fcntl_setfd},
};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

/// How many files a refusal names.
const NAMED: usize = 5;

/// What a restore does about a file that is not as it was.
pub(crate) struct Repair {
    file: UsedFile,
    usage: Use,
    /// What has its bytes, and how many: a copy, or the start of the file itself.
    source: (PathBuf, u64),
}

/// A file that CRIU is given in the place of the one at `path`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StandIn {
    path: PathBuf,
    other: PathBuf,
    /// The flags and the position of a written file. `None` for the library.
    opened: Option<(u32, u64)>,
}

/// Fails with the names of the files that differ beyond repair. `library` is one that the user has named.
/// Those that the server only reads are skipped `again`, since no other restore changes them.
pub(crate) fn check(
    folder: &Folder,
    manifest: &Manifest,
    library: Option<&Path>,
    again: bool,
) -> Result<Vec<Repair>, Failure> {
    let mut files = used_files(folder, manifest).map_err(cannot("read", folder.criu()))?;
    files.retain(|(_, usage)| !again || *usage != Use::Read);
    let mut verdicts = Vec::from_iter(files.iter().map(|_| Ok(None)));
    each_in_parallel(files.iter().zip(&mut verdicts).collect(), |((file, usage), verdict)| {
        *verdict = judge(folder, manifest, file, *usage, library)
            .map_err(|why| format!("{:?} {why}", file.path));
    });
    let (repairs, faults): (Vec<_>, Vec<_>) = verdicts.into_iter().partition(Result::is_ok);
    if faults.is_empty() {
        return Ok(repairs.into_iter().flatten().flatten().collect());
    }
    let more = Some(faults.len().saturating_sub(NAMED))
        .filter(|&it| it > 0)
        .map(|it| format!("and {it} more"));
    let faults = Vec::from_iter(faults.into_iter().filter_map(Result::err).take(NAMED).chain(more))
        .join("; ");
    let why = format!(
        "the server needs its files as they were, and {faults}; put them back, or take a new snapshot"
    );
    Err(Failure::with_kind(why, ErrorKind::InvalidValue))
}

fn judge(
    folder: &Folder,
    manifest: &Manifest,
    file: &UsedFile,
    usage: Use,
    library: Option<&Path>,
) -> Result<Option<Repair>, String> {
    let Some(why) = difference(manifest, file, usage, &file.path) else {
        let is_shared = usage == Use::Write && is_being_written(&file.path);
        let source = (file.path.clone(), file.size.unwrap_or(0));
        return Ok(is_shared.then(|| Repair { file: file.clone(), usage, source }));
    };
    let (noted, is_missing) = (noted(manifest, file), !file.path.exists());
    let size = noted.map(|it| it.size).or(file.size).unwrap_or(0);
    let copy = noted
        .and_then(|it| it.copy.as_ref())
        .map(|name| (folder.0.join(Folder::FILES).join(name), size));
    let source = match usage {
        Use::Read => None,
        Use::Library if copy.is_none() => {
            let named = library.ok_or(format!(
                "{why} (name the libgpuckpt.so that it was taken with, by --library)"
            ))?;
            let unfit = difference(manifest, file, Use::Library, named)
                .map(|it| format!("{why}, and {named:?} {it}"));
            unfit.map_or(Ok(Some((named.into(), size))), Err)?
        }
        Use::Library => copy,
        Use::Write => copy.or(starts_as_it_did(manifest, file).then(|| (file.path.clone(), size))),
        Use::Append if is_missing => copy.or(Some(("/dev/null".into(), 0))),
        Use::Append => copy,
        Use::Update => copy.filter(|_| is_missing),
    };
    let hint = if usage == Use::Write {
        format!(" (for a mere log, `truncate -s {size}` makes one that will do)")
    } else {
        String::new()
    };
    source.map(|source| Some(Repair { file: file.clone(), usage, source })).ok_or(why + &hint)
}

/// How what is at `path` differs from the `file` that the server had, in words.
fn difference(manifest: &Manifest, file: &UsedFile, usage: Use, path: &Path) -> Option<String> {
    let now = match fs::metadata(path) {
        Ok(now) => now,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Some("is missing".into()),
        Err(error) => return Some(format!("cannot be read: {error}")),
    };
    let has_changed = |noted: &super::OuterFile| {
        open(path).and_then(|it| fingerprint(&it, noted.size)).ok() != Some(noted.fingerprint)
    };
    match file.size {
        Some(size) if size != now.len() => Some(format!("has {} bytes, and had {size}", now.len())),
        None if noted(manifest, file)
            .is_some_and(|it| it.copy.is_some() && now.len() < it.size) =>
        {
            Some("is shorter than it was".into())
        }
        _ if !matches!(usage, Use::Append | Use::Update)
            && noted(manifest, file).is_some_and(has_changed) =>
        {
            Some("has other contents".into())
        }
        _ if now.mode() != file.mode && path == file.path => {
            Some(format!("has mode {:o}, and had {:o}", now.mode(), file.mode))
        }
        _ => None,
    }
}

fn starts_as_it_did(manifest: &Manifest, file: &UsedFile) -> bool {
    let start = open(&file.path).and_then(|it| fingerprint(&it, file.size.unwrap_or(0)));
    start.is_ok_and(|start| noted(manifest, file).is_none_or(|it| it.fingerprint == start))
}

/// As by the server of which this is a copy. A descriptor's link has the permissions of the way that it is open.
fn is_being_written(path: &Path) -> bool {
    let processes: Vec<Target> = all_processes().into_iter().flatten().collect();
    let is_for_writing =
        |link: &Path| fs::symlink_metadata(link).is_ok_and(|it| it.mode() & 0o200 != 0);
    descriptors(&processes).any(|link| link.to == path && is_for_writing(&link.path))
}

/// Carries the repairs out. It tells the user at once, since they stay if the restore fails.
pub(crate) fn put_back(manifest: &Manifest, repairs: &[Repair]) -> Result<Vec<StandIn>, Failure> {
    let mut stand_ins = Vec::new();
    for Repair { file, usage, source: (source, size) } in repairs {
        let path = &file.path;
        if *usage == Use::Library {
            stand_ins.push(StandIn { path: path.clone(), other: source.clone(), opened: None });
            continue;
        }
        let bytes = if source == path { as_owner(manifest, || open(source)) } else { open(source) };
        let mut bytes = bytes.map_err(cannot("read", source))?.take(*size);
        if *usage == Use::Append && *size == 0 && noted(manifest, file).is_none_or(|it| it.size > 0)
        {
            eprintln!(
                "gpuckpt: {path:?} is missing, and the snapshot has no copy, so it starts empty"
            );
        }
        let is_shared = is_being_written(path);
        let mend = || {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            let own = if is_shared { free_name(path, "copy") } else { path.clone() };
            let aside = own.symlink_metadata().is_ok().then(|| free_name(path, "before-restore"));
            // It takes its name only once it is whole.
            let partial = free_name(path, "partial");
            let mut new =
                File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
            io::copy(&mut bytes, &mut new)?;
            new.set_permissions(Permissions::from_mode(file.mode & 0o7777))?;
            aside.iter().try_for_each(|aside| fs::rename(path, aside))?;
            fs::rename(&partial, &own).map(|()| (own, aside))
        };
        let (own, aside) = as_owner(manifest, mend).map_err(cannot("put back", path))?;
        if is_shared {
            eprintln!("gpuckpt: another process writes {path:?}, so this copy writes {own:?}");
            stand_ins.push(StandIn {
                path: path.clone(),
                other: own,
                opened: Some((file.flags.bits(), file.position)),
            });
        } else if let Some(aside) = aside {
            eprintln!(
                "gpuckpt: {path:?} is as it was at the snapshot, and what was there is now {aside:?}"
            );
        }
    }
    Ok(stand_ins)
}

fn free_name(path: &Path, word: &str) -> PathBuf {
    let mut names = (1..).map(|number| path.with_added_extension(format!("{word}-{number}")));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}

impl StandIn {
    /// Opens it for CRIU to inherit, and returns it after CRIU's name for the old one.
    pub fn open(&self, manifest: &Manifest) -> io::Result<(String, OwnedFd)> {
        let file = match self.opened {
            Some((flags, position)) => {
                let flags = OFlags::from_bits_retain(flags);
                let mut file = File::from(as_owner(manifest, || {
                    Ok(rustix::fs::open(&self.other, flags, Mode::empty())?)
                })?);
                file.seek(SeekFrom::Start(position)).map(|_| file)?
            }
            // In memory, it outlasts the snapshot's folder, and is part of any later snapshot.
            None => {
                let mut memory = File::from(memfd_create("libgpuckpt.so", MemfdFlags::CLOEXEC)?);
                io::copy(&mut open(&self.other)?, &mut memory)?;
                open(format!("/proc/self/fd/{}", memory.as_raw_fd()).as_ref())?
            }
        };
        fcntl_setfd(&file, FdFlags::empty())?;
        let name = self.path.strip_prefix("/").unwrap_or(&self.path).display();
        Ok((name.to_string(), file.into()))
    }
}
