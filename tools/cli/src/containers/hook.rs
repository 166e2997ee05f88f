//! The OCI hook that has a container's loader preload the library, if it can load it.
//!
//! The spec's `LD_PRELOAD` would replace the image's own, so this mounts a longer `/etc/ld.so.preload`. It runs
//! in the container's mount namespace, before that has its root. It runs nothing of the image's.

use crate::installation;
use anyhow::{Context, Result, ensure};
use goblin::elf::{Elf, header::EM_X86_64};
use rustix::{
    fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fstat, openat2},
    mount::{
        MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount, mount_remount, move_mount,
        open_tree, unmount,
    },
};
use serde_json::Value;
use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::Path,
};

/// The hidden subcommand that calls [`run`].
pub const COMMAND: &str = "cdi-hook";
/// An empty folder beside the copied command's `bin`.
pub const MOUNT_POINT: &str = "mnt";
/// Where a container has the folder with the library.
pub const LIBEXEC: &str = "/usr/local/libexec/gpuckpt";
pub const PRELOAD_FILE: &str = "/etc/ld.so.preload";
/// Where glibc's loader looks in any case, on Debian's, Red Hat's and Arch's kin.
const LIBRARY_FOLDERS: [&str; 6] =
    ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu", "lib64", "usr/lib64", "lib", "usr/lib"];
const MAX_FILE: u64 = 64 << 20;

/// A failure here must not keep the container from starting. `gpuckpt doctor` in it tells the outcome.
pub fn run() {
    if let Err(error) = preload() {
        eprintln!("gpuckpt: the container runs without the library: {error:#}");
    }
}

fn preload() -> Result<()> {
    let state: Value = serde_json::from_reader(io::stdin())?;
    let bundle = Path::new(state["bundle"].as_str().context("the state names no bundle")?);
    let config: Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
    let root =
        Root(File::open(bundle.join(config["root"]["path"].as_str().context("it has no root")?))?);
    root.must_load(&fs::read(installation::library().map_err(anyhow::Error::msg)?)?)?;
    let target = root.open(PRELOAD_FILE).or_else(|_| root.create(PRELOAD_FILE))?;
    let mut list = read(&target)?;
    list.extend(format!("\n{LIBEXEC}/libgpuckpt.so\n").bytes());
    mount_over(&target, list.trim_ascii_start())
}

/// The container's root. Its links lead nowhere else.
struct Root(File);

impl Root {
    fn resolve(&self, path: &str, flags: OFlags, mode: u32) -> io::Result<OwnedFd> {
        let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        Ok(openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::from(mode), inside)?)
    }

    /// Only finds the file, since to open a device or a pipe can do things.
    fn open(&self, path: &str) -> io::Result<OwnedFd> {
        self.resolve(path, OFlags::PATH, 0)
    }

    fn create(&self, path: &str) -> io::Result<OwnedFd> {
        let _ = rustix::fs::mkdirat(&self.0, "etc", Mode::from(0o755));
        self.resolve(path, OFlags::CREATE | OFlags::EXCL | OFlags::RDONLY, 0o644)
    }

    /// Fails if the image lacks a library or a symbol version that `ours` needs. Either would end every program.
    fn must_load(&self, ours: &[u8]) -> Result<()> {
        let ours = Elf::parse(ours)?;
        for &name in &ours.libraries {
            let versions_in =
                |folder| versions_of(&read(&self.open(&format!("{folder}/{name}")).ok()?).ok()?);
            let has = LIBRARY_FOLDERS.iter().find_map(versions_in);
            let has = has.with_context(|| format!("the image has no {name}"))?;
            let needs = ours.verneed.iter().flatten();
            for need in needs.filter(|it| ours.dynstrtab.get_at(it.vn_file) == Some(name)) {
                for version in need.iter().filter_map(|it| ours.dynstrtab.get_at(it.vna_name)) {
                    ensure!(
                        has.iter().any(|it| it == version),
                        "the image's {name} lacks {version}"
                    );
                }
            }
        }
        Ok(())
    }
}

/// The symbol versions that a library for x86-64 defines.
fn versions_of(library: &[u8]) -> Option<Vec<String>> {
    let elf = Elf::parse(library).ok().filter(|it| it.header.e_machine == EM_X86_64)?;
    let names = elf.verdef.iter().flatten().filter_map(|it| it.iter().next().map(|it| it.vda_name));
    Some(names.filter_map(|at| elf.dynstrtab.get_at(at)).map(String::from).collect())
}

fn read(found: &OwnedFd) -> Result<Vec<u8>> {
    ensure!(FileType::from_raw_mode(fstat(found)?.st_mode).is_file(), "it is no regular file");
    let (file, mut bytes) =
        (File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))?, Vec::new());
    Ok(file.take(MAX_FILE).read_to_end(&mut bytes).map(|_| bytes)?)
}

/// Puts a read-only file with these `bytes` over the `target`, which itself stays as it is.
fn mount_over(target: &OwnedFd, bytes: &[u8]) -> Result<()> {
    let place = env::current_exe()?.with_file_name("..").join(MOUNT_POINT);
    let file = place.join("preload");
    mount("gpuckpt", &place, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, None)?;
    let attach = || {
        fs::write(&file, bytes)?;
        fs::set_permissions(&file, Permissions::from_mode(0o644))?;
        mount_remount(&place, MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, "")?;
        let tree = open_tree(CWD, &file, OpenTreeFlags::OPEN_TREE_CLONE)?;
        let by_descriptors =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(move_mount(tree, "", target, "", by_descriptors)?)
    };
    let attached = attach();
    unmount(&place, UnmountFlags::DETACH)?;
    attached
}
