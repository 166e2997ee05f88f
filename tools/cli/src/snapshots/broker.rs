//! `gpuckpt broker`, which the daemon starts for one connection of an unprivileged container's.
//!
//! It joins the repository to `gpuckpt_snapshot::container`. The caller gives no path, and its name counts only
//! within its scope.

use super::{
    arguments::{Caching, Keeping},
    cannot,
    choice::{Miss, look},
    repo,
    take::prune,
};
use crate::{installation, service, values};
use gpuckpt_control::daemon::Channel;
use gpuckpt_host::{OpenFolder, Target};
use gpuckpt_protocol::{
    ErrorKind, Failure,
    broker::{Answer, Ask},
    daemon::Notice,
};
use gpuckpt_repo::{Cache, Checkout, Claim, Key, Place, Repository};
use gpuckpt_snapshot::{
    Folder,
    container::{Caller, Draft, Loan, Workshop, scope_of},
};
use std::{
    cell::OnceCell,
    fs, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::PathBuf,
    time::Duration,
};

/// How long the caller may be silent, as while its server leaves the GPU or waits for room.
const PATIENCE: Duration = Duration::from_secs(3600);

/// Makes the part of the cache that is for containers. Only root can pass through it.
pub fn make_cache(Keeping { caching, .. }: &Keeping) -> Result<PathBuf, Failure> {
    let folder = caching.cache.join("containers");
    let make = || {
        OpenFolder::create(&caching.cache, 0o711)?;
        if let Some((writer, path)) = OpenFolder::create(&folder, 0o700)?.changeable {
            return Err(io::Error::other(writer.describe(&path)));
        }
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))?;
        OpenFolder::create(&folder.join("workshop"), 0o700).map(|_| folder.clone())
    };
    make().map_err(|error| cannot(format!("use the cache {:?}", caching.cache))(error.into()))
}

/// Serves the connection that is its stdin.
pub fn run(keeping: &Keeping) {
    service::start_log();
    let Ok(stream) = io::stdin().as_fd().try_clone_to_owned() else { return };
    let channel = Channel::new(stream.into());
    if let Err(failure) = serve(keeping, &channel) {
        tracing::warn!("a container gets no snapshots: {failure}");
        let _ = channel.send(&Notice::Refused(failure.to_string()), None);
    }
}

fn serve(keeping: &Keeping, channel: &Channel) -> Result<(), Failure> {
    let peer = channel.peer().map_err(|error| cannot("tell who asks")(error.into()))?;
    let (process, cache) = (Target(peer.pid().cast_unsigned()), make_cache(keeping)?);
    let plugin = installation::criu_plugin().map_err(Failure::refusal)?;
    let workshop = Workshop::new(&cache.join("workshop"), &plugin)?;
    let caller = Caller::new(process, (peer.uid(), peer.gid()))?;
    let place = keeping.repo.as_ref().ok_or(Failure::refusal("the broker has no --repo"))?;
    let site = Site {
        scope: scope_of(&caller, &keeping.pod_logs)?,
        cache: repo::open_cache(&Caching { cache, ..keeping.caching.clone() }, place)?,
        listing: OnceCell::new(),
        place,
        caller,
        workshop,
    };
    let mut session = Session {
        site: &site,
        name: None,
        open: None,
        is_fetched: false,
        draft: None,
        announcement: None,
    };
    channel.set_patience(Some(PATIENCE));
    let mut sent = channel.send(&Notice::Granted(()), None);
    while let Ok((ask, descriptor)) = sent.and_then(|()| channel.call()) {
        let (answer, lent) = session.answer(ask, descriptor).unwrap_or_else(|failure| {
            let is_damaged = session.open.as_ref().is_some_and(|it| it.0.has_met_damage());
            (Answer::Failed { failure, is_damaged }, None)
        });
        sent = channel.send(&answer, lent.as_ref().map(AsFd::as_fd));
    }
    Ok(())
}

/// What stays the same for the connection.
struct Site<'a> {
    caller: Caller,
    scope: String,
    workshop: Workshop,
    place: &'a Place,
    cache: Cache,
    /// The repository, if it answers, and the snapshots of the caller's name.
    listing: OnceCell<(Option<Repository>, Vec<Key>)>,
}

struct Session<'a> {
    site: &'a Site<'a>,
    /// With its scope.
    name: Option<String>,
    /// The loan is missing where the caller may not have the snapshot.
    open: Option<(Checkout<'a>, Option<Loan<'a>>)>,
    is_fetched: bool,
    draft: Option<Draft<'a>>,
    /// It stands from a snapshot's start until the connection ends.
    announcement: Option<Claim>,
}

impl<'a> Session<'a> {
    fn answer(
        &mut self,
        ask: Ask,
        descriptor: Option<OwnedFd>,
    ) -> Result<(Answer, Option<OwnedFd>), Failure> {
        let (site, done) = (self.site, |()| Answer::Done(()));
        let descriptor = descriptor.ok_or(Failure::refusal("that ask needs a descriptor"));
        let unstaged = || Failure::refusal("no snapshot is staged");
        let answer = match ask {
            Ask::Scope => {
                repo::open(site.place, true, false).map(|_| Answer::Scope(site.scope.clone()))?
            }
            Ask::Name { name, repo } => self.take_name(&name, repo).map(done)?,
            Ask::History { is_strict } => self.history(is_strict)?,
            Ask::Open { id } => return self.open(&id).map(|lent| (done(()), Some(lent))),
            Ask::Fetch { repair } => Answer::Fetched(self.fetch(repair)?),
            Ask::Inherit { name } => self.loan()?.1.inherit(name, descriptor?).map(done)?,
            Ask::Restore if !self.is_fetched => {
                return Err(Failure::refusal("no snapshot is fetched"));
            }
            Ask::Restore => {
                self.loan()?.1.restore(&descriptor?)?;
                tracing::info!(
                    "restored {:?} beside process {}",
                    self.name()?,
                    site.caller.process.0
                );
                done(())
            }
            Ask::Stage { bytes } => {
                let announced = repo::open(site.place, true, false)?.announce(self.name()?);
                self.announcement =
                    Some(announced.map_err(cannot(format!("write to {}", site.place)))?);
                let (draft, lent) = Draft::new(&site.caller, &site.workshop, bytes)?;
                self.draft = Some(draft);
                return Ok((done(()), Some(lent)));
            }
            Ask::Dump(order) => {
                self.draft.as_mut().ok_or_else(unstaged)?.dump(order, descriptor?).map(done)?
            }
            Ask::Store { keep } => {
                let draft = self.draft.take().ok_or_else(unstaged)?;
                self.store(draft, keep)?
            }
        };
        Ok((answer, None))
    }

    fn take_name(&mut self, name: &str, repo: Option<String>) -> Result<(), Failure> {
        if let Some(other) = repo.filter(|it| *it != self.site.place.to_string()) {
            return Err(Failure::refusal(format!(
                "the daemon uses no repository but its own, and this container may not run CRIU for {other}; give --repo daemon"
            )));
        } else if self.name.is_some() {
            return Err(Failure::refusal("a connection has one name"));
        }
        let scoped = values::name(name)
            .and_then(|name| values::name(&format!("{}/{name}", self.site.scope)));
        self.name = Some(
            scoped.map_err(|why| Failure::refusal(format!("bad name: {why}, with its scope")))?,
        );
        Ok(())
    }

    fn name(&self) -> Result<&str, Failure> {
        self.name.as_deref().ok_or(Failure::refusal("no name has been given"))
    }

    fn history(&self, is_strict: bool) -> Result<Answer, Failure> {
        let Site { place, cache, listing, .. } = self.site;
        // A job must not start if it could never be saved.
        if is_strict {
            repo::open(place, true, false)?;
        }
        let found = match look((place, self.name()?), false, is_strict, cache) {
            Err(Miss::Nothing(_)) => Default::default(),
            found => found.map_err(|miss| miss.failure().clone())?,
        };
        let (_, keys) = listing.get_or_init(|| found);
        Ok(Answer::History(repo::ids_and_dates(keys)))
    }

    fn open(&mut self, id: &str) -> Result<OwnedFd, Failure> {
        let Site { caller, workshop, cache, listing, .. } = self.site;
        let (repository, keys) =
            listing.get().ok_or(Failure::refusal("no history has been read"))?;
        let unknown = format!("{:?} has no snapshot {id}", self.name()?);
        let key = keys.iter().find(|key| key.id == id);
        let key = key.ok_or(Failure::with_kind(unknown, ErrorKind::InvalidValue))?;
        (self.open, self.is_fetched) = (None, false);
        let checkout =
            Checkout::open(cache, repository.as_ref(), key).map_err(cannot("read it"))?;
        let (checkout, loan) = self.open.insert((checkout, None));
        // These decide what CRIU does, so they are held against their hashes each time.
        checkout.fill(Folder::is_for_the_check, &|_, _| {}).map_err(cannot("fetch it"))?;
        let (granted, lent) = Loan::new(caller, workshop, Folder(checkout.folder()))?;
        *loan = Some(granted);
        Ok(lent)
    }

    fn loan(&mut self) -> Result<(&Checkout<'a>, &mut Loan<'a>), Failure> {
        let open =
            self.open.as_mut().and_then(|(checkout, loan)| Some((&*checkout, loan.as_mut()?)));
        open.ok_or(Failure::refusal("no snapshot is open"))
    }

    /// Returns how many chunks it has written.
    fn fetch(&mut self, repair: bool) -> Result<u64, Failure> {
        let (checkout, loan) = self.loan()?;
        let fill = || {
            checkout.begin()?;
            let is_needed = repair || !checkout.is_whole();
            let written = checkout.fill(|_| is_needed, &|_, _| {})?;
            checkout.finish().map(|()| written)
        };
        let written = fill().map_err(cannot("fetch it"))?;
        loan.show_files()?;
        self.is_fetched = true;
        Ok(written)
    }

    fn store(&self, draft: Draft, keep: Option<usize>) -> Result<Answer, Failure> {
        let (place, name) = (self.site.place, self.name()?);
        let (repository, (folder, manifest)) = (repo::open(place, true, false)?, draft.seal()?);
        let stored = repo::add(&repository, (place, name), &folder, &manifest)?;
        tracing::info!("stored {} of {name:?}", stored.key.short_id());
        if let Some(Err(failure)) =
            keep.map(|count| prune(&repository, name, &manifest, count.max(1)))
        {
            tracing::warn!("the snapshot is whole, but gpuckpt {failure}");
        }
        Ok(Answer::Stored { id: manifest.id, bytes: stored.bytes, new_bytes: stored.new_bytes })
    }
}
