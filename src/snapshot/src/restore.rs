//! `gpuckpt restore`.

use crate::{
    CarryOut, Folder, Machine, Manifest, cannot,
    checksums::verify_some,
    criu::{self, Criu},
    criu_images::{Images, TcpSocket},
    head_start, monitors, outer_files,
    parent::{FILL_FAILED, Orders, Parent},
    ports, read_ahead,
};
use gpuckpt_control::{Client, knock};
use gpuckpt_host::{OpenFolder, Target};
use gpuckpt_protocol::{ErrorKind, Failure, Replica, Request, Resume, Status};
use std::{
    fs::File,
    path::PathBuf,
    process::Child,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Instant,
};

/// What CRIU says of a pid that is taken.
const PID_TAKEN: [&str; 3] = ["File exists", "do not match expected", "pid mismatch"];

/// How to restore a snapshot.
pub struct Restore<'a> {
    /// This machine.
    pub machine: Machine,
    /// The user's pairs of old and new GPUs.
    pub device_map: Vec<[String; 2]>,
    /// The library that a snapshot without a copy of its own was taken with.
    pub library: Option<PathBuf>,
    /// What the processes that use CUDA are told.
    pub replica: Replica,
    /// The server's stdout and stderr.
    pub output: [File; 2],
    /// How to resume.
    pub carry_out: CarryOut<'a>,
}

/// Waits until a snapshot's `gpu` folder is whole.
pub type Arrival<'a> = Box<dyn FnOnce() -> Result<(), Failure> + 'a>;

/// A server that runs again.
pub struct Restored {
    /// The root of its tree.
    pub pid: u32,
    /// The process above that, which ends when the root does.
    pub parent: Child,
    /// Whether it has a pid namespace of its own, since its old pids were taken.
    pub has_namespace: bool,
    /// How long CRIU took, with the check of its files.
    pub criu_seconds: f64,
    /// Its processes that use CUDA.
    pub members: Vec<Status>,
}

/// What a snapshot that fits this machine needs here.
pub struct Plan {
    folder: Folder,
    manifest: Manifest,
    device_map: Vec<[String; 2]>,
    sockets: Vec<TcpSocket>,
}

/// Fails if this machine cannot restore the snapshot, of which only the manifest need be there.
pub fn check_machine(folder: &Folder, job: &Restore) -> Result<(), Failure> {
    map_gpus(&folder.read()?, job).and_then(|_| Criu::find()).map(drop)
}

/// The same, and also if a file or an address of the server's is not as it was. It reads only the files of
/// [`Folder::is_for_the_check`]. A snapshot that does not fit fails with [`ErrorKind::InvalidValue`].
pub fn check(folder: &Folder, job: &Restore) -> Result<Plan, Failure> {
    let manifest = folder.read()?;
    let device_map = map_gpus(&manifest, job)?;
    verify_some(folder, &manifest, Folder::is_for_the_check)?;
    outer_files::check(folder, &manifest, job.library.as_deref(), false)?;
    let sockets = Images(folder.criu()).tcp_sockets().map_err(cannot("read", folder.criu()))?;
    ports::check_addresses(&sockets, manifest.saves_tcp)
        .map_err(|why| Failure::with_kind(why, ErrorKind::InvalidValue))?;
    Ok(Plan { folder: folder.clone(), manifest, device_map, sockets })
}

/// Starts the server of a snapshot, whose GPU images may still be on their way. After a failure, no process
/// of it is left.
pub fn restore(plan: &Plan, job: &Restore, arrival: Option<Arrival>) -> Result<Restored, Failure> {
    let (Plan { folder, manifest, device_map, .. }, start) = (plan, Instant::now());
    let take_images = || {
        verify_some(folder, manifest, Folder::is_for_the_resume)?;
        let images = folder.images(manifest)?;
        OpenFolder::open(&folder.0).iter().for_each(|top| manifest.hand_over_images(top));
        Ok(images)
    };
    let images = if arrival.is_none() { take_images()? } else { Vec::new() };
    let has_started = AtomicBool::new(false);
    let (started, _uploads) = thread::scope(|scope| {
        let ahead = scope.spawn(|| {
            let (uploads, others) = head_start::begin(&images, device_map);
            read_ahead::until(&others, &has_started);
            uploads
        });
        let started = verify_some(folder, manifest, Folder::is_for_criu_alone)
            .and_then(|()| start_tree(plan, job));
        has_started.store(true, Relaxed);
        (started, ahead.join().expect("it does not panic"))
    });
    let (parent, has_namespace) = started?;
    let criu_seconds = start.elapsed().as_secs_f64();
    let arrive = || arrival.map_or(Ok(()), |wait| wait().and_then(|()| take_images().map(drop)));
    let resumed = resume(plan, job, Target(parent.process.id()), arrive);
    let (parent, (pid, members)) = parent.conclude(resumed).map_err(without_outcome)?;
    Ok(Restored { pid, parent, has_namespace, criu_seconds, members })
}

/// Returns the root's pid, and the members' statuses. The GPU images are there after `arrive`.
fn resume(
    plan: &Plan,
    job: &Restore,
    parent: Target,
    arrive: impl FnOnce() -> Result<(), Failure>,
) -> Result<(u32, Vec<Status>), Failure> {
    let Plan { folder, manifest, device_map, .. } = plan;
    let mut tree = Target::with_descendants(&[parent].into());
    tree.remove(&parent);
    let here = |old: &u32| {
        let found = tree.iter().find(|process| process.own_name().is_ok_and(|name| name.1 == *old));
        found.map(|process| process.0).ok_or(Failure::refusal(format!("process {old} has ended")))
    };
    let mut pids =
        manifest.members.iter().map(|member| here(&member.pid)).collect::<Result<Vec<_>, _>>()?;
    pids.sort();
    for &pid in &pids {
        // An earlier release's library does not know the request, which matters only if it asks for something.
        let told = Client::new(pid).tell(&Request::Restored(job.replica.clone()));
        if let Some(error) = told.err().filter(|_| job.replica != Replica::default()) {
            return Err(Failure::refusal(format!(
                "the snapshot's library cannot take --env or --reseed: {error}"
            )));
        }
    }
    arrive()?;
    let monitors = manifest.monitors.iter().map(here).collect::<Result<Vec<_>, _>>()?;
    let moved = if job.machine.has(&manifest.used_gpus) { &[][..] } else { device_map };
    let (device_map, from) = (device_map.clone(), Some(folder.gpu()));
    let request = Request::Resume(Resume { device_map, from, ..Resume::default() });
    thread::scope(|scope| {
        let monitors = scope.spawn(|| monitors::restore(&monitors, moved));
        let members = (job.carry_out)(&request, &pids)?;
        monitors.join().expect("it does not panic")?;
        Ok((here(&manifest.pid)?, members))
    })
}

fn map_gpus(manifest: &Manifest, job: &Restore) -> Result<Vec<[String; 2]>, Failure> {
    let map = job.machine.map_from(&manifest.machine, &manifest.used_gpus, &job.device_map);
    map.map_err(|why| Failure::with_kind(why, ErrorKind::InvalidValue))
}

/// Has CRIU restore the tree. Also says whether that took a new pid namespace.
fn start_tree(plan: &Plan, job: &Restore) -> Result<(Parent, bool), Failure> {
    // Two copies of one snapshot would want the same pids, ports, files and spare socket names.
    let (_lock, manifest) = (criu::take_lock()?, &plan.manifest);
    ports::check_ports(&plan.sockets)
        .map_err(|why| Failure::with_kind(why, ErrorKind::NotReady))?;
    let (criu, library) = (Criu::find()?, job.library.as_deref());
    let stand_ins = outer_files::put_back(
        manifest,
        &outer_files::check(&plan.folder, manifest, library, true)?,
    )?;
    let has_namespace = manifest.ids.iter().any(|&id| Target(id).path("").exists());
    let mut orders =
        Orders { criu, folder: plan.folder.clone(), has_namespace, fills: true, stand_ins };
    let parent = loop {
        match orders.carry_out(&job.output) {
            Ok(parent) => break parent,
            Err(failure) if orders.fills && failure.message.starts_with(FILL_FAILED) => {
                eprintln!("gpuckpt: {failure}; CRIU reads it instead");
                orders.fills = false;
            }
            Err(failure)
                if !orders.has_namespace
                    && PID_TAKEN.iter().any(|it| failure.message.contains(it)) =>
            {
                orders.has_namespace = true;
            }
            Err(failure) => return Err(failure),
        }
    };
    manifest.members.iter().for_each(|member| knock(&member.socket));
    Ok((parent, orders.has_namespace))
}

/// Where a failed resume has left the processes no longer holds.
fn without_outcome(failure: Failure) -> Failure {
    let message =
        format!("{}. Nothing was started, and the snapshot is unchanged", failure.cause());
    Failure { message, harmed: false, pid: None, ..failure }
}
