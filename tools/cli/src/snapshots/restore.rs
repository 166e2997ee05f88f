//! `gpuckpt restore`.

use super::{
    arguments::{ReplicaArguments, RestoreArguments},
    cannot, carry_out,
    choice::{Chosen, Wish, restore_newest},
    say, spare_the_runtime_folder,
};
use crate::{Output, nvml, progress, service, values::Source};
use gpuckpt_host::{OpenFolder, Target, locks, open_output, random_id};
use gpuckpt_protocol::{Failure, Replica, Request};
use gpuckpt_snapshot::{CarryOut, Ending, Folder, Restore, Restored, other_writer};
use serde_json::json;
use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    time::Instant,
};

/// The variables go to each process in one request, which may have 4096 bytes.
const MAX_VARIABLES: usize = 3800;

/// Also returns the server's parent, which is a child of this process.
pub fn run(arguments: RestoreArguments) -> Result<(Output, Target), Failure> {
    let RestoreArguments {
        source,
        named,
        id,
        caching,
        log,
        room,
        device_map,
        replica,
        library,
        ..
    } = arguments;
    let start = Instant::now();
    let log = log.map(|path| {
        open_output(&path, true, 0o640)
            .map_err(|error| Failure::refusal(format!("cannot open the log {path:?}: {error}")))
    });
    let (log, stderr) = (log.transpose()?, io::stderr());
    let output = log.as_ref().map_or(stderr.as_fd(), File::as_fd);
    let carry_out = |request: &Request, pids: &[u32]| carry_out(request, pids, room.wait);
    let device_map = Vec::from_iter(device_map.into_iter().flat_map(|pairs| pairs.0));
    let job = Restore { device_map, library, ..prepare(&replica, [output; 2], &carry_out)? };
    let (restored, mut json, of) = match source {
        Some(source) => (from_source(source, &caching.cache, &job)?, json!({}), String::new()),
        None => {
            let wish = Wish {
                named: &named,
                id: id.as_deref(),
                caching: &caching,
                differs: &|_| None,
                is_strict: false,
            };
            let Chosen { id, restored, fetched_bytes, .. } =
                restore_newest(&wish, &job).map_err(|it| it.failure().clone())?;
            (restored, json!({ "id": id, "fetched_bytes": fetched_bytes }), format!(" {id:.12}"))
        }
    };
    let (pid, seconds) = (restored.pid, start.elapsed().as_secs_f64());
    (json["pid"], json["new_pid_namespace"]) = (json!(pid), json!(restored.has_namespace));
    (json["seconds"], json["criu_seconds"]) = (json!(seconds), json!(restored.criu_seconds));
    json["processes"] = json!(restored.members);
    let place = if restored.has_namespace { ", in a new pid namespace" } else { "" };
    let text = format!("restored{of} as {pid} in {seconds:.3} s{place}");
    let Ending::Parent(parent) = restored.ending else { unreachable!("no broker was asked") };
    Ok((Output { text, json }, Target(parent.id())))
}

/// A restore onto the GPUs that the snapshot had, whose server gets `output` as its stdout and stderr.
pub fn prepare<'a>(
    ReplicaArguments { env, reseed }: &ReplicaArguments,
    output: [BorrowedFd; 2],
    carry_out: CarryOut<'a>,
) -> Result<Restore<'a>, Failure> {
    let reseed =
        reseed.then(random_id).transpose().map_err(|it| cannot("draw a seed")(it.into()))?;
    let replica = Replica { env: env.iter().cloned().collect(), reseed };
    if json!(replica.env).to_string().len() > MAX_VARIABLES {
        return Err(Failure::refusal(format!(
            "the variables of --env may have {MAX_VARIABLES} bytes together"
        )));
    }
    let [stdout, stderr] = output.map(|it| {
        it.try_clone_to_owned()
            .map(File::from)
            .map_err(|error| cannot("use the output")(error.into()))
    });
    // Other processes' allocations heed a resume only once the folder is there.
    let _ = service::runtime_folder().map(|folder| locks::make_runtime_folder(&folder));
    let (machine, output) = (nvml::machine()?, [stdout?, stderr?]);
    Ok(Restore {
        machine,
        device_map: Vec::new(),
        library: None,
        replica,
        output,
        carry_out,
        broker: None,
    })
}

fn from_source(source: Source, cache: &Path, job: &Restore) -> Result<Restored, Failure> {
    let folder = match source {
        Source::Folder(path) if path.join("repository.json").exists() => {
            return Err(Failure::refusal(format!(
                "{path:?} is a repository; give it as --repo, with a --name"
            )));
        }
        Source::Folder(path) => {
            let folder = Folder(path);
            if let Some(who) = other_writer(&folder, &folder.read()?) {
                let advice = "keep snapshots in folders that are root's alone";
                say(format!("warning: {who}, and so decides what runs as root here; {advice}"));
            }
            folder
        }
        Source::Url(url) => pull(&url, cache, job)?,
    };
    gpuckpt_snapshot::restore(&gpuckpt_snapshot::check(&folder, job)?, job, None)
}

/// Brings a snapshot that was pushed into the cache, unless it is there.
fn pull(url: &str, cache: &Path, job: &Restore) -> Result<Folder, Failure> {
    let unusable = |why: String| {
        Failure::refusal(format!(
            "cannot use the cache {cache:?}: {why}; name another folder with --cache"
        ))
    };
    spare_the_runtime_folder(cache);
    let opened = OpenFolder::create(cache, 0o711).map_err(|error| unusable(error.to_string()))?;
    if let Some((writer, path)) = opened.changeable {
        return Err(unusable(writer.describe(&path)));
    }
    let fits = |folder: &Path| {
        gpuckpt_snapshot::check_machine(&Folder(folder.into()), job).map_err(|it| it.message)
    };
    let pulled = progress::show_bytes("fetching", |progress| {
        gpuckpt_objects::pull(url, cache, (Folder::MANIFEST, &fits), progress)
    });
    let folder = Folder(pulled.map_err(cannot(format!("fetch {url}")))?);
    other_writer(&folder, &folder.read()?).map_or(Ok(folder), |who| Err(unusable(who)))
}
