//! `gpuckpt metrics`: the processes, the keeper and the daemon, in Prometheus's text format.

use crate::{
    keeper,
    processes::{Found, all_processes},
    top,
};
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    Failure, State, Status, Timing,
    daemon::{Call, Notice},
};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};

const STATES: [State; 5] =
    [State::Running, State::Suspending, State::Locked, State::Suspended, State::Resuming];

/// A metric's name after `gpuckpt_`, its help, and its value.
type Figure<T> = (&'static str, &'static str, fn(&T) -> u64);

const OF_A_PROCESS: [Figure<Status>; 9] = [
    ("waiting_calls", "The driver calls that are held at its gate.", |now| {
        now.waiting_calls.into()
    }),
    ("waits_for_room", "1 if a call waits for room on a GPU.", |now| now.waits_for_room.into()),
    ("tracked_bytes", "The device memory that gpuckpt moves.", |now| now.tracked_bytes),
    ("driver_bytes", "The allocations that are left to the driver.", |now| now.driver_bytes),
    ("discardable_bytes", "The memory that is marked as discardable.", |now| now.discardable_bytes),
    ("image_bytes", "The host image, in use or kept.", |now| now.image_bytes),
    ("harmed", "1 if the process may need a restart.", |now| now.is_harmed().into()),
    ("last_command_failed", "1 if the latest command failed.", |now| {
        now.last_error.is_some().into()
    }),
    ("keeper_in_use", "1 if the keeper helped in the latest command.", |now| {
        now.keeper.in_use.into()
    }),
];
const OF_A_COMMAND: [Figure<Timing>; 3] = [
    ("last_bytes", "The device memory of the latest suspend or resume.", |last| last.bytes),
    ("last_skipped_bytes", "The part of it for which nothing was sent.", |last| last.skipped_bytes),
    ("last_sent_bytes", "What crossed the link.", |last| last.sent_bytes),
];

/// All that the caller may see.
pub fn collect() -> std::result::Result<String, Failure> {
    let keeper = keeper::own_endpoint().and_then(|place| place.status()).ok();
    let daemons =
        if let Ok(Notice::Metrics(text)) = top::ask(&Call::Metrics) { Some(text) } else { None };
    let text = render(&all_processes()?, keeper, daemons.is_some());
    Ok(text.map_err(|error| Failure::refusal(error.to_string()))? + &daemons.unwrap_or_default())
}

/// `keeper` is `None` if the user has none.
fn render(
    found: &[Found],
    keeper: Option<gpuckpt_keeper::Status>,
    has_daemon: bool,
) -> Result<String> {
    let processes = Vec::from_iter(found.iter().filter_map(|(_, status)| status.as_ref().ok()));
    let registry = Registry::new_custom(Some("gpuckpt".into()), None)?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let single = |name, help, value: u64| {
        gauge(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value as f64))
    };
    single("processes", "The processes that can be suspended.", processes.len() as u64)?;
    single("keeper_up", "1 if the user's keeper answers.", keeper.is_some().into())?;
    single("daemon_up", "1 if a daemon answers.", has_daemon.into())?;
    let answers = gauge("answers", "0 if the process is stopped or out of reach.", &["pid"])?;
    for (target, status) in found {
        answers.with_label_values(&[target.0.to_string()]).set(f64::from(status.is_ok()));
    }
    if let Some(keeper) = keeper {
        let (pinned, on_gpus) = (keeper.images.iter(), keeper.gpus.iter());
        single(
            "keeper_pinned_bytes",
            "The host memory that it has pinned.",
            pinned.map(|it| it.pinned_bytes).sum(),
        )?;
        single("keeper_staged_bytes", "The staged images.", keeper.staged_bytes())?;
        single(
            "keeper_gpu_bytes",
            "The device memory that it has taken.",
            on_gpus.map(|it| it.bytes).sum(),
        )?;
    }

    let processes = Vec::from_iter(processes.into_iter().map(|now| (now.pid.to_string(), now)));
    let info = gauge("process_info", "Always 1, with the program's name.", &["pid", "program"])?;
    let state = gauge("state", "1 for the state that the process is in.", &["pid", "state"])?;
    let cycles = CounterVec::new(
        Opts::new("cycles_total", "How often the memory has left and come back."),
        &["pid"],
    )?;
    registry.register(Box::new(cycles.clone()))?;
    for (pid, now) in &processes {
        info.with_label_values(&[pid, &Target(now.pid).name()]).set(1.0);
        cycles.with_label_values(&[pid]).inc_by(now.cycles as f64);
        for each in STATES {
            state.with_label_values(&[pid, &each.to_string()]).set(f64::from(each == now.state));
        }
    }
    for (name, help, value) in OF_A_PROCESS {
        let figure = gauge(name, help, &["pid"])?;
        processes
            .iter()
            .for_each(|(pid, now)| figure.with_label_values(&[pid]).set(value(now) as f64));
    }

    let commands = processes.iter().flat_map(|(pid, now)| {
        let both = [("suspend", &now.last_suspend), ("resume", &now.last_resume)];
        both.into_iter()
            .filter_map(move |(command, last)| Some(([&**pid, command], last.as_ref()?)))
    });
    let seconds =
        gauge("last_seconds", "How long the latest suspend or resume took.", &["pid", "command"])?;
    let phases =
        gauge("last_phase_seconds", "The same for each phase.", &["pid", "command", "phase"])?;
    for ([pid, command], last) in commands.clone() {
        seconds.with_label_values(&[pid, command]).set(last.seconds);
        last.phases
            .iter()
            .for_each(|it| phases.with_label_values(&[pid, command, &it.name]).add(it.seconds));
    }
    for (name, help, value) in OF_A_COMMAND {
        let figure = gauge(name, help, &["pid", "command"])?;
        commands
            .clone()
            .for_each(|(labels, last)| figure.with_label_values(&labels).set(value(last) as f64));
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
