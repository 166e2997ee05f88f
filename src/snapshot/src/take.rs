//! `gpuckpt snapshot`.

use crate::{
    Broker, CarryOut, Folder, Launch, Machine, Manifest, cannot, connections, criu,
    criu_images::Images,
    dump::{Dumper, Leave, Place},
    go_on,
    manifest::{Member, VERSION},
    monitors, obstacles, outer_files, ports,
};
use gpuckpt_control::{Client, socket_name};
use gpuckpt_host::{OpenFolder, Target, random_id};
use gpuckpt_protocol::{Failure, Request, State, Status, Suspend};
use nix::sys::signal::{SigSet, Signal};
use std::{fs, io, os::unix::fs::MetadataExt, path::Path, time::UNIX_EPOCH};

/// What becomes of the tree.
#[derive(Clone, Copy)]
pub enum Afterwards<'a> {
    /// It lives on, in the state that it had.
    Runs,
    /// CRIU ends it, once the folder is on the disk.
    Ends,
    /// It stays stopped while this keeps the snapshot elsewhere, and is then the caller's to [`end`]. If that
    /// fails, it lives on.
    Stops(&'a dyn Fn(&Manifest) -> Result<(), Failure>),
}

/// What to take.
pub struct Take<'a> {
    /// The root of the tree.
    pub root: Target,
    /// The states of its processes that use CUDA.
    pub members: Vec<Status>,
    /// Where to. It must be empty, if it exists.
    pub folder: Folder,
    /// What becomes of the tree.
    pub afterwards: Afterwards<'a>,
    /// How the root was started.
    pub launch: Option<Launch>,
    /// Whether the discardable memory is left out.
    pub discard: bool,
    /// This machine.
    pub machine: Machine,
    /// How to suspend and resume.
    pub carry_out: CarryOut<'a>,
    /// Who runs CRIU, if this process may not. It has lent the folder, and seals the snapshot later.
    pub broker: Option<&'a Broker>,
}

/// Takes a snapshot, and also returns what could keep it from being restored. After a failure, the tree is as
/// it was.
pub fn take(job: &Take) -> Result<(Manifest, Vec<String>), Failure> {
    let tree = Vec::from_iter(Target::with_descendants(&[job.root].into()));
    check_tree(job, &tree).map_err(Failure::refusal)?;
    let pids = Vec::from_iter(job.members.iter().map(|member| member.pid));
    let monitors = monitors::among(tree.iter().copied().filter(|other| !pids.contains(&other.0)))?;
    obstacles::check(&tree, &[&pids[..], &monitors].concat())?;
    connections::must_be_saved(job.root, &tree)?;
    let dumper = Dumper::new(job.broker)?;
    let leave = match job.afterwards {
        Afterwards::Runs => Leave::Running,
        Afterwards::Ends => Leave::Nothing,
        Afterwards::Stops(_) => Leave::Stopped,
    };
    // A lock that is held for good is met here, while the server still runs.
    criu::take_lock()?;
    let mut manifest = describe(job, &monitors).map_err(cannot("look at", job.root.path("")))?;
    let place = prepare(&job.folder, &manifest).map_err(cannot("use", &job.folder.0))?;

    // An interrupt would leave the server suspended, so it is not heard from here on.
    let _ = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]).thread_block();
    let saved = leave_the_gpu(job, &pids, &monitors, &mut manifest)
        .and_then(|()| obstacles::check(&tree, &[]))
        .and_then(|()| dumper.dump(job.root, &tree, &place, leave, &mut manifest));
    let kept = saved.and_then(|()| match job.afterwards {
        Afterwards::Stops(keep) => keep(&manifest),
        _ => Ok(()),
    });
    if kept.is_err() && matches!(job.afterwards, Afterwards::Stops(_)) {
        go_on(job.root);
    }
    match kept {
        Ok(()) if matches!(job.afterwards, Afterwards::Runs) => {
            come_back(job, &monitors).map_err(|failure| Failure {
                message: format!("the snapshot is whole, but {}", failure.message),
                ..failure
            })?
        }
        Ok(()) => {}
        Err(failure) => return Err(undo(job, &place.top, &monitors, failure)),
    }
    let sockets = Images(job.folder.criu()).tcp_sockets().unwrap_or_default();
    let mut warnings = outer_files::warnings(&job.folder, &manifest).unwrap_or_default();
    warnings.extend(ports::warning(&sockets, manifest.saves_tcp));
    Ok((manifest, warnings))
}

fn check_tree(job: &Take, tree: &[Target]) -> Result<(), &'static str> {
    if job.root == Target(1) {
        Err("CRIU cannot save a container's first process from inside; start the server under an \
             init, such as `docker run --init`, and name the server")
    } else if tree.contains(&Target(std::process::id())) {
        Err("this command is part of that tree; run it from outside")
    } else if job.members.iter().any(|member| member.state == State::Locked) {
        Err("a caller of the checkpoint API has locked it; unlock it first")
    } else {
        Ok(())
    }
}

fn describe(job: &Take, monitors: &[u32]) -> io::Result<Manifest> {
    let own_pid = |pid: &u32| Target(*pid).own_name().map(|name| name.1);
    let member = |status: &Status| {
        Ok(Member { pid: own_pid(&status.pid)?, socket: socket_name(Target(status.pid))? })
    };
    let owner = fs::metadata(Target(job.members[0].pid).path(""))?;
    Ok(Manifest {
        version: VERSION,
        id: random_id()?,
        pid: own_pid(&job.root.0)?,
        command: job.root.command_line(),
        created: UNIX_EPOCH.elapsed().ok().map(|time| time.as_secs()),
        gpuckpt_version: Some(env!("CARGO_PKG_VERSION").into()),
        launch: job.launch.clone(),
        machine: job.machine.clone(),
        used_gpus: Vec::new(),
        members: job.members.iter().map(member).collect::<io::Result<_>>()?,
        owner: (owner.uid(), owner.gid()),
        groups: Target(job.members[0].pid).groups(),
        images: Vec::new(),
        monitors: monitors.iter().map(own_pid).collect::<io::Result<_>>()?,
        ids: Vec::new(),
        shell_job: job.root.sessions().first() != Some(&job.root.0),
        saves_tcp: false,
        terminal: false,
        outlets: Vec::new(),
        driver_sockets: Vec::new(),
        shared_files: Vec::new(),
        outer_files: Vec::new(),
        files: Vec::new(),
        is_a_containers: false,
    })
}

/// The server's user may pass through the folder, and owns only the GPU images.
fn prepare(folder: &Folder, manifest: &Manifest) -> io::Result<Place> {
    let top = OpenFolder::create(&folder.0, 0o711)?;
    if top.names()?.iter().any(|name| name != "lost+found") {
        return Err(io::Error::other("it is not empty; choose a new folder"));
    }
    let criu = top.create_folder(Folder::CRIU)?;
    top.create_folder(Folder::GPU)?;
    top.create_folder(Folder::SHM)?;
    top.create_folder(Folder::FILES)?;
    manifest.hand_over_images(&top);
    Ok(Place { folder: folder.clone(), top, criu })
}

fn leave_the_gpu(
    job: &Take,
    pids: &[u32],
    monitors: &[u32],
    manifest: &mut Manifest,
) -> Result<(), Failure> {
    let suspend =
        Suspend { to: Some(job.folder.gpu()), discard: job.discard, ..Suspend::default() };
    for status in (job.carry_out)(&Request::Suspend(suspend), pids)? {
        let names =
            status.image_files.iter().filter_map(|file| Path::new(file).file_name()?.to_str());
        manifest.images.extend(names.map(String::from));
        manifest.used_gpus.extend(status.gpus);
    }
    // A process may see another folder under that path.
    job.folder.images(manifest)?;
    monitors::checkpoint(monitors)?;
    let step_aside = |&pid| {
        Client::new(pid).tell(&Request::StepAside).map_err(|error| Failure::from(error).of(pid))
    };
    pids.iter().try_for_each(|pid| step_aside(pid).map(drop))
}

/// Brings each process back to the state that it had. Any command gives its socket its name back.
fn come_back(job: &Take, monitors: &[u32]) -> Result<(), Failure> {
    let monitors = monitors::restore(monitors, &[]);
    for (request, was_suspended) in
        [(Request::resume(None), false), (Request::suspend(true, None), true)]
    {
        let members = job.members.iter().filter(|member| member.awaits_a_resume() == was_suspended);
        let pids = Vec::from_iter(members.map(|member| member.pid));
        if !pids.is_empty() {
            (job.carry_out)(&request, &pids)?;
        }
    }
    monitors
}

/// Takes the server and the folder back, and says where that has left them.
fn undo(job: &Take, top: &OpenFolder, monitors: &[u32], failure: Failure) -> Failure {
    let (folder, back) = (&job.folder, come_back(job, monitors));
    let has_ended = job.members.iter().any(|member| !Target(member.pid).is_alive());
    // CRIU ends the server after the snapshot is sealed, and may fail even then.
    if let Err(second) = &back
        && top.stat(Folder::MANIFEST).is_ok()
    {
        let server =
            if has_ended { "The server has ended".into() } else { format!("Then {second}") };
        let message = format!("{}. {server}. The snapshot is whole", failure.cause());
        return Failure { message, harmed: has_ended || second.harmed, cause_len: None, ..failure };
    }
    let is_running = back.is_ok() && !job.members.iter().any(Status::awaits_a_resume);
    for name in [Folder::DRAFT, Folder::MANIFEST].into_iter().chain(Folder::PARTS) {
        if let Some(part) = top.folder(name).ok().filter(|_| is_running || name != Folder::GPU) {
            part.names().into_iter().flatten().for_each(|file| _ = part.remove(file));
        }
        let _ = top.remove(name);
    }
    let outcome = match &back {
        Ok(()) if is_running => "The server runs on".into(),
        Ok(()) if top.stat(Folder::GPU).is_ok() => {
            format!("The server is suspended, and needs {:?} to resume", folder.gpu())
        }
        Ok(()) => "The server is suspended, and can be resumed".into(),
        Err(second) => format!("Then {second}"),
    };
    let harmed = failure.harmed || has_ended || back.is_err_and(|second| second.harmed);
    Failure { message: format!("{}. {outcome}", failure.cause()), harmed, ..failure }
}
