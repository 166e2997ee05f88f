//! `gpuckpt repo`.

use super::{
    arguments::{At, Caching, RepoArguments, RepoCommand, Which},
    cannot, spare_the_runtime_folder,
};
use crate::{Output, progress::show_bytes};
use gpuckpt_protocol::{
    Failure,
    units::{Bytes, plain},
};
use gpuckpt_repo::{About, Cache, Checkout, Key, Place, Repository, Stored, short_hash};
use gpuckpt_snapshot::{Folder, Manifest, other_writer};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

pub fn run(RepoArguments { trust_others, command }: RepoArguments) -> Result<Output, Failure> {
    let open = |At { place }: &At| open(place, false, trust_others);
    match command {
        RepoCommand::List { at, name } => {
            list(&open(&at)?, name.as_deref()).map_err(cannot(format!("list {}", at.place)))
        }
        RepoCommand::Verify(at) => verify(&open(&at)?, &at.place),
        RepoCommand::Gc(at) => {
            let gone =
                open(&at)?.collect_garbage().map_err(cannot(format!("collect in {}", at.place)))?;
            let text = format!("deleted {} chunks, {}", gone.chunks, Bytes(gone.bytes));
            Ok(Output { text, json: json!({ "chunks": gone.chunks, "bytes": gone.bytes }) })
        }
        RepoCommand::Remove { at, which, keep } => {
            let repository = open(&at)?;
            let mut keys = find(&repository, &at.place, &which)?;
            if let Some(count) = keep {
                keys = all_but_the_newest(&repository, keys, count, None)
                    .map_err(cannot(format!("read {}", at.place)))?;
            }
            repository.remove(&keys).map_err(cannot(format!("remove from {}", at.place)))?;
            let text = format!(
                "removed {} of the snapshots of {:?}; `gpuckpt repo gc` frees their space",
                keys.len(),
                which.name
            );
            Ok(Output {
                text,
                json: json!({ "ids": Vec::from_iter(keys.iter().map(|key| &key.id)) }),
            })
        }
        RepoCommand::Copy { from, to, which } => copy(&from, &to, &which, trust_others),
        RepoCommand::Fetch { at, which, caching } => {
            fetch(&open(&at)?, &at.place, &which, &caching)
        }
    }
}

pub fn open(place: &Place, create: bool, trust_others: bool) -> Result<Repository, Failure> {
    if let Place::Folder(path) = place {
        if path.join(Folder::MANIFEST).exists() {
            return Err(Failure::refusal(format!(
                "{path:?} is one snapshot, and no repository; `gpuckpt repo copy` puts it into one"
            )));
        } else if create {
            spare_the_runtime_folder(path);
        }
    }
    Repository::open(place, create, trust_others).map_err(cannot(format!("use {place}")))
}

pub fn open_cache(
    Caching { cache, cache_limit }: &Caching,
    place: &Place,
) -> Result<Cache, Failure> {
    spare_the_runtime_folder(cache);
    let opened =
        Cache::open(cache, *cache_limit, place).map_err(cannot(format!("use the cache {cache:?}")));
    opened
        .map_err(|failure| Failure::refusal(format!("{failure}; name another folder with --cache")))
}

/// The command line stays out of it, since it may hold secrets.
pub fn about(manifest: &Manifest) -> About {
    About {
        id: manifest.id.clone(),
        gpuckpt_version: manifest.gpuckpt_version.clone(),
        driver: manifest.machine.driver.clone(),
        lineage: short_hash(manifest.lineage()),
    }
}

pub fn add(
    repository: &Repository,
    (place, name): (&Place, &str),
    folder: &Folder,
    manifest: &Manifest,
) -> Result<Stored, Failure> {
    let stored = show_bytes("storing", |progress| {
        repository.add(name, about(manifest), &folder.0, progress)
    });
    stored.map_err(cannot(format!("store it in {place}")))
}

/// Such as `2026-01-31T12:00:00Z`.
pub fn date(key: &Key) -> String {
    // The formatter has no room for a fifth digit of the year.
    let time = UNIX_EPOCH + Duration::from_millis(key.created_ms.min(250_000_000_000_000));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Each one's id and date.
pub fn ids_and_dates(keys: &[Key]) -> Vec<(String, String)> {
    keys.iter().map(|key| (key.id.clone(), date(key))).collect()
}

/// Those of a name's `history` that the user means. Fails if there is none, or if an id fits several.
pub fn select(
    mut history: Vec<Key>,
    place: &Place,
    name: &str,
    id: Option<&str>,
) -> Result<Vec<Key>, Failure> {
    history.retain(|key| id.is_none_or(|id| key.id.starts_with(id)));
    let why = match (history.len(), id) {
        (0, None) => format!("no snapshot of {name:?}"),
        (0, Some(id)) => format!("no snapshot {id} of {name:?}"),
        (2.., Some(id)) => format!("several snapshots whose id starts with {id}"),
        _ => return Ok(history),
    };
    Err(Failure::refusal(format!("{place} has {why}")))
}

/// Those of a `history` that have `count` newer ones of their lineage, in the `only` lineage or in each.
pub fn all_but_the_newest(
    repository: &Repository,
    history: Vec<Key>,
    count: usize,
    only: Option<&str>,
) -> anyhow::Result<Vec<Key>> {
    let (mut seen, mut older) = (BTreeMap::<String, usize>::new(), Vec::new());
    for key in history.into_iter().rev() {
        let lineage = repository.record(&key)?.map(|record| record.about.lineage);
        if let Some(lineage) = lineage.filter(|it| only.is_none_or(|only| it == only))
            && *seen.entry(lineage).and_modify(|it| *it += 1).or_insert(1) > count
        {
            older.insert(0, key);
        }
    }
    Ok(older)
}

fn find(
    repository: &Repository,
    place: &Place,
    Which { name, id }: &Which,
) -> Result<Vec<Key>, Failure> {
    select(
        repository.history(Some(name)).map_err(cannot(format!("list {place}")))?,
        place,
        name,
        id.as_deref(),
    )
}

fn list(repository: &Repository, name: Option<&str>) -> anyhow::Result<Output> {
    let (mut lines, mut entries) = (Vec::new(), Vec::<Value>::new());
    for key in repository.history(name)? {
        let (start, mut entry) = (
            format!("{:12}  {}", key.short_id(), date(&key)),
            json!({ "id": key.id, "created": date(&key) }),
        );
        match repository.record(&key) {
            Ok(Some(record)) => {
                let About { gpuckpt_version, driver, .. } = &record.about;
                let (size, version) =
                    (Bytes(record.bytes()).to_string(), gpuckpt_version.as_deref().unwrap_or("-"));
                lines.push(plain(&format!(
                    "{start}  {size:>11}  {version:8}  {driver:11}  {}",
                    record.name
                )));
                (entry["name"], entry["bytes"]) = (json!(record.name), json!(record.bytes()));
                (entry["gpuckpt_version"], entry["driver"]) =
                    (json!(gpuckpt_version), json!(driver));
            }
            Ok(None) => continue,
            Err(error) => {
                lines.push(plain(&format!("{start}  {error:#}")));
                entry["error"] = json!(format!("{error:#}"));
            }
        }
        entries.push(entry);
    }
    let head = format!(
        "{:12}  {:20}  {:>11}  {:8}  {:11}  NAME",
        "ID", "CREATED", "SIZE", "GPUCKPT", "DRIVER"
    );
    let text = if lines.is_empty() {
        "no snapshots".into()
    } else {
        format!("{head}\n{}", lines.join("\n"))
    };
    Ok(Output { text, json: entries.into() })
}

fn verify(repository: &Repository, place: &Place) -> Result<Output, Failure> {
    let verdict = show_bytes("verifying", |progress| repository.verify(progress))
        .map_err(cannot(format!("verify {place}")))?;
    let (whole, bytes) = (verdict.whole, verdict.bytes);
    if !verdict.damage.is_empty() {
        let remedy = "copy those from another repository again, or remove them";
        return Err(Failure::refusal(format!(
            "{}; {whole} other snapshots are whole; {remedy}",
            verdict.damage.join("; ")
        )));
    }
    let text = format!("all {whole} snapshots are whole, in {} of chunks", Bytes(bytes));
    Ok(Output { text, json: json!({ "snapshots": whole, "bytes": bytes }) })
}

fn copy(from: &Place, to: &Place, which: &Which, trust_others: bool) -> Result<Output, Failure> {
    let stored = match from {
        Place::Folder(path) if path.join(Folder::MANIFEST).exists() => {
            let folder = Folder(path.clone());
            let manifest = folder.read()?;
            if let Some(who) = other_writer(&folder, &manifest).filter(|_| !trust_others) {
                return Err(Failure::refusal(format!(
                    "{who}, and so would decide what runs as root; make it root's alone, or give --trust-others"
                )));
            }
            folder.check_has_no_links(&manifest)?;
            crate::images::describe(path, true)?;
            vec![add(&open(to, true, trust_others)?, (to, &which.name), &folder, &manifest)?]
        }
        _ => {
            let source = open(from, false, trust_others)?;
            let (keys, target) = (find(&source, from, which)?, open(to, true, trust_others)?);
            let one = |key: &Key| {
                let stored =
                    show_bytes("copying", |progress| target.copy_from(&source, key, progress));
                stored.map_err(cannot(format!("copy {} from {from} to {to}", key.short_id())))
            };
            keys.iter().map(one).collect::<Result<_, _>>()?
        }
    };
    let (bytes, new_bytes) =
        stored.iter().fold((0, 0), |sum, it| (sum.0 + it.bytes, sum.1 + it.new_bytes));
    let ids = Vec::from_iter(stored.iter().map(|it| &it.key.id));
    let text = format!(
        "copied {} of the snapshots of {:?}, and sent {} of {}",
        ids.len(),
        which.name,
        Bytes(new_bytes),
        Bytes(bytes)
    );
    Ok(Output { text, json: json!({ "ids": ids, "bytes": bytes, "new_bytes": new_bytes }) })
}

fn fetch(
    repository: &Repository,
    place: &Place,
    which: &Which,
    caching: &Caching,
) -> Result<Output, Failure> {
    let (keys, cache) = (find(repository, place, which)?, open_cache(caching, place)?);
    let key = &keys[keys.len() - 1];
    let work = || {
        let checkout = Checkout::open(&cache, Some(repository), key)?;
        checkout.begin()?;
        show_bytes("fetching", |progress| checkout.fill(|_| true, progress))?;
        checkout.finish().map(|()| (checkout.folder(), checkout.fetched_bytes()))
    };
    let (folder, bytes) =
        work().map_err(cannot(format!("fetch {} from {place}", key.short_id())))?;
    // A keeper stages it as the server's user.
    Folder(folder.clone()).hand_over_images()?;
    let folder = folder.display().to_string();
    Ok(Output {
        json: json!({ "id": key.id, "folder": folder, "fetched_bytes": bytes }),
        text: folder,
    })
}
