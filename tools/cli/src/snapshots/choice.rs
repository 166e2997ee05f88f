//! Restores the newest snapshot of a name that fits this machine, while its bytes arrive.

use super::{
    arguments::{Caching, Named},
    cannot, repo, say,
};
use crate::progress::show_bytes;
use gpuckpt_protocol::{ErrorKind, Failure};
use gpuckpt_repo::{Cache, Checkout, Key, Missing, Place, Repository};
use gpuckpt_snapshot::{Folder, Manifest, Restore, Restored};
use std::{sync::mpsc, thread, time::Duration};

/// How long a repository may take to answer, if the cache could do without it.
const PATIENCE: Duration = Duration::from_secs(3);
/// How many snapshots that fit are tried.
const MAX_TRIES: usize = 3;

/// What to choose from.
pub struct Wish<'a> {
    pub named: &'a Named,
    pub id: Option<&'a str>,
    pub caching: &'a Caching,
    /// Says why a snapshot is not of the wanted command.
    pub differs: &'a dyn Fn(&Manifest) -> Option<&'static str>,
}

pub struct Chosen {
    pub key: Key,
    pub restored: Restored,
    pub fetched_bytes: u64,
}

/// Why nothing was restored.
pub enum Miss {
    /// No snapshot is there, or none fits.
    Nothing(Failure),
    /// One may well fit, and could not be had or restored.
    Trouble(Failure),
}

pub fn restore_newest(wish: &Wish, job: &Restore) -> Result<Chosen, Miss> {
    let (place, name) = wish.named.get().expect("the caller has a repository");
    let cache = repo::open_cache(wish.caching, place).map_err(Miss::Trouble)?;
    let (repository, history) = look(place, name, wish.named.trust_others, &cache)?;
    let keys = repo::select(history, place, name, wish.id).map_err(Miss::Nothing)?;
    let (mut misses, mut tries) = (Vec::<Miss>::new(), 0);
    for key in keys.into_iter().rev() {
        let label = format!("snapshot {} of {}", key.short_id(), repo::date(&key));
        let checkout = cache
            .check_out(repository.as_ref(), &key)
            .map_err(cannot("read it"))
            .map_err(Miss::Trouble);
        match checkout.and_then(|it| Ok((restore_or_repair(&it, wish, job)?, it.fetched_bytes()))) {
            Ok((restored, fetched_bytes)) => {
                misses.iter().for_each(|miss| say(miss.failure()));
                return Ok(Chosen { key, restored, fetched_bytes });
            }
            Err(Miss::Nothing(it)) => {
                misses.push(Miss::Nothing(labelled(it, &label, "does not fit")))
            }
            Err(Miss::Trouble(it)) => {
                tries += if is_the_machines(&it) { MAX_TRIES } else { 1 };
                misses.push(Miss::Trouble(labelled(it, &label, "has failed")));
            }
        }
        if tries >= MAX_TRIES {
            break;
        }
    }
    let weightiest = misses.iter().position(|miss| matches!(miss, Miss::Trouble(_))).unwrap_or(0);
    let miss = misses.remove(weightiest);
    misses.iter().take(MAX_TRIES).for_each(|other| say(other.failure()));
    Err(miss)
}

impl Miss {
    pub fn failure(&self) -> &Failure {
        let (Self::Nothing(failure) | Self::Trouble(failure)) = self;
        failure
    }
}

/// Whether any other snapshot would fail likewise, as for a lack of room or a port that is in use.
fn is_the_machines(failure: &Failure) -> bool {
    matches!(failure.kind, Some(ErrorKind::NoRoom | ErrorKind::NotReady))
}

fn labelled(failure: Failure, label: &str, verdict: &str) -> Failure {
    Failure {
        message: format!("{label} {verdict}: {failure}"),
        pid: None,
        cause_len: None,
        ..failure
    }
}

/// The repository and the name's history. If a bucket does not answer, the cache's own history.
fn look(
    place: &Place,
    name: &str,
    trust_others: bool,
    cache: &Cache,
) -> Result<(Option<Repository>, Vec<Key>), Miss> {
    let ((sender, answer), asked) = (mpsc::channel(), (place.clone(), name.to_owned()));
    thread::spawn(move || {
        let opened = Repository::open(&asked.0, false, trust_others);
        sender.send(
            opened.and_then(|repository| Ok((repository.history(Some(&asked.1))?, repository))),
        )
    });
    let cached = if let Place::Url(_) = place { cache.history(name) } else { Vec::new() };
    let answer = answer.recv_timeout(if cached.is_empty() { Duration::MAX } else { PATIENCE });
    match answer.unwrap_or_else(|_| Err(anyhow::anyhow!("it has not answered in {PATIENCE:?}"))) {
        Ok((history, repository)) => {
            cache.drop_removed(name, &history);
            Ok((Some(repository), history))
        }
        Err(error) if error.is::<Missing>() => Ok((None, Vec::new())),
        Err(error) if cached.is_empty() => {
            Err(Miss::Trouble(cannot(format!("use {place}"))(error)))
        }
        Err(error) => {
            say(format!(
                "warning: {}; the cache may lack the newest snapshot",
                cannot(format!("use {place}"))(error)
            ));
            Ok((None, cached))
        }
    }
}

/// The cache is not synced, so a power cut can have damaged a checkout that was whole.
fn restore_or_repair(checkout: &Checkout, wish: &Wish, job: &Restore) -> Result<Restored, Miss> {
    match restore(checkout, wish, job) {
        Err(Miss::Trouble(failure)) if checkout.is_whole() && !is_the_machines(&failure) => {
            if checkout
                .fill(|_| true, &|_, _| {})
                .map_err(cannot("repair the cache"))
                .map_err(Miss::Trouble)?
                == 0
            {
                return Err(Miss::Trouble(failure));
            }
            say("warning: the cache's copy was damaged, and has been repaired");
            restore(checkout, wish, job)
        }
        result => result,
    }
}

fn restore(checkout: &Checkout, wish: &Wish, job: &Restore) -> Result<Restored, Miss> {
    let (folder, trouble) =
        (Folder(checkout.folder()), |error| Miss::Trouble(cannot("fetch it")(error)));
    // No checksum in the snapshot covers the manifest, so the record's hash checks it each time.
    checkout.fill(|path| path == Folder::MANIFEST, &|_, _| {}).map_err(trouble)?;
    if let Some(difference) = (wish.differs)(&folder.read().map_err(Miss::Trouble)?) {
        return Err(Miss::Nothing(Failure::refusal(difference)));
    }
    let judged = |failure: Failure| {
        if failure.kind == Some(ErrorKind::InvalidValue) {
            Miss::Nothing(failure)
        } else {
            Miss::Trouble(failure)
        }
    };
    gpuckpt_snapshot::check_machine(&folder, job).map_err(judged)?;
    if !checkout.is_whole() {
        checkout.fill(Folder::is_for_the_check, &|_, _| {}).map_err(trouble)?;
    }
    let plan = gpuckpt_snapshot::check(&folder, job).map_err(judged)?;
    checkout.begin().map_err(trouble)?;
    if checkout.is_whole() {
        return gpuckpt_snapshot::restore(&plan, job, None).map_err(Miss::Trouble);
    }
    show_bytes("fetching", |progress| checkout.fill(Folder::is_for_criu_alone, progress))
        .map_err(trouble)?;
    thread::scope(|scope| {
        let images = scope.spawn(|| {
            show_bytes("fetching", |progress| checkout.fill(Folder::is_for_the_resume, progress))?;
            checkout.finish()
        });
        let arrival =
            Box::new(|| images.join().expect("it does not panic").map_err(cannot("fetch it")));
        let restored = gpuckpt_snapshot::restore(&plan, job, Some(arrival));
        restored.inspect_err(|_| checkout.cancel()).map_err(Miss::Trouble)
    })
}
