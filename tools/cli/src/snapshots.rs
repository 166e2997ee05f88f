//! `gpuckpt snapshot`, `restore` and `push`.

use crate::{
    Output, arguments::RestoreArguments, changes::carry_out, nvml, processes::failure, progress,
    service, values::Source,
};
use gpuckpt_coordinator::Choice;
use gpuckpt_host::{OpenFolder, Target, locks, open_output};
use gpuckpt_protocol::{
    Failure, Request, Status,
    units::{Bytes, plain},
};
use gpuckpt_snapshot::{Folder, Machine, Restore, Take, describe_writer, other_writer};
use serde_json::json;
use std::{
    fs::File,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Instant,
};

pub fn take(
    pid: u32,
    folder: PathBuf,
    leave_running: bool,
    discard: bool,
) -> Result<Output, Failure> {
    let start = Instant::now();
    let members = gpuckpt_coordinator::choose(&[pid], Choice::Trees)
        .map_err(|(pid, error)| failure(pid, error))?;
    spare_the_runtime_folder(&folder);
    let job = Take {
        root: Target(pid).process(),
        members,
        folder: Folder(folder),
        leave_running,
        discard,
        machine: nvml::machine()?,
        carry_out: &|request: &Request, pids: &[u32]| carry_out(request, pids, None),
    };
    let manifest = gpuckpt_snapshot::take(&job)?;
    let (folder, seconds) = (job.folder.0.display().to_string(), start.elapsed().as_secs_f64());
    let outcome = match job.members.iter().any(Status::awaits_a_resume) {
        _ if !leave_running => "it has ended",
        true => "it is still suspended, and needs that folder to resume",
        false => "it runs on",
    };
    Ok(Output {
        text: format!("saved {pid} to {} in {seconds:.3} s; {outcome}", plain(&folder)),
        json: json!({ "id": manifest.id, "folder": folder, "pid": pid, "seconds": seconds }),
    })
}

/// Also returns the server's parent, which is a child of this process.
pub fn restore(arguments: RestoreArguments) -> Result<(Output, Target), Failure> {
    let RestoreArguments { source, cache, log, room, device_map, .. } = arguments;
    let (start, machine) = (Instant::now(), nvml::machine()?);
    let output = match &log {
        Some(path) => open_output(path, true, 0o640),
        None => io::stderr().as_fd().try_clone_to_owned().map(File::from),
    };
    let output = output.map_err(|error| {
        let path = log.unwrap_or("/dev/stderr".into());
        Failure::refusal(format!("cannot open the log {path:?}: {error}"))
    })?;
    let device_map = Vec::from_iter(device_map.into_iter().flat_map(|pairs| pairs.0));
    // Other processes' allocations heed a resume only once the folder is there.
    let _ = service::runtime_folder().map(|folder| locks::make_runtime_folder(&folder));
    let folder = match source {
        Source::Folder(path) => {
            let folder = Folder(path);
            if let Some(who) = other_writer(&folder, &folder.read()?) {
                let advice = "keep snapshots in folders that are root's alone";
                eprintln!(
                    "gpuckpt: warning: {who}, and so decides what runs as root here; {advice}"
                );
            }
            folder
        }
        Source::Url(url) => fetch(&url, &cache, &machine, &device_map)?,
    };
    let restored = gpuckpt_snapshot::restore(&Restore {
        folder,
        machine,
        device_map,
        output,
        carry_out: &|request: &Request, pids: &[u32]| carry_out(request, pids, room.wait),
    })?;
    let (pid, seconds) = (restored.pid, start.elapsed().as_secs_f64());
    let place = if restored.has_namespace { ", in a new pid namespace" } else { "" };
    let output = Output {
        text: format!("restored as {pid} in {seconds:.3} s{place}"),
        json: json!({
            "pid": pid,
            "new_pid_namespace": restored.has_namespace,
            "seconds": seconds,
            "criu_seconds": restored.criu_seconds,
            "processes": restored.members,
        }),
    };
    Ok((output, Target(restored.parent.id())))
}

/// Brings a snapshot into the cache, unless it is there.
fn fetch(
    url: &str,
    cache: &Path,
    machine: &Machine,
    device_map: &[[String; 2]],
) -> Result<Folder, Failure> {
    let unusable = |why: String| {
        Failure::refusal(format!(
            "cannot use the cache {cache:?}: {why}; name another folder with --cache"
        ))
    };
    spare_the_runtime_folder(cache);
    let opened = OpenFolder::create(cache, 0o711).map_err(|error| unusable(error.to_string()))?;
    if let Some((writer, path)) = opened.changeable {
        return Err(unusable(describe_writer(writer, &path)));
    }
    let fits = |folder: &Path| {
        let checked = gpuckpt_snapshot::check(&Folder(folder.into()), machine, device_map);
        checked.map_err(|failure| failure.message)
    };
    let folder = progress::show_bytes("fetching", |progress| {
        gpuckpt_objects::pull(url, cache, (Folder::MANIFEST, &fits), progress)
    })
    .map(Folder)
    .map_err(|error| Failure::refusal(format!("cannot fetch {url}: {}", reason(&*error))))?;
    other_writer(&folder, &folder.read()?).map_or(Ok(folder), |who| Err(unusable(who)))
}

/// Comes before `path` is made for root alone, which may lie in the folder that is for every user.
fn spare_the_runtime_folder(path: &Path) {
    let runtime = service::runtime_folder().unwrap_or(locks::RUNTIME_FOLDER.into());
    locks::make_runtime_folder_above(path, &runtime);
}

pub fn push(folder: PathBuf, url: &str) -> Result<Output, Failure> {
    let (start, snapshot) = (Instant::now(), Folder(folder.clone()));
    let manifest = snapshot.read()?;
    gpuckpt_snapshot::verify(&snapshot, &manifest)?;
    let id = manifest.id;
    let bytes = progress::show_bytes("pushing", |progress| {
        gpuckpt_objects::push(&folder, &id, url, progress)
    })
    .map_err(|error| Failure::refusal(format!("cannot push to {url}: {}", reason(&*error))))?;
    let seconds = start.elapsed().as_secs_f64();
    Ok(Output {
        text: format!("pushed {} to {} in {seconds:.3} s", Bytes(bytes), plain(url)),
        json: json!({ "id": id, "url": url, "bytes": bytes, "seconds": seconds }),
    })
}

/// An error and its causes, without those that an outer one has already quoted.
fn reason(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string);
    let joined =
        chain.reduce(|all, next| if all.contains(&next) { all } else { format!("{all}: {next}") });
    Vec::from_iter(joined.unwrap_or_default().split_whitespace()).join(" ")
}
