//! The restore and the snapshots of a `gpuckpt run` that may not run CRIU, and asks the daemon's broker.

use crate::{
    nvml,
    processes::failure,
    service,
    snapshots::{
        arguments::{Named, RunArguments},
        carry_out,
        choice::{Chosen, Miss, Wish, must_be_the_commands, newest_that_fits, plan_for},
        say,
        take::{keep_images_elsewhere, take_and_warn},
    },
};
use gpuckpt_control::daemon::Channel;
use gpuckpt_coordinator::{Choice, choose};
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    ErrorKind, Failure, Request,
    broker::{Answer, Ask},
    units::Bytes,
};
use gpuckpt_repo::Place;
use gpuckpt_snapshot::{
    Afterwards, Broker, Launch, Lent, Manifest, Restore, Restored, Take, has_images_in,
    room_for_a_snapshot,
};
use rustix::thread::{CapabilitySet, capabilities};
use std::{
    cell::OnceCell,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

/// How long it waits for a daemon that is being restarted or upgraded.
const DAEMON_LIMIT: Duration = Duration::from_secs(30);
const RESTORE_TRIES: u32 = 3;

/// The folders of earlier snapshots, in which a server that could not be resumed has its only images.
static NEEDED: Mutex<Vec<Lent>> = Mutex::new(Vec::new());

/// Whether the daemon is to be asked. The kernel gives no pid for a daemon outside the caller's container.
pub fn is_needed(named: &Named) -> bool {
    let is_in_a_container = || {
        let daemon = Channel::dial(&service::runtime_folder().ok()?).and_then(|it| it.peer());
        daemon.ok().map(|it| it.pid() == 0)
    };
    let may_run_criu =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::SYS_ADMIN));
    matches!(named.repo, Some(Place::Daemon))
        || (!may_run_criu && is_in_a_container() == Some(true))
}

pub fn connect(named: &Named) -> Result<Broker, Failure> {
    let (place, name) = named.get().expect("it has a repository");
    let (folder, start) = (service::runtime_folder().map_err(Failure::refusal)?, Instant::now());
    let broker = loop {
        match Broker::dial(&folder) {
            Err(failure)
                if failure.kind == Some(ErrorKind::NotReady)
                    && gpuckpt_control::daemon::has_been_started(&folder)
                    && start.elapsed() < DAEMON_LIMIT =>
            {
                thread::sleep(Duration::from_millis(100))
            }
            dialled => break dialled?,
        }
    };
    let repo = (!matches!(place, Place::Daemon)).then(|| place.to_string());
    broker.ask(&Ask::Name { name: name.into(), repo }, None).map(|_| broker)
}

/// It starts again if the daemon is replaced meanwhile.
pub fn restore_newest<'a>(
    wish: &Wish,
    job: impl Fn() -> Result<Restore<'a>, Failure>,
) -> Result<Chosen, Miss> {
    let mut tries = 1..RESTORE_TRIES;
    loop {
        let broker = connect(wish.named).map_err(Miss::Trouble)?;
        let job = Restore { broker: Some(&broker), ..job().map_err(Miss::Trouble)? };
        match restore_through(&broker, wish, &job) {
            Err(miss) if broker.has_gone() && tries.next().is_some() => {
                say(format!("{}; trying again", miss.failure()))
            }
            done => return done,
        }
    }
}

fn restore_through(broker: &Broker, wish: &Wish, job: &Restore) -> Result<Chosen, Miss> {
    let history = broker.ask(&Ask::History { is_strict: wish.is_strict }, None);
    match history.map_err(Miss::Trouble)? {
        Answer::History(snapshots) if !snapshots.is_empty() => {
            newest_that_fits(snapshots, wish, |id| match restore(broker, id, wish, job) {
                Ok(restored) => Ok((restored, 0)),
                Err(miss) => Err((miss, broker.has_met_damage())),
            })
        }
        _ => Err(Miss::Nothing(Failure::refusal(format!(
            "{} has no snapshot of {:?} in this container's scope",
            Place::Daemon,
            wish.named.name.as_deref().unwrap_or_default()
        )))),
    }
}

fn restore(broker: &Broker, id: &str, wish: &Wish, job: &Restore) -> Result<Restored, Miss> {
    // A job whose rights have changed must neither start afresh nor go back to an older snapshot.
    let refused = |it: Failure| match it.kind {
        Some(ErrorKind::InvalidValue) if !wish.is_strict => Miss::Unsure(it),
        _ => Miss::Trouble(it),
    };
    let lent = broker.borrow(&Ask::Open { id: id.into() }).map_err(refused)?;
    must_be_the_commands(&lent.folder(), wish, job)?;
    let plan = plan_for(&lent.folder(), wish, job)?;
    let fetch = |repair| broker.ask(&Ask::Fetch { repair }, None).map_err(Miss::Trouble);
    fetch(false)?;
    gpuckpt_snapshot::restore(&plan, job, None).or_else(|failure| {
        // The cache is not synced, so a power cut can have damaged it.
        if failure.kind.is_some() || !matches!(fetch(true)?, Answer::Fetched(1..)) {
            return Err(Miss::Trouble(failure));
        }
        say("warning: the cache's copy was damaged, and has been repaired");
        gpuckpt_snapshot::restore(&plan, job, None).map_err(Miss::Trouble)
    })
}

/// Takes a snapshot, after which the server has ended if it `is_the_last`. Returns a line for the user.
pub fn take(
    arguments: &RunArguments,
    launch: &Launch,
    root: Target,
    is_the_last: bool,
) -> Result<String, Failure> {
    let (start, broker, stored) = (Instant::now(), connect(&arguments.named)?, OnceCell::new());
    let members = choose(&[root.0], Choice::Trees).map_err(|(pid, error)| failure(pid, error))?;
    let bytes = room_for_a_snapshot();
    let lent = broker.borrow(&Ask::Stage { bytes })?;
    let store =
        || broker.ask(&Ask::Store { keep: arguments.keep }, None).map(|it| _ = stored.set(it));
    let keep = |_: &Manifest| store();
    let job = Take {
        root,
        members,
        folder: lent.folder(),
        afterwards: if is_the_last { Afterwards::Stops(&keep) } else { Afterwards::Runs },
        launch: Some(launch.clone()),
        discard: arguments.discard,
        machine: nvml::machine()?,
        carry_out: &|request: &Request, pids: &[u32]| carry_out(request, pids, None),
        broker: Some(&broker),
    };
    let (stall_start, taken) = (Instant::now(), take_and_warn(&job));
    let stalled = stall_start.elapsed().as_secs_f64();
    // A snapshot is worth keeping also if the server could not be resumed.
    let kept = (!is_the_last && job.folder.is_dumped()).then(store);
    if is_the_last && taken.is_ok() {
        gpuckpt_snapshot::end(root);
    } else {
        keep_images_elsewhere(&job.members);
    }
    let mut needed = NEEDED.lock().expect("nothing panics with it");
    needed.push(lent);
    needed.retain(|it| has_images_in(root, &it.folder().0));
    taken.map_err(|it| match it.message.contains("No space left") {
        true => Failure::refusal(format!("the snapshot needs more than the {} that the container's memory has left; raise its limit: {it}", Bytes(bytes))),
        false => it,
    })?;
    kept.transpose().map_err(|it| Failure::refusal(format!("{it}. The server is as it was")))?;
    let Some(Answer::Stored { id, bytes, new_bytes }) = stored.get() else {
        return Err(Failure::refusal("the daemon's answer is of the wrong kind"));
    };
    let (seconds, new, all) = (start.elapsed().as_secs_f64(), Bytes(*new_bytes), Bytes(*bytes));
    let outcome = if is_the_last {
        "it has ended".into()
    } else {
        format!("it was held up for {stalled:.3} s")
    };
    Ok(format!(
        "the daemon has saved {} as {id:.12} in {seconds:.3} s, with {new} new of {all}; {outcome}",
        root.0
    ))
}
