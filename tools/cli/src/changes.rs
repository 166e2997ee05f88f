//! `gpuckpt suspend`, `resume` and `swap`.

use crate::{
    Output,
    arguments::{SwapArguments, Targets},
    choose, milliseconds, nvml, one_or_all, progress, render,
};
use gpuckpt_control::{Failure, Request, Status};
use gpuckpt_group::Side;
use serde_json::json;
use std::time::{Duration, Instant};

/// How often `resume --wait` looks for room.
const RETRY: Duration = Duration::from_millis(200);

/// Carries out `request`. For as long as `wait`, it tries again while there is no room.
pub fn carry_out(
    request: &Request,
    pids: &[u32],
    wait: Option<Duration>,
) -> Result<Vec<Status>, Failure> {
    let deadline = Instant::now() + wait.unwrap_or_default();
    let may_pass = |failure: &Failure| {
        !failure.harmed
            && failure.cuda_error == Some(Failure::OUT_OF_MEMORY)
            && Instant::now() < deadline
    };
    let after = progress::show(pids, || {
        loop {
            match gpuckpt_group::carry_out(request, pids, None, nvml::survey) {
                Err(failure) if may_pass(&failure) => std::thread::sleep(RETRY),
                result => break result,
            }
        }
    })?;
    let in_memory =
        after.iter().find(|status| status.image_bytes > 0 && status.image_files.is_empty());
    match (request, in_memory) {
        (Request::Suspend { to: Some(_), .. }, Some(status)) => Err(Failure::refusal(
            "it is suspended to host memory, since its libgpuckpt.so cannot write files; \
             restart it with this release's",
        )
        .of(status.pid)),
        _ => Ok(after),
    }
}

pub fn change(
    targets: &Targets,
    request: &Request,
    wait: Option<Duration>,
) -> Result<Output, Failure> {
    let before = choose(targets)?;
    let after = carry_out(request, &pids(&before), wait)?;
    Ok(Output { text: describe(&before, &after), json: one_or_all(targets, &after) })
}

pub fn swap(arguments: SwapArguments) -> Result<Output, Failure> {
    let SwapArguments { out, back, tree, keep_context, timeout, ignore_rdma, force } = arguments;
    let (start, timeout_ms) = (Instant::now(), milliseconds(timeout));
    let targets = [out, back].map(|pids| Targets { pids: pids.0, tree });
    let before = [choose(&targets[0])?, choose(&targets[1])?];
    let [out, back] = before.each_ref().map(|statuses| pids(statuses));
    if let Some(&pid) = out.iter().find(|pid| back.contains(pid)) {
        return Err(Failure::refusal("it cannot both leave and arrive").of(pid));
    }
    let suspend = Request::Suspend { keep_context, timeout_ms, ignore_rdma, force, to: None };
    let leaving = Side { request: suspend, pids: &out };
    let arriving = Side { request: Request::resume(timeout_ms), pids: &back };
    let all = [&out[..], &back].concat();
    let after = progress::show(&all, || gpuckpt_group::swap(&leaving, &arriving, nvml::survey))?;
    let seconds = start.elapsed().as_secs_f64();
    let [left, arrived] = [0, 1].map(|side| describe(&before[side], &after[side]));
    let [out, back] = [0, 1].map(|side| one_or_all(&targets[side], &after[side]));
    Ok(Output {
        text: format!("{left}\n{arrived}\nswapped in {seconds:.3} s"),
        json: json!({ "out": out, "in": back, "seconds": seconds }),
    })
}

fn pids(statuses: &[Status]) -> Vec<u32> {
    statuses.iter().map(|status| status.pid).collect()
}

fn describe(before: &[Status], after: &[Status]) -> String {
    let lines = before.iter().zip(after).map(|(before, after)| render::change(before, after));
    Vec::from_iter(lines).join("\n")
}
