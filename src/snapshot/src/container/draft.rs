//! A container's snapshot while it is taken.
//!
//! ```text
//! lent/       the container's to write: its GPU images, the copies of its files, and its manifest
//! snapshot/   what is stored: CRIU's images, which the container can never write, and links to those files
//! ```

use super::{
    Caller, Workshop,
    confined::Confined,
    kernel,
    seccomp::{self, Filters},
};
use crate::{
    Folder, Manifest, cannot, checksums,
    criu::dump_options,
    criu_images::Images,
    driver_sockets::{self, DriverSocket},
};
use gpuckpt_host::{OpenFolder, random_id};
use gpuckpt_protocol::{Failure, broker::Dump};
use rustix::fs::{AtFlags, fstatvfs, linkat};
use std::{
    fs, io,
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, chown, fchown},
    },
    path::PathBuf,
    time::UNIX_EPOCH,
};

/// The kinds of file that a standard stream can be. CRIU's other externals are namespaces, mounts and devices.
const STREAMS: [&str; 3] = ["unix[", "tty[", "file["];

/// It is in a [`Workshop`], and lasts as long as that or the container's descriptor.
pub struct Draft<'a> {
    place: (&'a Caller, &'a Workshop),
    lent: PathBuf,
    snapshot: Folder,
    dumped: Option<Dumped>,
}

/// What the broker knows of a tree at first hand.
struct Dumped {
    order: Dump,
    driver_sockets: Vec<DriverSocket>,
}

impl<'a> Draft<'a> {
    /// It may take so many `bytes`. Also returns the folder that the container gets.
    pub fn new(
        caller: &'a Caller,
        workshop: &'a Workshop,
        bytes: u64,
    ) -> Result<(Self, OwnedFd), Failure> {
        let (lent, snapshot) = (workshop.path.join("lent"), Folder(workshop.path.join("snapshot")));
        let draft = Self { place: (caller, workshop), lent, snapshot, dumped: None };
        let make = || {
            workshop.limit_to(bytes)?;
            for folder in [&draft.lent, &draft.snapshot.criu()] {
                fs::create_dir_all(folder.parent().unwrap_or(folder))?;
                fs::create_dir(folder)?;
                chown(folder, Some(draft.owner().0), Some(draft.owner().1))?;
            }
            kernel::detach(&draft.lent, true)
        };
        let lent = make().map_err(cannot("make", &draft.lent))?;
        Ok((draft, lent))
    }

    fn owner(&self) -> (u32, u32) {
        let credentials = &self.place.0.rights.credentials;
        (credentials.user, credentials.group)
    }

    /// Has CRIU dump the tree, and leave it stopped. CRIU has the `watched` descriptor open until it ends.
    pub fn dump(&mut self, order: Dump, watched: OwnedFd) -> Result<(), Failure> {
        let (caller, images) = (self.place.0, Images(self.snapshot.criu()));
        if fs::read_dir(&images.0).is_ok_and(|mut files| files.next().is_some()) {
            return Err(Failure::refusal("a snapshot has one dump"));
        }
        let is_stream = |name: &&String| STREAMS.iter().any(|kind| name.starts_with(kind));
        if let Some(name) = order.externals.iter().find(|name| !is_stream(name)) {
            return Err(Failure::refusal(format!("{name:?} is no standard stream")));
        }
        let driver_sockets = driver_sockets::find(&caller.tree_of(order.root)?);
        let folder = kernel::detach(&images.0, true).map_err(cannot("use", &images.0))?;
        let mut criu = Confined::new(self.place, "dump", folder, order.saves_tcp)?;
        criu.command.arg("--leave-stopped").args(dump_options(&order));
        criu.pass(watched).map_err(cannot("prepare the dump to", &images.0))?;
        criu.run(&images.0, None)?;
        let mut filters = Filters::read(&images).map_err(cannot("read", &images.0))?;
        caller.rights.must_cover(&images, &filters)?;
        filters.leave_out(&caller.rights.filters);
        filters
            .write(&images, &images.0.join(seccomp::IMAGE))
            .map_err(cannot("write to", &images.0))?;
        self.show_small_images().map_err(cannot("copy CRIU's images to", &self.lent))?;
        self.dumped = Some(Dumped { order, driver_sockets });
        Ok(())
    }

    fn show_small_images(&self) -> io::Result<()> {
        let (from, to) = (
            OpenFolder::open(&self.snapshot.criu())?,
            OpenFolder::open(&self.lent)?.folder(Folder::CRIU)?,
        );
        let names = from.names()?.into_iter().map(|name| name.display().to_string());
        for name in
            names.filter(|name| Folder::is_for_the_check(&format!("{}/{name}", Folder::CRIU)))
        {
            let mut copy = to.create_file(&name)?;
            io::copy(&mut from.file(&name)?, &mut copy)?;
            fchown(copy, Some(self.owner().0), Some(self.owner().1))?;
        }
        Ok(())
    }

    /// Puts the snapshot together. What a restore by the broker reads of the manifest is the broker's own.
    pub fn seal(self) -> Result<(Folder, Manifest), Failure> {
        let dumped = self.dumped.as_ref().ok_or(Failure::refusal("nothing has been dumped"))?;
        let seal = || {
            let (lent, top) = (OpenFolder::open(&self.lent)?, OpenFolder::open(&self.snapshot.0)?);
            let mut manifest = Manifest {
                id: random_id()?,
                pid: dumped.order.root,
                created: UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs()),
                owner: self.owner(),
                ids: Images(self.snapshot.criu()).ids(),
                saves_tcp: dumped.order.saves_tcp,
                driver_sockets: dumped.driver_sockets.clone(),
                is_a_containers: true,
                ..Manifest::read(lent.file(Folder::DRAFT)?)?
            };
            take_over(&lent, &top)?;
            manifest.files = checksums::list(&top, &manifest)?;
            manifest.write_draft(&top)?;
            top.rename(Folder::DRAFT, Folder::MANIFEST).map(|()| manifest)
        };
        let manifest = seal()
            .map_err(|error| Failure::refusal(format!("cannot seal the snapshot: {error}")))?;
        Ok((self.snapshot, manifest))
    }
}

/// Links the container's files into the snapshot, without following any link of its own.
fn take_over(lent: &OpenFolder, top: &OpenFolder) -> io::Result<()> {
    let disk = fstatvfs(top)?;
    let mut room = disk.f_blocks * disk.f_frsize;
    for part in [Folder::GPU, Folder::SHM, Folder::FILES] {
        let (from, to) = (lent.folder(part)?, top.create_folder(part)?);
        for name in from.names()? {
            linkat(&from, &name, &to, &name, AtFlags::empty())?;
            // A sparse file could keep the broker reading for ever.
            let left = room.checked_sub(to.file(&name)?.metadata()?.size());
            room =
                left.ok_or(io::Error::other("its files are larger than the machine's memory"))?;
        }
    }
    Ok(())
}
