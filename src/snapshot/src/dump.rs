//! CRIU's part of taking a snapshot, by this process or by the daemon's broker.

use crate::{
    Broker, Folder, Manifest, cannot, connections,
    criu::{self, Criu},
    driver_sockets, go_on, seal, shared_files, stdio,
};
use gpuckpt_host::{OpenFolder, Target};
use gpuckpt_protocol::{Failure, broker::Dump};
use std::process::Stdio;

/// The new snapshot's folder, and that of CRIU's images in it.
pub(crate) struct Place {
    pub folder: Folder,
    pub top: OpenFolder,
    pub criu: OpenFolder,
}

/// What a dump that succeeds leaves of the tree. A broker's never ends it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Leave {
    Running,
    Stopped,
    Nothing,
}

/// Who runs CRIU.
pub(crate) enum Dumper<'a> {
    Own(Criu),
    Broker(&'a Broker),
}

impl<'a> Dumper<'a> {
    pub fn new(broker: Option<&'a Broker>) -> Result<Self, Failure> {
        broker.map_or_else(|| Criu::find().map(Self::Own), |it| Ok(Self::Broker(it)))
    }

    /// Dumps a `tree` that has left its GPUs, and completes the `manifest`.
    pub fn dump(
        &self,
        root: Target,
        tree: &[Target],
        place: &Place,
        leave: Leave,
        manifest: &mut Manifest,
    ) -> Result<(), Failure> {
        let externals = stdio::find(root, tree, manifest);
        manifest.saves_tcp = connections::must_be_saved(root, tree)?;
        let order = Dump { root: root.0, saves_tcp: manifest.saves_tcp, externals };
        let _lock = criu::take_lock()?;
        let dumped = match self {
            Self::Own(criu) => {
                manifest.driver_sockets = driver_sockets::find(tree);
                dump_here(criu, &order, place, leave, manifest)
            }
            Self::Broker(broker) => {
                let dumped = broker.dump(order).and_then(|()| save_files(root, place, manifest));
                if dumped.is_err() || leave == Leave::Running {
                    go_on(root);
                }
                dumped
            }
        };
        dumped.inspect_err(|_| shared_files::remove_links(&shared_files::find(tree)))
    }
}

/// Leaves the manifest as a draft, which the broker seals.
fn save_files(root: Target, place: &Place, manifest: &mut Manifest) -> Result<(), Failure> {
    let tree = Vec::from_iter(Target::with_descendants(&[root].into()));
    let saved = seal::save_files(&tree, &place.top, manifest)
        .and_then(|()| manifest.write_draft(&place.top));
    saved.map_err(|error| Failure::refusal(format!("cannot save the server's files: {error}")))
}

fn dump_here(
    criu: &Criu,
    order: &Dump,
    place: &Place,
    leave: Leave,
    manifest: &mut Manifest,
) -> Result<(), Failure> {
    manifest.write_draft(&place.top).map_err(cannot("write to", &place.folder.0))?;
    let images = place.criu.pinned_path();
    let work = tempfile::tempdir().map_err(cannot("make a folder in", std::env::temp_dir()))?;
    let mut command = criu.command("dump", &images, order.saves_tcp, work.path());
    command
        .args(criu::dump_options(order))
        .args(manifest.shell_job.then_some("--shell-job"))
        .args(match leave {
            Leave::Running => Some("--leave-running"),
            Leave::Stopped => Some("--leave-stopped"),
            Leave::Nothing => None,
        })
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    seal::arrange(&mut command, Target(order.root), &place.folder);
    criu.run(&mut command, &images, work.path())?;
    *manifest = place.folder.read()?;
    Ok(())
}
