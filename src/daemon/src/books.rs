//! What the daemon knows of each workload: its processes' statuses, its lease, and how its moves have gone.

use crate::{
    history::Figures,
    ledger::{Activity, ConnectionId, Hold, Workload},
};
use gpuckpt_control::{Client, ClientError, daemon::Channel};
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    Holding, Sharing, State, Status,
    daemon::{ProcessName, Tier, WorkloadView},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, TryRecvError},
    },
    thread,
    time::{Duration, Instant},
};

/// A workload is idle after this long without work, or after as long as its latest switch took.
const IDLE: Duration = Duration::from_millis(200);
/// A leased one is idle this long after its last request, so that one client's next request finds it there.
const LINGER: Duration = Duration::from_millis(10);
/// A turn is this many times as long as the switch that began it, so that switches take little of the time.
const TURN_PER_SWITCH: u32 = 10;
/// It is at most this many times the least turn.
const LONGEST_TURN: u32 = 6;
/// How long the scheduler waits for a status. A process in a paused container gives none.
const PATIENCE: Duration = Duration::from_millis(250);

/// What a workload's processes have in common.
#[derive(Clone, Debug)]
pub struct Identity {
    pub root: ProcessName,
    /// The root's pid in the daemon's namespace.
    pub pid: u32,
    pub user: u32,
    pub name: String,
    pub sharing: Option<Sharing>,
}

impl Identity {
    /// Processes that have not opted in are a workload of their own, which is never moved.
    pub fn is_same(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.root, it.user, it.sharing.is_some());
        key(self) == key(other)
    }

    pub fn is_visible_to(&self, user: u32) -> bool {
        [0, self.user].contains(&user)
    }
}

/// A registered process.
pub struct Member {
    pub pid: u32,
    /// Its group, if it uses a keeper.
    pub keeper_group: Option<u32>,
    /// The latest that it has given.
    pub status: Status,
    answers: bool,
    /// The question that it has not answered in time.
    overdue: Option<Receiver<Result<Status, ClientError>>>,
}

impl Member {
    pub fn new(pid: u32, keeper_group: Option<u32>) -> Self {
        Self { pid, keeper_group, status: Status::default(), answers: true, overdue: None }
    }

    fn refresh(&mut self) {
        self.answers = false;
        // A late answer is stale, and only shows that the process is worth waiting for again.
        let patience = match self.overdue.as_ref().map(Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => return,
            Some(Ok(Err(ClientError::Silent))) => Duration::ZERO,
            _ => PATIENCE,
        };
        let ((sender, answer), pid) = (mpsc::channel(), self.pid);
        self.overdue = None;
        if !Target(pid).is_stopped()
            && thread::Builder::new()
                .spawn(move || _ = sender.send(Client::new(pid).status()))
                .is_ok()
        {
            match answer.recv_timeout(patience) {
                Ok(Ok(status)) => (self.status, self.answers) = (status, true),
                Err(RecvTimeoutError::Timeout) => self.overdue = Some(answer),
                _ => {}
            }
        }
    }
}

/// A router's hold on a workload, or that of a restore.
pub struct Lease {
    root: ProcessName,
    user: u32,
    pub drain: Duration,
    pub channel: Arc<Channel>,
    /// `None` while it has requests under way.
    pub idle_since: Option<Instant>,
    pub is_granted: bool,
    /// When it was asked to yield.
    pub asked_at: Option<Instant>,
    /// Old and new GPUs, if the holder resumes the workload itself.
    device_map: Vec<[String; 2]>,
    /// The GPUs on which it does so. No job runs there meanwhile.
    pub gpus: BTreeSet<String>,
}

impl Lease {
    pub fn new(
        root: ProcessName,
        user: u32,
        drain: Duration,
        device_map: Vec<[String; 2]>,
        channel: Arc<Channel>,
    ) -> Self {
        let (idle_since, is_granted, asked_at, gpus) = Default::default();
        Self { root, user, drain, channel, idle_since, is_granted, asked_at, device_map, gpus }
    }

    pub fn resumes_itself(&self) -> bool {
        !self.device_map.is_empty()
    }

    /// The GPU that takes the place of `old`.
    pub fn place_of(&self, old: String) -> String {
        self.device_map.iter().find(|pair| pair[0] == old).map_or(old, |pair| pair[1].clone())
    }

    pub fn is_on(&self, identity: &Identity) -> bool {
        self.root == identity.root
            && identity.sharing.is_some()
            && identity.is_visible_to(self.user)
    }
}

/// One workload.
pub struct Record {
    pub identity: Identity,
    /// By the connections of their links.
    pub members: BTreeMap<ConnectionId, Member>,
    /// `None` until it has had one.
    pub turn_began: Option<Instant>,
    /// When it was last given what it had asked for, which counts as use.
    pub served_at: Instant,
    /// How long the switch took that began the turn.
    pub switch_time: Duration,
    /// Whether it has been chosen to leave. It gets no new lease then, and does not count as busy without one.
    pub is_yielding: bool,
    pub is_moving: bool,
    /// Until when it is not moved, after a failure.
    pub stuck_until: Option<Instant>,
    /// When it was last refused room, after it had waited for as long as it may.
    pub refused_at: Option<Instant>,
    /// How many of its latest moves have failed in a row.
    pub failed_moves: u32,
    /// Whether it has turned out that the driver cannot checkpoint it.
    pub must_keep_context: bool,
    /// Whether the host had no room for its image at the latest try.
    pub lacks_host_memory: bool,
    pub last_error: Option<String>,
    pub figures: Figures,
}

impl Record {
    pub fn new(identity: Identity, turn_began: Option<Instant>) -> Self {
        Self {
            figures: Figures::new(identity.pid, &identity.name),
            identity,
            members: BTreeMap::new(),
            turn_began,
            served_at: Instant::now(),
            switch_time: Duration::ZERO,
            is_yielding: false,
            is_moving: false,
            stuck_until: None,
            refused_at: None,
            failed_moves: 0,
            must_keep_context: false,
            lacks_host_memory: false,
            last_error: None,
        }
    }

    pub fn refresh(&mut self) {
        self.members.values_mut().for_each(Member::refresh);
    }

    /// In order.
    pub fn pids(&self) -> Vec<u32> {
        let mut pids = Vec::from_iter(self.members.values().map(|member| member.pid));
        pids.sort();
        // A link that has ended can still be on the books when the process's next one comes.
        pids.dedup();
        pids
    }

    fn statuses(&self) -> impl Iterator<Item = &Status> {
        self.members.values().map(|member| &member.status)
    }

    fn holdings(&self) -> impl Iterator<Item = &Holding> {
        self.statuses().flat_map(|status| &status.holdings)
    }

    pub fn is_running(&self) -> bool {
        self.statuses().all(|status| status.state == State::Running)
    }

    /// Whether all of its processes answer, and none is in a command.
    pub fn is_settled(&self) -> bool {
        self.members.values().all(|it| it.answers && it.status.phase.is_none())
    }

    /// Whether the daemon may move it. What somebody has suspended by hand stays as it is.
    pub fn is_managed(&self) -> bool {
        let is_held =
            |it: &Status| it.awaits_a_resume() || it.is_harmed() || it.state == State::Locked;
        self.identity.sharing.is_some() && !self.statuses().any(is_held)
    }

    pub fn holds(&self) -> BTreeMap<String, Hold> {
        let mut holds = BTreeMap::<_, Hold>::new();
        // The figures are the processes' own, and any user's process can send any.
        let add = |sum: &mut u64, bytes: u64| *sum += bytes.min(1 << 42);
        for holding in self.holdings() {
            let hold = holds.entry(holding.gpu.clone()).or_default();
            add(&mut hold.tracked, holding.tracked_bytes);
            add(&mut hold.memory, holding.resident_bytes);
            add(&mut hold.sparse, holding.sparse_bytes.min(holding.resident_bytes));
            add(&mut hold.context, holding.context_bytes);
            add(&mut hold.stacks, holding.stack_bytes.min(holding.context_bytes));
            add(&mut hold.missing, holding.missing_bytes);
        }
        holds
    }

    fn image_bytes(&self) -> u64 {
        self.statuses().fold(0, |sum, status| sum.saturating_add(status.image_bytes))
    }

    fn unused_for(&self) -> Option<Duration> {
        self.statuses().filter_map(|status| status.idle_ms).min().map(Duration::from_millis)
    }

    pub fn tier(&self) -> Tier {
        let has_memory = self.holdings().any(|it| it.resident_bytes > 0);
        if self.is_running() {
            Tier::Running
        } else if !has_memory && self.statuses().any(|it| !it.image_files.is_empty()) {
            Tier::OnDisk
        } else if self.holdings().all(|it| it.context_bytes == 0) {
            Tier::OnHost
        } else if has_memory && !self.holdings().any(|it| it.lacks_data) {
            Tier::Trimmed
        } else {
            Tier::ContextKept
        }
    }

    /// How long ago its latest turn began.
    pub fn turn_age(&self) -> Duration {
        self.turn_began.map_or(Duration::MAX, |at| at.elapsed())
    }

    pub fn turn(&self, least: Duration) -> Duration {
        (self.switch_time * TURN_PER_SWITCH).clamp(least, least * LONGEST_TURN)
    }

    /// `leases` are those that it has been granted.
    pub fn workload(&self, leases: &[&Lease], least_turn: Duration) -> Workload {
        let (turn, running_for) = (self.turn(least_turn), self.turn_age());
        let unused_for = self.unused_for().unwrap_or_default().min(self.served_at.elapsed());
        let sharing = self.identity.sharing.unwrap_or_default();
        let is_stuck = self.is_moving
            || self.stuck_until.is_some_and(|until| Instant::now() < until)
            || !self.is_settled();
        let lingers = |lease: &&Lease| {
            lease.idle_since.map_or(turn, |since| LINGER.saturating_sub(since.elapsed()))
        };
        let busy_for = match leases.iter().map(lingers).max() {
            _ if !self.is_running() => Duration::ZERO,
            Some(time) => time,
            None if self.is_yielding => Duration::ZERO,
            None => IDLE.max(self.switch_time).saturating_sub(unused_for),
        };
        Workload {
            priority: sharing.priority.min(Sharing::MAX_PRIORITY),
            holds: self.holds(),
            activity: match busy_for {
                _ if is_stuck => Activity::Stuck,
                Duration::ZERO => Activity::Idle,
                time => Activity::Busy(time),
            },
            unused_for,
            running_for: self.is_running().then_some(running_for),
            turn,
            keeps_context: sharing.keeps_context || self.must_keep_context,
            image_bytes: self.image_bytes(),
        }
    }

    pub fn view(&self) -> WorkloadView {
        let Identity { pid, user, ref name, sharing, .. } = self.identity;
        WorkloadView {
            pid,
            name: name.clone(),
            user,
            sharing,
            tier: self.tier(),
            answers: self.members.values().all(|member| member.answers),
            gpu_bytes: self
                .holds()
                .into_iter()
                .map(|(gpu, hold)| (gpu, hold.memory + hold.context))
                .collect(),
            image_bytes: self.image_bytes(),
            idle_seconds: self.unused_for().map(|time| time.as_secs_f64()),
            waiting_calls: self.statuses().fold(0, |sum, it| sum.saturating_add(it.waiting_calls)),
            last_error: self.last_error.clone(),
        }
    }
}
