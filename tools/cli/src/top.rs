//! `gpuckpt top`: each GPU's holders and waiters, and the latest moves.

use crate::{Output, service::runtime_folder};
use gpuckpt_control::daemon::Channel;
use gpuckpt_protocol::{
    daemon::{Call, Card, Notice, Overview, Tier, WorkloadView},
    units::{Bytes, plain},
};
use serde_json::json;
use std::{
    io::{self, IsTerminal, Write},
    thread,
    time::Duration,
};

const REFRESH: Duration = Duration::from_secs(1);
const SHOWN_MOVES: usize = 10;

pub fn ask(call: &Call) -> Result<Notice, String> {
    match Channel::query(&runtime_folder()?, call) {
        Ok(Notice::Refused(why)) => Err(why),
        Err(error) if error.kind() != io::ErrorKind::NotConnected => {
            Err(format!("the daemon does not answer: {error}"))
        }
        answer => answer.map_err(|error| error.to_string()),
    }
}

fn overview() -> Result<Overview, String> {
    let Notice::Overview(overview) = ask(&Call::Overview)? else {
        return Err("the reply is of the wrong kind".into());
    };
    Ok(overview)
}

/// On a terminal it goes on until it is interrupted, unless it is to run `once`.
pub fn run(once: bool) -> Result<Output, String> {
    let first = overview()?;
    let mut text = describe(&first);
    // The escape sequence clears the screen.
    while !once
        && io::stdout().is_terminal()
        && writeln!(io::stdout(), "\x1b[H\x1b[2J{text}").is_ok()
    {
        thread::sleep(REFRESH);
        text = overview().map_or_else(|why| why, |now| describe(&now));
    }
    Ok(Output { text, json: json!(first) })
}

fn describe(overview: &Overview) -> String {
    let mut lines = Vec::new();
    for card in &overview.gpus {
        lines.extend(describe_card(overview, card));
    }
    if !overview.moves.is_empty() {
        lines.push("\nLatest moves".into());
    }
    for one in overview.moves.iter().rev().take(SHOWN_MOVES) {
        let (name, from, to) = (plain(&one.name), tier(one.from), tier(one.to));
        lines.push(format!(
            "{:>8.1} s ago  {name}: {from} -> {to} in {:.3} s",
            one.seconds_ago, one.seconds
        ));
    }
    lines.join("\n")
}

fn describe_card(overview: &Overview, card: &Card) -> Vec<String> {
    let (free, total) = (Bytes(card.free_bytes), Bytes(card.total_bytes));
    let mut lines = vec![format!("GPU {}  {}  {free} free of {total}", card.index, card.name)];
    let row = |cells: [&dyn std::fmt::Display; 7]| {
        let [pid, tier, on_gpu, on_host, idle, calls, name] = cells;
        format!("{pid:>8}  {tier:14}{on_gpu:>12}{on_host:>12}{idle:>9}{calls:>7}  {name}")
    };
    for workload in &overview.workloads {
        let Some(&bytes) = workload.gpu_bytes.get(&card.uuid) else { continue };
        if lines.len() == 1 {
            lines.push(row([
                &"PID",
                &"TIER",
                &"ON THE GPU",
                &"HOST IMAGE",
                &"IDLE",
                &"CALLS",
                &"NAME",
            ]));
        }
        let WorkloadView { pid, image_bytes, waiting_calls, .. } = workload;
        let place = if workload.answers { tier(workload.tier) } else { "no answer".into() };
        let idle = workload.idle_seconds.map_or("-".into(), |seconds| format!("{seconds:.1} s"));
        let name = plain(&workload.name)
            + if workload.sharing.is_some() { "" } else { " (does not share)" };
        lines.push(row([
            pid,
            &place,
            &Bytes(bytes),
            &Bytes(*image_bytes),
            &idle,
            waiting_calls,
            &name,
        ]));
        lines.extend(
            workload
                .last_error
                .iter()
                .map(|error| format!("{:10}its latest move failed: {}", "", plain(error))),
        );
    }
    for waiter in &overview.waiters {
        let is_here =
            |it: &WorkloadView| it.pid == waiter.pid && it.gpu_bytes.contains_key(&card.uuid);
        let bytes = waiter.gpu_bytes.get(&card.uuid).copied();
        if let Some(bytes) = bytes.or(overview.workloads.iter().any(is_here).then_some(0)) {
            let (name, bytes) = (plain(&waiter.name), Bytes(bytes));
            lines.push(format!(
                "  {name} needs {bytes}, and has waited {:.1} s for {}",
                waiter.seconds, waiter.reason
            ));
        }
    }
    lines
}

fn tier(tier: Tier) -> String {
    tier.to_string().replace('_', " ")
}
