//! `gpuckpt restore`.

use crate::{
    CarryOut, Folder, Machine, Manifest, checksums,
    criu::{self, Criu},
    head_start, monitors,
    parent::{self, Orders},
    read_ahead,
};
use gpuckpt_control::knock;
use gpuckpt_host::{OpenFolder, Target};
use gpuckpt_protocol::{ErrorKind, Failure, Request, Resume, Status};
use std::{
    fs::File,
    process::Child,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Instant,
};

/// What CRIU says of a pid that is taken.
const PID_TAKEN: [&str; 3] = ["File exists", "do not match expected", "pid mismatch"];

/// What to restore.
pub struct Restore<'a> {
    /// The snapshot.
    pub folder: Folder,
    /// This machine.
    pub machine: Machine,
    /// The user's pairs of old and new GPUs.
    pub device_map: Vec<[String; 2]>,
    /// Where the server's output goes.
    pub output: File,
    /// How to resume.
    pub carry_out: CarryOut<'a>,
}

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

/// Starts the server of a snapshot. After a failure, nothing of it is left.
pub fn restore(job: &Restore) -> Result<Restored, Failure> {
    let (folder, manifest) = (&job.folder, job.folder.read()?);
    let device_map = map_gpus(&manifest, &job.machine, &job.device_map)?;
    let images = folder.images(&manifest)?;
    let criu = Criu::find()?;
    if let Ok(top) = OpenFolder::open(&folder.0) {
        manifest.hand_over_images(&top);
    }

    let start = Instant::now();
    let has_started = AtomicBool::new(false);
    let (started, _uploads) = thread::scope(|scope| {
        let ahead = scope.spawn(|| {
            let (uploads, others) = head_start::begin(&images, &device_map);
            read_ahead::until(&others, &has_started);
            uploads
        });
        let started =
            checksums::verify(folder, &manifest).and_then(|_| start_tree(job, criu, &manifest));
        has_started.store(true, Relaxed);
        (started, ahead.join().expect("it does not panic"))
    });
    let (mut parent, has_namespace) = started?;
    let criu_seconds = start.elapsed().as_secs_f64();
    let mut tree = Target::with_descendants(&[Target(parent.id())].into());
    tree.remove(&Target(parent.id()));
    let here = |old: &u32| {
        let found = tree.iter().find(|process| process.own_name().is_ok_and(|name| name.1 == *old));
        found.map(|process| process.0).ok_or(Failure::refusal(format!("process {old} has ended")))
    };
    let resume = || {
        let mut pids = manifest
            .members
            .iter()
            .map(|member| here(&member.pid))
            .collect::<Result<Vec<_>, _>>()?;
        pids.sort();
        let monitors = manifest.monitors.iter().map(here).collect::<Result<Vec<_>, _>>()?;
        let moved = if job.machine.has(&manifest.used_gpus) { &[][..] } else { &device_map };
        let (device_map, from) = (device_map.clone(), Some(folder.gpu()));
        let request = Request::Resume(Resume { device_map, from, ..Resume::default() });
        thread::scope(|scope| {
            let monitors = scope.spawn(|| monitors::restore(&monitors, moved));
            let members = (job.carry_out)(&request, &pids)?;
            monitors.join().expect("it does not panic")?;
            Ok((here(&manifest.pid)?, members))
        })
    };
    let resumed = resume();
    parent::conclude(&mut parent, resumed.is_ok());
    let (pid, members) = resumed.map_err(without_outcome)?;
    Ok(Restored { pid, parent, has_namespace, criu_seconds, members })
}

/// Fails if this machine cannot restore the snapshot, of which only the manifest need be there.
pub fn check(
    folder: &Folder,
    machine: &Machine,
    requested_map: &[[String; 2]],
) -> Result<(), Failure> {
    map_gpus(&folder.read()?, machine, requested_map).and_then(|_| Criu::find()).map(drop)
}

fn map_gpus(
    manifest: &Manifest,
    machine: &Machine,
    requested_map: &[[String; 2]],
) -> Result<Vec<[String; 2]>, Failure> {
    let map = machine.map_from(&manifest.machine, &manifest.used_gpus, requested_map);
    map.map_err(|why| Failure::with_kind(why, ErrorKind::InvalidValue))
}

/// Has CRIU restore the tree, and says whether that took a new pid namespace.
fn start_tree(job: &Restore, criu: Criu, manifest: &Manifest) -> Result<(Child, bool), Failure> {
    // Two copies of one snapshot would want the same pids, shared files and spare socket names.
    let _lock = criu::take_lock()?;
    let are_taken = manifest.ids.iter().any(|&id| Target(id).path("").exists());
    let mut orders = Orders { criu, folder: job.folder.clone(), has_namespace: are_taken };
    let parent = orders.carry_out(&job.output).or_else(|failure| {
        let were_taken =
            !are_taken && PID_TAKEN.iter().any(|words| failure.message.contains(words));
        orders.has_namespace = true;
        if were_taken { orders.carry_out(&job.output) } else { Err(failure) }
    })?;
    manifest.members.iter().for_each(|member| knock(&member.socket));
    Ok((parent, orders.has_namespace))
}

/// Where a failed resume has left the processes no longer holds.
fn without_outcome(failure: Failure) -> Failure {
    let message =
        format!("{}. Nothing was started, and the snapshot is unchanged", failure.cause());
    Failure { message, harmed: false, pid: None, ..failure }
}
