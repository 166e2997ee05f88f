//! Restores the newest snapshot of a name that fits this machine, while its bytes arrive.

use super::{
    arguments::{Caching, Named},
    cannot, repo, say,
};
use crate::progress::show_bytes;
use gpuckpt_protocol::{ErrorKind, Failure};
use gpuckpt_repo::{Cache, Checkout, Key, Missing, Place, Repository};
use gpuckpt_snapshot::{Difference, Folder, Manifest, Plan, Restore, Restored, Staging};
use std::{cmp::Reverse, sync::mpsc, thread, time::Duration};

/// How long a repository may take to answer, if the cache could do without it.
const PATIENCE: Duration = Duration::from_secs(3);
/// The same otherwise. That allows for one request that is sent again.
const PATIENCE_WITHOUT_A_COPY: Duration = Duration::from_secs(30);
/// How many snapshots that fit are tried.
const MAX_TRIES: usize = 3;

/// What to choose from.
pub struct Wish<'a> {
    pub named: &'a Named,
    pub id: Option<&'a str>,
    pub caching: &'a Caching,
    /// Says how a snapshot is not of the wanted command.
    pub differs: &'a dyn Fn(&Manifest) -> Option<Difference>,
    /// For a job that must not lose its progress. It goes back to an older snapshot only past a damaged one.
    pub is_strict: bool,
}

pub struct Chosen {
    pub id: String,
    /// How messages name it.
    pub label: String,
    pub restored: Restored,
    pub fetched_bytes: u64,
}

/// Why nothing was restored. The later variants say more.
pub enum Miss {
    /// The snapshots are of other commands.
    Unrelated(Failure),
    /// No snapshot is there, or none fits this machine.
    Nothing(Failure),
    /// One is of the very same words, but was started otherwise.
    Unsure(Failure),
    /// One may well fit, and could not be had or restored.
    Trouble(Failure),
}

pub fn restore_newest(wish: &Wish, job: &Restore) -> Result<Chosen, Miss> {
    let (place, name) = wish.named.get().expect("the caller has a repository");
    let cache = repo::open_cache(wish.caching, place).map_err(Miss::Trouble)?;
    Staging::sweep(&wish.caching.cache.join(Staging::FOLDER));
    let (repository, history) =
        look((place, name), wish.named.trust_others, wish.is_strict, &cache)?;
    let keys = repo::select(history, place, name, wish.id).map_err(Miss::Nothing)?;
    newest_that_fits(repo::ids_and_dates(&keys), wish, |id| {
        let key = keys.iter().rfind(|key| key.id == id).expect("the id is one of theirs");
        let checkout = Checkout::open(&cache, repository.as_ref(), key)
            .map_err(|error| (Miss::Trouble(cannot("read it")(error)), false))?;
        let restored = restore_or_repair(&checkout, wish, job);
        restored
            .map(|it| (it, checkout.fetched_bytes()))
            .map_err(|it| (it, checkout.has_met_damage()))
    })
}

/// `snapshots` has at least one id and date, the oldest first. An `attempt` gives the bytes that it has fetched, or
/// whether the snapshot is damaged.
pub fn newest_that_fits(
    snapshots: Vec<(String, String)>,
    wish: &Wish,
    attempt: impl Fn(&str) -> Result<(Restored, u64), (Miss, bool)>,
) -> Result<Chosen, Miss> {
    let (mut misses, mut tries) = (Vec::<Miss>::new(), 0);
    for (id, date) in snapshots.into_iter().rev() {
        let label = format!("snapshot {id:.12} of {date}");
        match attempt(&id) {
            Ok((restored, fetched_bytes)) => {
                tell(&misses);
                return Ok(Chosen { id, label, restored, fetched_bytes });
            }
            Err((miss, is_damaged)) => {
                tries += match &miss {
                    Miss::Trouble(it) if is_the_machines(it) => MAX_TRIES,
                    Miss::Trouble(_) | Miss::Unsure(_) if wish.is_strict && !is_damaged => {
                        MAX_TRIES
                    }
                    Miss::Trouble(_) => 1,
                    _ => 0,
                };
                misses.push(miss.of(&label));
            }
        }
        if tries >= MAX_TRIES {
            break;
        }
    }
    misses.sort_by_key(|miss| Reverse(miss.weight()));
    let miss = misses.remove(0);
    tell(misses.iter().filter(|other| matches!(other, Miss::Trouble(_))));
    Err(miss)
}

/// Names each snapshot that has failed, and the newest that does not fit.
fn tell<'a>(misses: impl IntoIterator<Item = &'a Miss>) {
    let told = misses
        .into_iter()
        .enumerate()
        .filter(|(place, miss)| *place == 0 || matches!(miss, Miss::Trouble(_)));
    told.for_each(|(_, miss)| say(miss.failure()));
}

impl Miss {
    pub fn failure(&self) -> &Failure {
        let (Self::Unrelated(it) | Self::Nothing(it) | Self::Unsure(it) | Self::Trouble(it)) = self;
        it
    }

    fn weight(&self) -> u8 {
        match self {
            Self::Unrelated(_) => 0,
            Self::Nothing(_) => 1,
            Self::Unsure(_) => 2,
            Self::Trouble(_) => 3,
        }
    }

    /// The same, with the `snapshot` that it is about.
    fn of(mut self, snapshot: &str) -> Self {
        let verdict = if let Self::Trouble(_) = self { "has failed" } else { "does not fit" };
        let (Self::Unrelated(it) | Self::Nothing(it) | Self::Unsure(it) | Self::Trouble(it)) =
            &mut self;
        (it.message, it.pid, it.cause_len) = (format!("{snapshot} {verdict}: {it}"), None, None);
        self
    }
}

/// Whether any other snapshot would fail likewise, as for a lack of room or a port that is in use.
fn is_the_machines(failure: &Failure) -> bool {
    matches!(failure.kind, Some(ErrorKind::NoRoom | ErrorKind::NotReady))
}

/// The repository and the name's history. If a bucket does not answer, the cache's own history.
pub fn look(
    (place, name): (&Place, &str),
    trust_others: bool,
    is_strict: bool,
    cache: &Cache,
) -> Result<(Option<Repository>, Vec<Key>), Miss> {
    let ((sender, answer), asked) = (mpsc::channel(), (place.clone(), name.to_owned()));
    thread::spawn(move || {
        let opened = Repository::open(&asked.0, false, trust_others);
        sender.send(opened.and_then(|repository| {
            // The job that this one replaces may still be storing its last.
            if is_strict {
                let tell =
                    || say(format!("waiting for a snapshot of {:?} that is being taken", asked.1));
                repository.await_announced(&asked.1, tell)?;
            }
            Ok((repository.history(Some(&asked.1))?, repository))
        }))
    });
    let cached =
        if matches!(place, Place::Url(_)) && !is_strict { cache.history(name) } else { Vec::new() };
    let patience = match cached.is_empty() {
        _ if is_strict => Duration::MAX,
        true => PATIENCE_WITHOUT_A_COPY,
        false => PATIENCE,
    };
    let answer = answer.recv_timeout(patience);
    match answer.unwrap_or_else(|_| Err(anyhow::anyhow!("it has not answered in {patience:?}"))) {
        Ok((history, repository)) => {
            cache.drop_removed(name, &history);
            Ok((Some(repository), history))
        }
        Err(error) if error.is::<Missing>() => {
            Err(Miss::Nothing(Failure::refusal(format!("there is no repository at {place} yet"))))
        }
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
    must_be_the_commands(&folder, wish, job)?;
    if !checkout.is_whole() {
        checkout.fill(Folder::is_for_the_check, &|_, _| {}).map_err(trouble)?;
    }
    let plan = plan_for(&folder, wish, job)?;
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

/// Fails unless the snapshot is of this command on this kind of machine. It reads only the manifest.
pub fn must_be_the_commands(folder: &Folder, wish: &Wish, job: &Restore) -> Result<(), Miss> {
    let manifest = folder.read().map_err(Miss::Trouble)?;
    let difference = (wish.differs)(&manifest);
    // A job that had not been preempted would go on with its old script too.
    if let Some(difference) = difference.filter(|it| !(wish.is_strict && *it == Difference::Script))
    {
        let miss = if difference == Difference::Command { Miss::Unrelated } else { Miss::Unsure };
        return Err(miss(Failure::refusal(difference.to_string())));
    }
    gpuckpt_snapshot::check_machine(folder, job).map_err(|failure| match judged(failure) {
        // It may only have been given too few GPUs.
        Miss::Nothing(it) if job.machine.is_of_one_kind_with(&manifest.machine) => Miss::Unsure(it),
        miss => miss,
    })
}

pub fn plan_for(folder: &Folder, wish: &Wish, job: &Restore) -> Result<Plan, Miss> {
    // A file that is missing may only not be mounted yet.
    gpuckpt_snapshot::check(folder, job).map_err(if wish.is_strict {
        Miss::Trouble
    } else {
        judged
    })
}

fn judged(failure: Failure) -> Miss {
    match failure.kind {
        Some(ErrorKind::InvalidValue) => Miss::Nothing(failure),
        _ => Miss::Trouble(failure),
    }
}
