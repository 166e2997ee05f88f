//! A snapshot's folder, and the file that describes it. That is written last, so a folder without it
//! is no snapshot.

use crate::{
    Difference, Launch, Machine, cannot, checksums::Entry, driver_sockets::DriverSocket,
    outer_files::OuterFile, shared_files::SharedFile, stdio::Outlet,
};
use gpuckpt_host::OpenFolder;
use gpuckpt_image::Reader;
use gpuckpt_protocol::Failure;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};
use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
};

/// The version that this release writes.
pub(crate) const VERSION: u32 = 1;
const MAX_BYTES: u64 = 16 << 20;

/// What a restore needs to know. Each pid is the one that the process has for itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub(crate) version: u32,
    /// Random, in hexadecimal.
    pub id: String,
    /// The root of the tree.
    pub pid: u32,
    /// Its command line.
    pub command: String,
    /// When it was taken, in seconds since 1970. The first release noted neither this nor the next two.
    pub created: Option<u64>,
    /// The release of the command that took it.
    pub gpuckpt_version: Option<String>,
    /// How the root was started, if `gpuckpt run` has done that.
    pub launch: Option<Launch>,
    /// Where it was taken.
    pub machine: Machine,
    /// The UUIDs of the GPUs in use.
    pub(crate) used_gpus: Vec<String>,
    /// The processes that gpuckpt has suspended.
    pub(crate) members: Vec<Member>,
    /// The user and the group that must be able to read their images.
    pub(crate) owner: (u32, u32),
    /// That user's other groups.
    #[serde(default)]
    pub(crate) groups: Vec<u32>,
    /// The names of those images.
    pub(crate) images: Vec<String>,
    /// The processes that only NVML ties to the GPU, which the driver has checkpointed.
    pub(crate) monitors: Vec<u32>,
    /// The ids of all processes and threads, unless they have a pid namespace of their own.
    pub(crate) ids: Vec<u32>,
    /// Whether the root's session is its shell's.
    pub(crate) shell_job: bool,
    /// Whether its TCP connections are saved, and not closed.
    pub(crate) saves_tcp: bool,
    /// Whether one of its standard streams is a terminal.
    pub(crate) terminal: bool,
    pub(crate) outlets: Vec<Outlet>,
    pub(crate) driver_sockets: Vec<DriverSocket>,
    pub(crate) shared_files: Vec<SharedFile>,
    #[serde(default)]
    pub(crate) outer_files: Vec<OuterFile>,
    /// The other files of the snapshot. The first release listed none.
    #[serde(default)]
    pub(crate) files: Vec<Entry>,
    /// Whether the daemon has taken it for an unprivileged container, which has then written the other fields.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_a_containers: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    pub pid: u32,
    /// The name that its control socket had.
    pub socket: String,
}

/// A snapshot's folder, by its absolute path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// The name of the manifest.
    pub const MANIFEST: &str = "snapshot.json";
    /// That of the manifest before CRIU has ended.
    pub(crate) const DRAFT: &str = "snapshot.json.partial";
    pub(crate) const CRIU: &str = "criu";
    pub(crate) const GPU: &str = "gpu";
    pub(crate) const SHM: &str = "shm";
    pub(crate) const FILES: &str = "files";
    /// The folders inside.
    pub(crate) const PARTS: [&str; 4] = [Self::CRIU, Self::GPU, Self::SHM, Self::FILES];

    /// Whether [`check`](crate::check) reads the file with this path in a snapshot. None of them is large.
    pub fn is_for_the_check(path: &str) -> bool {
        path == Self::MANIFEST || (path.starts_with("criu/") && !path.starts_with("criu/pages-"))
    }

    /// Whether it is needed after the check, and before CRIU runs.
    pub fn is_for_criu_alone(path: &str) -> bool {
        !Self::is_for_the_check(path) && !Self::is_for_the_resume(path)
    }

    /// Whether only the resume reads it, so that it may arrive while CRIU runs.
    pub fn is_for_the_resume(path: &str) -> bool {
        path.starts_with("gpu/")
    }

    /// Where the GPU images are.
    pub fn gpu(&self) -> PathBuf {
        self.0.join(Self::GPU)
    }

    pub(crate) fn criu(&self) -> PathBuf {
        self.0.join(Self::CRIU)
    }

    pub(crate) fn shm(&self) -> PathBuf {
        self.0.join(Self::SHM)
    }

    pub(crate) fn manifest(&self) -> PathBuf {
        self.0.join(Self::MANIFEST)
    }

    /// Whether a dump to it has succeeded, and nothing has undone that.
    pub fn is_dumped(&self) -> bool {
        [Self::MANIFEST, Self::DRAFT].iter().any(|name| self.0.join(name).exists())
    }

    /// Its manifest.
    pub fn read(&self) -> Result<Manifest, Failure> {
        if !self.manifest().exists() && fs::read_dir(&self.0).is_ok() {
            return Err(Failure::refusal(format!(
                "{:?} has no {}, so it is not a finished snapshot; make one with `gpuckpt snapshot`",
                self.0,
                Self::MANIFEST
            )));
        }
        // A named pipe would otherwise wait for a writer.
        let flags = OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options().read(true).custom_flags(flags).open(self.manifest());
        file.and_then(Manifest::read).map_err(cannot("read", self.manifest()))
    }

    /// Fails if a part of it is a link. A copy follows none, and would lack that part.
    pub fn check_has_no_links(&self, manifest: &Manifest) -> Result<(), Failure> {
        let inside = |folder: PathBuf| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        let parts = [Self::MANIFEST].iter().chain(&Self::PARTS).map(|name| self.0.join(name));
        let files =
            [self.criu(), self.shm(), self.0.join(Self::FILES)].into_iter().flat_map(inside);
        let images = manifest.images.iter().map(|name| self.gpu().join(name));
        match parts.chain(files).chain(images).find(|path| path.is_symlink()) {
            Some(link) => Err(Failure::refusal(format!(
                "{link:?} is a link, which a copy does not follow; put what it leads to there"
            ))),
            None => Ok(()),
        }
    }

    /// Lets the server's user read the GPU images, as a restore does.
    pub fn hand_over_images(&self) -> Result<(), Failure> {
        let manifest = self.read()?;
        OpenFolder::open(&self.0)
            .map(|top| manifest.hand_over_images(&top))
            .map_err(cannot("use", &self.0))
    }

    /// The GPU images, each of which has a whole header and index.
    pub(crate) fn images(&self, manifest: &Manifest) -> Result<Vec<PathBuf>, Failure> {
        let check =
            |path: PathBuf| Reader::open(&path).map_err(cannot("use", &path)).map(|_| path.clone());
        manifest.images.iter().map(|name| check(self.gpu().join(name))).collect()
    }
}

impl Manifest {
    /// How its command differs from these `words` with this `launch`. Without a launch of its own, it has only
    /// its root's command line to go by.
    pub fn differs_from(&self, words: &[OsString], launch: &Launch) -> Option<Difference> {
        match &self.launch {
            Some(earlier) => launch.difference(earlier),
            None => (words.join(" ".as_ref()) != *self.command).then_some(Difference::Command),
        }
    }

    /// What is the same for all snapshots of one command on one kind of machine.
    pub fn lineage(&self) -> String {
        let gpus = Vec::from_iter(self.machine.gpus.iter().map(|gpu| &*gpu.name)).join(",");
        let command = self
            .launch
            .as_ref()
            .map_or(self.command.clone(), |it| it.without_scripts().to_string());
        format!("{command}\n{}\n{gpus}", self.machine.driver)
    }

    /// Lets the processes read and write their images, also after root has copied the folder. Their user
    /// can put anything in `gpu`, so a link or a file with a second name is left alone.
    pub(crate) fn hand_over_images(&self, top: &OpenFolder) {
        let Ok(gpu) = top.folder(Folder::GPU) else { return };
        let images = self.images.iter().filter_map(|name| gpu.file(name).ok());
        let images = images.filter(|image| image.metadata().is_ok_and(|it| it.nlink() == 1));
        for file in images.chain(gpu.as_file()) {
            // On a read-only folder they may well have that right already.
            let _ = fchown(file, Some(self.owner.0), Some(self.owner.1));
        }
    }

    pub(crate) fn read(file: File) -> io::Result<Self> {
        let text = io::read_to_string(file.take(MAX_BYTES))?;
        let value: serde_json::Value = serde_json::from_str(&text)?;
        if let Some(version) = value["version"].as_u64().filter(|&found| found > VERSION.into()) {
            return Err(io::Error::other(format!(
                "it has version {version}, and this release reads up to {VERSION}; use a newer gpuckpt"
            )));
        }
        let manifest: Self = serde_json::from_value(value)?;
        let names = manifest.shared_files.iter().flat_map(|file| &file.names);
        let names = names.chain(manifest.files.iter().flat_map(|file| [&file.folder, &file.name]));
        let names = names.chain(manifest.outer_files.iter().flat_map(|file| &file.copy));
        let is_path = |name: &&String| Path::new(name).file_name() != Some(name.as_ref());
        let path = names.chain(&manifest.images).chain([&manifest.id]).find(is_path).cloned();
        match path {
            Some(name) => Err(io::Error::other(format!("{name:?} is not the name of a file"))),
            None => Ok(manifest),
        }
    }

    pub(crate) fn write_draft(&self, top: &OpenFolder) -> io::Result<()> {
        let mut file = top.create_file(Folder::DRAFT)?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        file.sync_all()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_version_1_manifest_is_read_whole() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/version-1.json");
        let stored: serde_json::Value =
            serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let read = serde_json::to_value(
            super::Manifest::read(std::fs::File::open(path).unwrap()).unwrap(),
        )
        .unwrap();
        assert!(stored.as_object().unwrap().iter().all(|(field, value)| read[field] == *value));
    }
}
