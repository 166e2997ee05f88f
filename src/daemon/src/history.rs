//! What has happened: the latest moves for `gpuckpt top`, and each workload's figures for Prometheus.

use gpuckpt_protocol::daemon::{MoveView, Overview, Tier};
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, Result,
    TextEncoder, core::Collector,
};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};
use strum::VariantArray;

const KEPT_MOVES: usize = 64;
const SECONDS: [f64; 13] =
    [0.01, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

/// One workload's. They end with it.
pub struct Figures {
    pub waits: Histogram,
    pub switches: Histogram,
    pub moves: IntCounterVec,
    pub failures: IntCounter,
}

impl Figures {
    pub fn new(pid: u32, model: &str) -> Self {
        let options = |name: &str, help: &str| {
            Opts::new(name, help).const_label("pid", pid.to_string()).const_label("model", model)
        };
        let histogram = |name, help| {
            Histogram::with_opts(HistogramOpts::from(options(name, help)).buckets(SECONDS.into()))
        };
        let figures = || -> Result<Self> {
            Ok(Self {
                waits: histogram(
                    "wait_seconds",
                    "How long its requests for room have waited, switches included.",
                )?,
                switches: histogram(
                    "switch_seconds",
                    "From the first move that was made for it until it ran.",
                )?,
                moves: IntCounterVec::new(
                    options("moves_total", "Its moves, by the tier that they reached."),
                    &["tier"],
                )?,
                failures: IntCounter::with_opts(options(
                    "failed_moves_total",
                    "Its moves that have failed.",
                ))?,
            })
        };
        figures().expect("the names are valid")
    }

    fn collectors(&self) -> [Box<dyn Collector>; 4] {
        let Self { waits, switches, moves, failures } = self;
        [
            Box::new(waits.clone()),
            Box::new(switches.clone()),
            Box::new(moves.clone()),
            Box::new(failures.clone()),
        ]
    }
}

/// The latest moves, each with its workload's user and its end.
#[derive(Default)]
pub struct Moves(VecDeque<(u32, Instant, MoveView)>);

impl Moves {
    pub fn add(
        &mut self,
        user: u32,
        (pid, name): (u32, &str),
        [from, to]: [Tier; 2],
        time: Duration,
    ) {
        tracing::info!("{name:?} ({pid}): {from} to {to} in {time:.3?}");
        let view = MoveView {
            pid,
            name: name.into(),
            from,
            to,
            seconds: time.as_secs_f64(),
            seconds_ago: 0.0,
        };
        self.0.push_back((user, Instant::now(), view));
        self.0.drain(..self.0.len().saturating_sub(KEPT_MOVES));
    }

    pub fn visible_to(&self, user: u32) -> Vec<MoveView> {
        let own = self.0.iter().filter(|(owner, ..)| [0, *owner].contains(&user));
        own.map(|(_, at, view)| MoveView {
            seconds_ago: at.elapsed().as_secs_f64(),
            ..view.clone()
        })
        .collect()
    }
}

/// Prometheus's text for an overview, and for the figures of its workloads.
pub fn metrics<'a>(
    overview: &Overview,
    figures: impl Iterator<Item = &'a Figures>,
) -> Result<String> {
    let registry = Registry::new_custom(Some("gpuckpt".into()), None)?;
    figures.flat_map(Figures::collectors).try_for_each(|it| registry.register(it))?;
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };
    let total = gauge("gpu_total_bytes", "The GPU's capacity.", &["gpu"])?;
    let free = gauge("gpu_free_bytes", "What no process has of it.", &["gpu"])?;
    for card in &overview.gpus {
        total.with_label_values(&[&card.uuid]).set(card.total_bytes as f64);
        free.with_label_values(&[&card.uuid]).set(card.free_bytes as f64);
    }
    let tier = gauge(
        "workload_tier",
        "1 for the tier that the workload is in.",
        &["pid", "model", "tier"],
    )?;
    let held = gauge("workload_gpu_bytes", "What it holds of the GPU.", &["pid", "model", "gpu"])?;
    let calls = gauge(
        "workload_waiting_calls",
        "The driver calls that are held at its gates.",
        &["pid", "model"],
    )?;
    let waiting = gauge(
        "workload_waiting_seconds",
        "How long it has been waiting for room now.",
        &["pid", "model"],
    )?;
    for workload in &overview.workloads {
        let (pid, model) = (&workload.pid.to_string(), &workload.name);
        for each in Tier::VARIANTS {
            tier.with_label_values(&[pid, model, &each.to_string()])
                .set(f64::from(*each == workload.tier));
        }
        for (gpu, &bytes) in &workload.gpu_bytes {
            held.with_label_values(&[pid, model, gpu]).add(bytes as f64);
        }
        calls.with_label_values(&[pid, model]).add(workload.waiting_calls.into());
        let waits = overview.waiters.iter().filter(|waiter| waiter.pid == workload.pid);
        waiting
            .with_label_values(&[pid, model])
            .set(waits.map(|it| it.seconds).fold(0.0, f64::max));
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
