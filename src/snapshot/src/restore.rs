//! `gpuckpt restore`.

use crate::{
    Broker, CarryOut, Folder, Machine, Manifest, cannot,
    checksums::verify_some,
    criu::{self, Criu},
    criu_images::{Images, TcpSocket},
    head_start,
    memory_fill::FILL_FAILED,
    monitors, outer_files,
    parent::{Orders, Parent},
    pids, ports,
};
use gpuckpt_control::{Client, knock};
use gpuckpt_host::{OpenFolder, Target};
use gpuckpt_protocol::{ErrorKind, Failure, Replica, Request, Resume, Status};
use std::{
    collections::BTreeSet,
    fs::File,
    io::PipeReader,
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
    /// Who runs CRIU, if this process may not. It has lent the folder.
    pub broker: Option<&'a Broker>,
}

/// Waits until a snapshot's `gpu` folder is whole.
pub type Arrival<'a> = Box<dyn FnOnce() -> Result<(), Failure> + 'a>;

/// A server that runs again.
pub struct Restored {
    /// The root of its tree.
    pub pid: u32,
    /// How the root's end shows.
    pub ending: Ending,
    /// Whether it has a pid namespace of its own, since its old pids were taken.
    pub has_namespace: bool,
    /// How long CRIU took, with the check of its files.
    pub criu_seconds: f64,
    /// Its processes that use CUDA.
    pub members: Vec<Status>,
}

/// How a restored root's exit code is learnt.
pub enum Ending {
    /// Its parent is this child, which passes signals on and ends as it does.
    Parent(Child),
    /// Its parent writes the code here, as one byte.
    Pipe(PipeReader),
}

/// A tree that CRIU has restored, and that is not resumed yet.
enum Started {
    Here { parent: Parent, has_namespace: bool },
    ByBroker(PipeReader),
}

/// What a snapshot that fits this machine needs here.
pub struct Plan {
    folder: Folder,
    manifest: Manifest,
    device_map: Vec<[String; 2]>,
    sockets: Vec<TcpSocket>,
    socket_files: Vec<PathBuf>,
}

/// Fails if this machine cannot restore the snapshot, of which only the manifest need be there.
pub fn check_machine(folder: &Folder, job: &Restore) -> Result<(), Failure> {
    map_gpus(&folder.read()?, job)?;
    job.broker.map_or_else(|| Criu::find().map(drop), |_| Ok(()))
}

/// The same, and also if a file or an address of the server's is not as it was. It reads only the files of
/// [`Folder::is_for_the_check`]. A snapshot that does not fit fails with [`ErrorKind::InvalidValue`].
pub fn check(folder: &Folder, job: &Restore) -> Result<Plan, Failure> {
    let manifest = folder.read()?;
    if manifest.is_a_containers && job.broker.is_none() {
        let why =
            "it is a container's, and only `gpuckpt run --repo daemon` in a container restores it";
        return Err(Failure::with_kind(why, ErrorKind::InvalidValue));
    }
    let device_map = map_gpus(&manifest, job)?;
    verify_some(folder, &manifest, Folder::is_for_the_check)?;
    outer_files::check(folder, &manifest, job.library.as_deref(), false)?;
    let sockets = Images(folder.criu()).tcp_sockets().map_err(cannot("read", folder.criu()))?;
    ports::check_addresses(&sockets, manifest.saves_tcp)
        .map_err(|why| Failure::with_kind(why, ErrorKind::InvalidValue))?;
    let socket_files =
        Images(folder.criu()).socket_files().map_err(cannot("read", folder.criu()))?;
    Ok(Plan { folder: folder.clone(), manifest, device_map, sockets, socket_files })
}

/// Starts the server of a snapshot, whose GPU images may still be on their way. After a failure, no process
/// of it is left.
pub fn restore(plan: &Plan, job: &Restore, arrival: Option<Arrival>) -> Result<Restored, Failure> {
    let (Plan { folder, manifest, device_map, .. }, start) = (plan, Instant::now());
    job.broker.iter().for_each(|_| pids::pass_over(&manifest.ids));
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
            gpuckpt_image::read_ahead(&others, &has_started);
            uploads
        });
        let started = verify_some(folder, manifest, Folder::is_for_criu_alone)
            .and_then(|()| start_tree(plan, job));
        has_started.store(true, Relaxed);
        (started, ahead.join().expect("it does not panic"))
    });
    let started = started?;
    let criu_seconds = start.elapsed().as_secs_f64();
    let arrive = || arrival.map_or(Ok(()), |wait| wait().and_then(|()| take_images().map(drop)));
    let has_namespace = matches!(started, Started::Here { has_namespace: true, .. });
    let concluded = match started {
        Started::Here { parent, .. } => {
            let above = Target(parent.process.id());
            let mut tree = Target::with_descendants(&[above].into());
            tree.remove(&above);
            parent
                .conclude(resume(plan, job, &tree, arrive))
                .map(|(it, resumed)| (Ending::Parent(it), resumed))
        }
        Started::ByBroker(ending) => {
            let root = Target(manifest.pid);
            let resumed = resume(plan, job, &Target::with_descendants(&[root].into()), arrive);
            resumed.inspect_err(|_| crate::end(root)).map(|it| (Ending::Pipe(ending), it))
        }
    };
    let (ending, (pid, members)) = concluded.map_err(without_outcome)?;
    Ok(Restored { pid, ending, has_namespace, criu_seconds, members })
}

/// Returns the root's pid, and the members' statuses. The GPU images are there after `arrive`.
fn resume(
    plan: &Plan,
    job: &Restore,
    tree: &BTreeSet<Target>,
    arrive: impl FnOnce() -> Result<(), Failure>,
) -> Result<(u32, Vec<Status>), Failure> {
    let Plan { folder, manifest, device_map, .. } = plan;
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

/// Has CRIU restore the tree.
fn start_tree(plan: &Plan, job: &Restore) -> Result<Started, Failure> {
    // Two copies of one snapshot would want the same pids, ports, files and spare socket names.
    let (_lock, manifest) = (criu::take_lock()?, &plan.manifest);
    ports::check_ports(&plan.sockets)
        .and_then(|()| ports::check_socket_files(&plan.socket_files))
        .map_err(|why| Failure::with_kind(why, ErrorKind::NotReady))?;
    let library = job.library.as_deref();
    let stand_ins = outer_files::put_back(
        manifest,
        &outer_files::check(&plan.folder, manifest, library, true)?,
    )?;
    let taken = manifest.ids.iter().find(|&&id| Target(id).path("").exists());
    let started = match (job.broker, taken) {
        (Some(_), Some(id)) => {
            let why =
                format!("the server had pid {id}, which is in use; restore it in a new container");
            Err(Failure::with_kind(why, ErrorKind::NotReady))
        }
        (Some(broker), None) => {
            broker.restore((&plan.folder, manifest), &stand_ins, &job.output).map(Started::ByBroker)
        }
        (None, _) => {
            let (criu, folder, has_namespace) =
                (Criu::find()?, plan.folder.clone(), taken.is_some());
            start_here(Orders { criu, folder, has_namespace, fills: true, stand_ins }, job)
        }
    };
    started.inspect(|_| manifest.members.iter().for_each(|member| knock(&member.socket)))
}

fn start_here(mut orders: Orders, job: &Restore) -> Result<Started, Failure> {
    loop {
        match orders.carry_out(&job.output) {
            Ok(parent) => return Ok(Started::Here { parent, has_namespace: orders.has_namespace }),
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
    }
}

/// Where a failed resume has left the processes no longer holds.
fn without_outcome(failure: Failure) -> Failure {
    let message =
        format!("{}. Nothing was started, and the snapshot is unchanged", failure.cause());
    Failure { message, harmed: false, pid: None, ..failure }
}
