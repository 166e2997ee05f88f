//! `gpuckpt suspend`, `resume` and `swap`.

use crate::{
    Output,
    arguments::{SwapArguments, Targets, Tracing},
    nvml,
    processes::{choose, one_or_all},
    progress, render, trace,
};
use gpuckpt_coordinator::{Side, Swapped, with_room};
use gpuckpt_protocol::{Failure, Request, Resume, Status};
use serde_json::json;
use std::time::{Duration, Instant};

/// Carries out `request`. For as long as `wait`, it tries again while there is no room.
pub fn carry_out(
    request: &Request,
    pids: &[u32],
    wait: Option<Duration>,
) -> Result<Vec<Status>, Failure> {
    let command =
        |request: &Request| gpuckpt_coordinator::carry_out(request, pids, None, nvml::list_gpus);
    let after = progress::show(pids, || with_room(request, wait.unwrap_or_default(), command))?;
    check_is_heeded(request, &after).map(|()| after)
}

/// An older library ignores the fields that it does not know.
fn check_is_heeded(request: &Request, after: &[Status]) -> Result<(), Failure> {
    let Request::Suspend(asked) = request else { return Ok(()) };
    for status in after {
        let what = if asked.to.is_some() && status.image_bytes > 0 && status.image_files.is_empty()
        {
            "to host memory, since its libgpuckpt.so cannot write files"
        } else if asked.wake && status.awaits_a_resume() {
            "until it is resumed, since its libgpuckpt.so cannot wake"
        } else {
            continue;
        };
        let why = format!("it is suspended {what}; restart it with this release's");
        return Err(Failure::refusal(why).of(status.pid));
    }
    Ok(())
}

pub fn change(
    targets: &Targets,
    request: &Request,
    wait: Option<Duration>,
    tracing: &Tracing,
) -> Result<Output, Failure> {
    let before = choose(targets)?;
    let pids = pids(&before);
    let after = trace::around(tracing.trace.as_deref(), &pids, || carry_out(request, &pids, wait))?;
    Ok(Output { text: describe(&before, &after), json: one_or_all(targets, &after) })
}

pub fn swap(arguments: SwapArguments) -> Result<Output, Failure> {
    let (start, SwapArguments { out, back, tree, leaving }) = (Instant::now(), arguments);
    let targets = [out, back].map(|pids| Targets { pids: pids.0, tree });
    let before = [choose(&targets[0])?, choose(&targets[1])?];
    let [out, back] = before.each_ref().map(|statuses| pids(statuses));
    if let Some(&pid) = out.iter().find(|pid| back.contains(pid)) {
        return Err(Failure::refusal("it cannot both leave and arrive").of(pid));
    }
    let (suspend, all) = (leaving.request(), [&out[..], &back].concat());
    let resume =
        Resume { timeout_ms: suspend.timeout_ms, trace: suspend.trace, ..Resume::default() };
    let out = Side { request: Request::Suspend(suspend), pids: &out };
    let back = Side { request: Request::Resume(resume), pids: &back };
    let swap =
        || progress::show(&all, || gpuckpt_coordinator::swap(&out, &back, nvml::list_gpus, || ()));
    let Swapped { statuses: after, arrived_at } =
        trace::around(leaving.tracing.trace.as_deref(), &all, swap)?;
    check_is_heeded(&out.request, &after[0])?;
    let seconds = start.elapsed().as_secs_f64();
    let arrived_seconds = (arrived_at - start).as_secs_f64();
    let mut both = before.iter().flatten().zip(after.iter().flatten());
    let outcome = match both.all(|(before, after)| before.state == after.state) {
        true => "there was nothing to swap; the one that is to leave comes first".into(),
        false => format!("swapped in {seconds:.3} s; the arrival took {arrived_seconds:.3} s"),
    };
    let [left, arrived] = [0, 1].map(|side| describe(&before[side], &after[side]));
    let [out, back] = [0, 1].map(|side| one_or_all(&targets[side], &after[side]));
    Ok(Output {
        text: format!("{left}\n{arrived}\n{outcome}"),
        json: json!({ "out": out, "in": back, "seconds": seconds, "arrived_seconds": arrived_seconds }),
    })
}

fn pids(statuses: &[Status]) -> Vec<u32> {
    statuses.iter().map(|status| status.pid).collect()
}

fn describe(before: &[Status], after: &[Status]) -> String {
    let lines = before.iter().zip(after).map(|(before, after)| render::change(before, after));
    Vec::from_iter(lines).join("\n")
}
