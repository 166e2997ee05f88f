//! A repository's objects as files.

use crate::store::Store;
use anyhow::{Context, Result, bail, ensure};
use gpuckpt_host::{OpenFolder, Writer};
use gpuckpt_objects::Object;
use std::{
    fs::{self, DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

/// Where a file is until it is whole.
pub(crate) const UNFINISHED: &str = "unfinished";
const OWN_NAMES: [&str; 7] =
    ["repository.json", "chunks", "snapshots", "claims", "damaged", UNFINISHED, "lost+found"];

pub(crate) struct Folder {
    path: PathBuf,
    trusts_others: bool,
}

impl Folder {
    /// With `create`, it is made if it is missing, and must hold nothing but a repository.
    pub fn open(path: &Path, create: bool, trusts_others: bool) -> Result<Self> {
        let folder = Self { path: path.into(), trusts_others };
        let top = if create && !path.exists() {
            Some(OpenFolder::create(path, 0o700)?)
        } else {
            unless_missing(OpenFolder::open_to_read(path))?
        };
        let Some(top) = top else { return Ok(folder) };
        folder.refuse(top.changeable.clone())?;
        let names = top.names()?;
        let is_own = |name: &std::ffi::OsString| OWN_NAMES.iter().any(|own| name == *own);
        ensure!(
            !create || top.stat(OWN_NAMES[0]).is_ok() || names.iter().all(is_own),
            "it has other files, and no repository; choose a new folder"
        );
        for name in names.iter().filter(|name| is_own(name)) {
            folder.refuse(Writer::of(&top.stat(name)?).map(|writer| (writer, path.join(name))))?;
        }
        Ok(folder)
    }

    fn refuse(&self, changeable: Option<(Writer, PathBuf)>) -> Result<()> {
        match changeable.filter(|_| !self.trusts_others) {
            Some((writer, path)) => bail!(
                "{}, and so would decide what runs as root; make it root's alone, or give --trust-others",
                writer.describe(&path)
            ),
            None => Ok(()),
        }
    }

    fn make(&self, folder: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let unfinished = self.path.join(UNFINISHED);
        [&unfinished, path.parent().unwrap_or(&self.path)]
            .iter()
            .try_for_each(|it| self.make(it))?;
        let mut file = tempfile::NamedTempFile::new_in(unfinished)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|failed| failed.error)
    }

    /// The files below `folder`, and each folder on the way.
    fn walk(&self, folder: &str, found: &mut dyn FnMut(String, fs::Metadata)) -> io::Result<()> {
        for entry in unless_missing(fs::read_dir(self.path.join(folder)))?.into_iter().flatten() {
            let entry = entry?;
            let Some(file) = unless_missing(entry.metadata())? else { continue };
            let key = format!("{folder}/{}", entry.file_name().display());
            if file.is_dir() {
                self.walk(&key, found)?;
            }
            found(key, file);
        }
        Ok(())
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

impl Store for Folder {
    fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        // A named pipe would otherwise wait for a writer.
        let (path, flags) =
            (self.path.join(key), rustix::fs::OFlags::NONBLOCK.bits().cast_signed());
        let opened = unless_missing(File::options().read(true).custom_flags(flags).open(&path));
        let Some(file) = opened.with_context(|| format!("cannot read {key}"))? else {
            return Ok(None);
        };
        let stat = rustix::fs::fstat(&file)?;
        self.refuse(Writer::of(&stat).map(|writer| (writer, path)))?;
        ensure!(stat.st_size.cast_unsigned() <= limit, "{key} is larger than {limit} bytes");
        let mut bytes = Vec::with_capacity(stat.st_size as usize);
        file.take(limit).read_to_end(&mut bytes).with_context(|| format!("cannot read {key}"))?;
        Ok(Some(bytes))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.write(&self.path.join(key), bytes).with_context(|| format!("cannot write {key}"))
    }

    fn size(&self, key: &str) -> Result<Option<u64>> {
        Ok(unless_missing(fs::metadata(self.path.join(key)))?.map(|file| file.len()))
    }

    fn list(&self, folder: &str) -> Result<Vec<Object>> {
        let mut objects = Vec::new();
        self.walk(folder, &mut |key, file| {
            let modified = file.modified().ok().filter(|_| !file.is_dir());
            objects.extend(modified.map(|modified| Object { key, size: file.len(), modified }));
        })
        .with_context(|| format!("cannot list {folder}"))?;
        Ok(objects)
    }

    fn delete(&self, key: &str) -> Result<()> {
        let removed = unless_missing(fs::remove_file(self.path.join(key)));
        removed.map(drop).with_context(|| format!("cannot delete {key}"))
    }

    fn sync(&self, folder: &str) -> Result<()> {
        let folder = self.path.join(folder);
        let entries = unless_missing(fs::read_dir(&folder))?.into_iter().flatten().flatten();
        let inner = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        for path in inner.map(|it| it.path()).chain(folder.ancestors().take(3).map(PathBuf::from)) {
            // The folder above the repository may be one that cannot be read.
            File::open(&path)
                .map_or(Ok(()), |it| it.sync_all())
                .with_context(|| format!("cannot sync {path:?}"))?;
        }
        Ok(())
    }

    fn threads(&self) -> usize {
        16
    }
}
