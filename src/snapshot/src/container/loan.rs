//! A snapshot that a container may read, and have restored.

use super::{
    Caller, Workshop,
    confined::Confined,
    kernel,
    seccomp::{self, Filters},
};
use crate::{
    Folder, Manifest, cannot,
    criu::inherit,
    criu_images::Images,
    memory_fill::{FILLED, Filler},
};
use criu_confine::RestoreTerms;
use gpuckpt_protocol::{ErrorKind, Failure};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::OwnedFd, unix::fs::PermissionsExt},
    path::Path,
};

/// More than a server has standard streams, sockets of the driver and files that are replaced.
const MAX_INHERITED: usize = 256;

/// Its folder must be in one that only root can pass through, since its files become readable by all.
pub struct Loan<'a> {
    place: (&'a Caller, &'a Workshop),
    folder: Folder,
    manifest: Manifest,
    /// The snapshot's seccomp filters, with the caller's.
    filters: Filters,
    /// The container's own descriptors, with the names of the files that they stand for.
    inherited: Vec<(String, OwnedFd)>,
}

impl<'a> Loan<'a> {
    /// Fails if the server would have more rights than the caller. Also returns the folder, read-only.
    pub fn new(
        caller: &'a Caller,
        workshop: &'a Workshop,
        folder: Folder,
    ) -> Result<(Self, OwnedFd), Failure> {
        let manifest = folder.read()?;
        if !manifest.is_a_containers {
            let why = "it was not taken through the daemon";
            return Err(Failure::with_kind(why, ErrorKind::InvalidValue));
        }
        let images = Images(folder.criu());
        let mut filters = Filters::read(&images).map_err(cannot("read", &images.0))?;
        filters.add(&caller.rights.filters);
        caller.rights.must_cover(&images, &filters)?;
        let loan =
            Self { place: (caller, workshop), folder, manifest, filters, inherited: Vec::new() };
        loan.show_files()?;
        let lent = kernel::detach(&loan.folder.0, false).map_err(cannot("lend", &loan.folder.0))?;
        Ok((loan, lent))
    }

    /// Lets the container's user read the files that are there now.
    pub fn show_files(&self) -> Result<(), Failure> {
        open_up(&self.folder.0).map_err(cannot("lend", &self.folder.0))
    }

    /// Notes a descriptor that the tree gets in the place of the file that CRIU knows by this `name`.
    pub fn inherit(&mut self, name: String, descriptor: OwnedFd) -> Result<(), Failure> {
        if self.inherited.len() == MAX_INHERITED {
            return Err(Failure::refusal(format!("a server may inherit {MAX_INHERITED} files")));
        }
        self.inherited.push((name, descriptor));
        Ok(())
    }

    /// A read-only view of the images, in which the filters are the loan's.
    fn images_for_criu(&self) -> io::Result<OwnedFd> {
        let (images, own) = (Images(self.folder.criu()), self.place.1.path.join(seccomp::IMAGE));
        let stored = images.0.join(seccomp::IMAGE);
        self.filters.write(&images, &own)?;
        open_up(&own)?;
        mount_bind(&own, &stored)?;
        let view = kernel::detach(&images.0, false);
        unmount(&stored, UnmountFlags::DETACH)?;
        view
    }

    /// Has CRIU restore the tree in the container. `ending` gets its root's exit code.
    pub fn restore(&mut self, ending: &OwnedFd) -> Result<(), Failure> {
        let (Self { place, manifest, .. }, images) = (&*self, Images(self.folder.criu()));
        let view = self.images_for_criu().map_err(cannot("adapt", &images.0))?;
        let mut criu = Confined::new(*place, "restore", view, manifest.saves_tcp)?;
        let mut prepare = || {
            for (name, descriptor) in &self.inherited {
                let number = criu.pass(descriptor)?;
                criu.command.arg(inherit(number, name));
            }
            let filler =
                Filler::new(criu.command.arg("--restore-detached"), &images, criu.work.path())?;
            open_up_sockets(criu.work.path())?;
            let terms = RestoreTerms {
                root: manifest.pid.cast_signed(),
                last_id: manifest.ids.iter().copied().max().unwrap_or(1),
                last_pid_file: criu
                    .pass(File::options().write(true).open("/proc/sys/kernel/ns_last_pid")?)?,
                filled: filler.as_ref().map(|_| FILLED.into()),
                ending: criu.pass(ending)?,
            };
            io::Result::Ok((filler, terms))
        };
        let (filler, terms) =
            prepare().map_err(cannot("prepare the restore of", &self.folder.0))?;
        let run = || criu.run(&images.0, Some(terms));
        let restored = Filler::run_beside(filler, run);
        self.inherited.clear();
        restored
    }
}

fn open_up(path: &Path) -> io::Result<()> {
    let is_folder = path.symlink_metadata()?.is_dir();
    fs::set_permissions(path, Permissions::from_mode(if is_folder { 0o755 } else { 0o644 }))?;
    let inside = is_folder.then(|| fs::read_dir(path)).transpose()?;
    inside.into_iter().flatten().try_for_each(|entry| open_up(&entry?.path()))
}

/// CRIU connects to the filler's sockets as the container's user.
fn open_up_sockets(work: &Path) -> io::Result<()> {
    let for_all = |entry: io::Result<fs::DirEntry>| {
        fs::set_permissions(entry?.path(), Permissions::from_mode(0o666))
    };
    fs::read_dir(work)?.try_for_each(for_all)
}
