//! `gpuckpt snapshot`.

use super::{
    arguments::SnapshotArguments, cannot, carry_out, namespace, repo, say, spare_the_runtime_folder,
};
use crate::{Output, nvml, processes::failure};
use gpuckpt_coordinator::Choice;
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    Failure, Request, Status, Suspend,
    units::{Bytes, plain},
};
use gpuckpt_repo::{Place, Repository};
use gpuckpt_snapshot::{Afterwards, Folder, Launch, Manifest, Staging, Take};
use nix::sys::signal::{SigSet, Signal};
use serde_json::json;
use std::{cell::OnceCell, time::Instant};

pub fn run(arguments: &SnapshotArguments) -> Result<Output, Failure> {
    let (start, pid) = (Instant::now(), arguments.inside.unwrap_or(arguments.pid));
    let root = Target(pid).process();
    if let Some(inside) = namespace::pid_inside(root) {
        let folder = match arguments.named.get() {
            Some((Place::Folder(path), _)) => Some(path),
            _ => arguments.to.as_ref(),
        };
        folder.into_iter().try_for_each(|it| namespace::must_share(root, it))?;
        // The server ends last, since its namespace and the command in there end with it.
        let _ = interrupts().thread_block();
        let status = namespace::run_again(root, inside)?;
        if status.success() && !arguments.leave_running {
            gpuckpt_snapshot::end(root);
        }
        std::process::exit(status.code().unwrap_or(1));
    }
    let members = gpuckpt_coordinator::choose(&[pid], Choice::Trees)
        .map_err(|(pid, error)| failure(pid, error))?;
    let job = Take {
        root,
        members,
        folder: Folder(arguments.to.clone().unwrap_or_default()),
        afterwards: match arguments.inside {
            _ if arguments.leave_running => Afterwards::Runs,
            Some(_) => Afterwards::Stops(&|_| Ok(())),
            None => Afterwards::Ends,
        },
        launch: arguments.launch.clone().or_else(|| Launch::of(root)),
        discard: arguments.discard,
        machine: nvml::machine()?,
        carry_out: &|request: &Request, pids: &[u32]| carry_out(request, pids, None),
        broker: None,
    };
    match arguments.named.get() {
        Some((place, name)) => to_repository(job, arguments, (place, name), start),
        None => to_folder(&job, arguments, start),
    }
}

fn interrupts() -> SigSet {
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP])
}

/// Also returns the warnings, which it has shown.
pub fn take_and_warn(job: &Take) -> Result<(Manifest, Vec<String>), Failure> {
    gpuckpt_snapshot::take(job)
        .inspect(|(_, warnings)| warnings.iter().for_each(|it| say(format!("warning: {it}"))))
}

fn to_folder(job: &Take, arguments: &SnapshotArguments, start: Instant) -> Result<Output, Failure> {
    spare_the_runtime_folder(&job.folder.0);
    let ((manifest, warnings), pid) = (take_and_warn(job)?, arguments.pid);
    let (folder, seconds) = (job.folder.0.display().to_string(), start.elapsed().as_secs_f64());
    let outcome = match job.members.iter().any(Status::awaits_a_resume) {
        _ if !arguments.leave_running => "it has ended",
        true => "it is still suspended, and needs that folder to resume",
        false => "it runs on",
    };
    Ok(Output {
        text: format!("saved {pid} to {} in {seconds:.3} s; {outcome}", plain(&folder)),
        json: json!({ "id": manifest.id, "folder": folder, "pid": pid, "seconds": seconds, "warnings": warnings }),
    })
}

fn to_repository(
    job: Take,
    arguments: &SnapshotArguments,
    (place, name): (&Place, &str),
    start: Instant,
) -> Result<Output, Failure> {
    let repository = repo::open(place, true, arguments.named.trust_others)?;
    let _announcement = repository.announce(name).map_err(cannot(format!("write to {place}")))?;
    let folder = arguments.cache.join(Staging::FOLDER);
    spare_the_runtime_folder(&folder);
    let (staging, stored) = (Staging::new(&folder, job.root, &job.members)?, OnceCell::new());
    let store = |manifest: &Manifest| {
        repo::add(&repository, (place, name), &staging.folder(), manifest)
            .map(|it| _ = stored.set(it))
    };
    let afterwards =
        if arguments.leave_running { Afterwards::Runs } else { Afterwards::Stops(&store) };
    let (job, stall_start) = (Take { folder: staging.folder(), afterwards, ..job }, Instant::now());
    let taken = take_and_warn(&job);
    let stalled_seconds = stall_start.elapsed().as_secs_f64();
    if arguments.leave_running || taken.is_err() {
        keep_images_elsewhere(&job.members);
    }
    // A snapshot is worth keeping also if the server could not be resumed.
    let whole =
        (arguments.leave_running && taken.is_err()).then(|| job.folder.read().ok()).flatten();
    if let Some(Err(failure)) = whole.as_ref().map(store) {
        say(failure);
    }
    let (manifest, warnings) = taken?;
    let outcome = if !arguments.leave_running {
        if arguments.inside.is_none() {
            gpuckpt_snapshot::end(job.root);
        }
        "it has ended".into()
    } else {
        store(&manifest)
            .map_err(|it| Failure::refusal(format!("{it}. The server is as it was")))?;
        let is_suspended = job.members.iter().any(Status::awaits_a_resume);
        let state = if is_suspended { "is still suspended" } else { "runs on" };
        format!("it {state}, and was held up for {stalled_seconds:.3} s")
    };
    let stored = stored.get().expect("one of the two ways has stored it");
    if arguments.leave_running {
        drop(staging)
    } else {
        staging.abandon()
    }
    let _ = interrupts().thread_unblock();
    if let Some(Err(failure)) =
        arguments.keep.map(|count| prune(&repository, name, &manifest, count))
    {
        say(format!("warning: the snapshot is whole, but gpuckpt {failure}"));
    }
    let (pid, seconds, new, all) = (
        arguments.pid,
        start.elapsed().as_secs_f64(),
        Bytes(stored.new_bytes),
        Bytes(stored.bytes),
    );
    let text = format!(
        "saved {pid} as {} of {name:?} in {seconds:.3} s, with {new} new of {all}; {outcome}",
        stored.key.short_id()
    );
    let json = json!({
        "id": manifest.id,
        "repo": place.to_string(),
        "name": name,
        "pid": pid,
        "seconds": seconds,
        "stalled_seconds": stalled_seconds,
        "bytes": stored.bytes,
        "new_bytes": stored.new_bytes,
        "warnings": warnings,
    });
    Ok(Output { text, json })
}

/// The images of `members` that were suspended have gone to the staging folder, which they should not depend on.
pub fn keep_images_elsewhere(members: &[Status]) {
    let suspended =
        Vec::from_iter(members.iter().filter(|it| it.awaits_a_resume()).map(|it| it.pid));
    if !suspended.is_empty() {
        let spill = Suspend { keep_context: true, spill: true, ..Suspend::default() };
        let _ = carry_out(&Request::Suspend(spill), &suspended, None);
    }
}

/// Keeps the newest `count` of the manifest's lineage. Other commands and machines may need the rest.
pub fn prune(
    repository: &Repository,
    name: &str,
    manifest: &Manifest,
    count: usize,
) -> Result<(), Failure> {
    let work = || {
        let history = repository.history(Some(name))?;
        let older = repo::all_but_the_newest(
            repository,
            history,
            count,
            Some(&repo::about(manifest).lineage),
        )?;
        if !older.is_empty() {
            repository.remove(&older)?;
            repository.collect_garbage()?;
        }
        Ok(())
    };
    work().map_err(cannot("remove the older ones"))
}
