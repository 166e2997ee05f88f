//! The processes of one command, and how they take a step side by side.

use gpuckpt_control::{Client, ClientError, Joined};
use gpuckpt_host::Target;
use gpuckpt_protocol::{Failure, Needs, Reply, Request, State, Status, Step};
use std::collections::BTreeMap;

/// A request holds at most 4096 bytes, and a character takes at most 6.
const MAX_ERROR_CHARS: usize = 640;

/// Takes the steps of the calling process.
pub type Steps<'a> = Box<dyn FnMut(Step) -> Reply + 'a>;

/// Has the calling process join a party, without its socket.
pub type Local<'a, L = Steps<'a>> = &'a dyn Fn(&Request, Vec<u32>) -> Result<L, Failure>;

/// What takes the calling process's steps. [`Steps`] cannot go to another thread.
pub(crate) trait Takes: FnMut(Step) -> Reply {}

impl<L: FnMut(Step) -> Reply> Takes for L {}

enum Link<L> {
    Remote(Joined),
    Local(L),
    /// It has finished by itself, in this state, since the coordinator was silent.
    Left(Box<Status>),
    /// It has ended or does not answer. If it lives, it finishes by itself.
    Lost(Failure),
}

struct Member<L> {
    pid: u32,
    link: Link<L>,
    /// Whether it takes no more steps but the last.
    dropped_out: bool,
}

pub(crate) struct Group<L> {
    members: Vec<Member<L>>,
    /// Set while going back, where a member's failure only makes it drop out.
    pub forgiving: bool,
}

impl<L: Takes> Link<L> {
    fn begin(&self, step: &Step) {
        if let Self::Remote(joined) = self {
            joined.begin(step);
        }
    }

    fn finish(&mut self, step: Step) -> Result<Reply, Failure> {
        let is_last = matches!(step, Step::Leave { .. });
        match self {
            Self::Left(status) if is_last => Ok(Reply::Status(*status.clone())),
            Self::Left(_) => {
                Err(Failure::refusal("it went its own way while this command was stopped"))
            }
            Self::Remote(joined) => match joined.finish() {
                Ok(Reply::Status(status)) if !is_last => {
                    *self = Self::Left(Box::new(status));
                    self.finish(step)
                }
                Ok(reply) => Ok(reply),
                Err(ClientError::Failed(failure)) => Err(failure),
                Err(error) => {
                    let failure = Failure::from(error);
                    *self = Self::Lost(failure.clone());
                    Err(failure)
                }
            },
            Self::Local(take) => match take(step) {
                Reply::Error(failure) => Err(failure),
                reply => Ok(reply),
            },
            Self::Lost(failure) => Err(failure.clone()),
        }
    }
}

impl<L: Takes> Group<L> {
    pub fn new() -> Self {
        Self { members: Vec::new(), forgiving: false }
    }

    /// Adds `pid`, one of `party`. Processes must be joined in the order of their pids, so that two
    /// commands never wait for each other's.
    pub fn join(
        &mut self,
        request: &Request,
        pid: u32,
        party: &[u32],
        local: Option<Local<L>>,
    ) -> Result<(), Failure> {
        // A process knows the others by their pids in its own namespace.
        let namespace = Target(pid).own_name().ok().map(|(namespace, _)| namespace);
        let names = party.iter().filter_map(|&pid| Target(pid).own_name().ok());
        let party = names.filter(|name| Some(name.0) == namespace).map(|name| name.1).collect();
        let link = match local.filter(|_| pid == std::process::id()) {
            Some(join) => join(request, party).map(Link::Local),
            None => Client::new(pid).join(request, party).map(Link::Remote).map_err(Into::into),
        };
        let link = link.map_err(|failure| failure.of(pid))?;
        self.members.push(Member { pid, link, dropped_out: false });
        Ok(())
    }

    /// Adds a member that is no process.
    #[cfg(test)]
    pub fn add_model(&mut self, pid: u32, take: L) {
        self.members.push(Member { pid, link: Link::Local(take), dropped_out: false });
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn first(&self) -> Option<u32> {
        self.members.first().map(|member| member.pid)
    }

    /// Has each member take the step that `step` gives for its pid, and waits for them all.
    pub fn each(&mut self, step: impl Fn(u32) -> Step) -> Result<Vec<(u32, Reply)>, Failure> {
        let mut taking: Vec<_> = self.members.iter_mut().filter(|m| !m.dropped_out).collect();
        taking.iter().for_each(|member| member.link.begin(&step(member.pid)));
        // The calling process works while the others do, and they are only waited for.
        taking.sort_by_key(|member| !matches!(member.link, Link::Local(_)));
        let (mut replies, mut first_failure) = (Vec::new(), None);
        for member in taking {
            match member.link.finish(step(member.pid)) {
                Ok(reply) => replies.push((member.pid, reply)),
                Err(failure) => {
                    member.dropped_out = self.forgiving;
                    first_failure.get_or_insert(failure.of(member.pid));
                }
            }
        }
        first_failure.filter(|_| !self.forgiving).map_or(Ok(replies), Err)
    }

    pub fn all(&mut self, step: &Step) -> Result<(), Failure> {
        self.each(|_| step.clone()).map(drop)
    }

    /// Has one member wait for the locks of `gpus`, and the others share them.
    pub fn claim(&mut self, gpus: Vec<String>) -> Result<(), Failure> {
        let members = self.members.iter_mut().filter(|member| !member.dropped_out);
        let mut first = true;
        for member in members
            .filter(|m| !gpus.is_empty() && matches!(m.link, Link::Remote(_) | Link::Local(_)))
        {
            let step = Step::Claim { gpus: gpus.clone(), first };
            member.link.begin(&step);
            match member.link.finish(step) {
                Ok(_) => first = false,
                Err(_) if self.forgiving => member.dropped_out = true,
                Err(failure) => return Err(failure.of(member.pid)),
            }
        }
        Ok(())
    }

    pub fn check(&mut self, step: impl Fn(u32) -> Step) -> Result<BTreeMap<u32, Needs>, Failure> {
        let needs = |(pid, reply)| match reply {
            Reply::Needs(needs) => Ok((pid, needs)),
            _ => Err(Failure::refusal("the reply is of the wrong kind").of(pid)),
        };
        self.each(step)?.into_iter().map(needs).collect()
    }

    /// Ends the command. A failure then also says where that has left the processes.
    pub fn leave(mut self, result: Result<(), Failure>) -> Result<Vec<Status>, Failure> {
        let alone = self.first().filter(|_| self.len() == 1);
        let step = |pid| {
            let text = |failure: &Failure| match failure.pid {
                Some(other) if other != pid => failure.to_string(),
                _ => failure.message.clone(),
            };
            let error = result.as_ref().err().map(text);
            Step::Leave { error: error.map(|text| text.chars().take(MAX_ERROR_CHARS).collect()) }
        };
        self.members.iter().for_each(|member| member.link.begin(&step(member.pid)));
        let (mut statuses, mut lost) = (Vec::new(), None);
        for member in &mut self.members {
            match member.link.finish(step(member.pid)) {
                Ok(Reply::Status(status)) => statuses.push(status),
                Ok(_) => {}
                Err(failure) => lost = Some(failure.of(member.pid)),
            }
        }
        let harmed =
            lost.as_ref().is_some_and(|lost| lost.harmed) || statuses.iter().any(Status::is_harmed);
        let Some(failure) = result.err().or(lost) else { return Ok(statuses) };
        let pid = failure.pid.or(alone);
        let outcome = match &statuses[..] {
            [] => String::new(),
            [only] if Some(only.pid) == pid => format!(". {}", only.outcome()),
            all => format!(". {}", outcome(all)),
        };
        Err(Failure {
            cause_len: Some(failure.message.len()),
            message: failure.message + &outcome,
            harmed: harmed || failure.harmed,
            pid,
            ..failure
        })
    }
}

fn outcome(statuses: &[Status]) -> String {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for status in statuses {
        let label = match status.state {
            _ if status.is_harmed() => "Not restored, and may need a restart",
            State::Running => "Running on",
            State::Locked => "Locked",
            _ => "Suspended, and can be resumed",
        };
        groups.entry(label).or_default().push(status.pid.to_string());
    }
    let parts = groups.iter().map(|(label, pids)| format!("{label}: {}", pids.join(", ")));
    parts.collect::<Vec<_>>().join(". ")
}
