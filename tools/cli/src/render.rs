//! Results as text for people.

use crate::nvml::Usage;
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    Allocation, Inspection, KeeperUse, State, Status, Timing, Trigger,
    units::{Bytes, plain},
};
use std::fmt::Display;

/// What a suspend or a resume did.
pub fn change(before: &Status, after: &Status) -> String {
    let pid = after.pid;
    match (before.state, after.state, &after.last_suspend, &after.last_resume) {
        (State::Running, State::Suspended, Some(last), _) => {
            let notes = after.notes.iter().map(|note| format!("\n  {}", plain(note)));
            format!("suspended {pid}: {}{}", moved(last), String::from_iter(notes))
        }
        (State::Suspended, State::Running, _, Some(last)) => {
            format!("resumed {pid}: {}", moved(last))
        }
        _ => format!("{pid} is {}", state(after)),
    }
}

pub fn status(status: &Status) -> String {
    let mut rows = vec![
        ("pid", status.pid.to_string()),
        ("state", state(status)),
        ("held by gpuckpt", Bytes(status.tracked_bytes).to_string()),
        ("left to the driver", format!("{} and the context", Bytes(status.driver_bytes))),
        ("host image", Bytes(status.image_bytes).to_string()),
        ("suspend signal", trigger(&status.suspend_signal)),
        ("resume signal", trigger(&status.resume_signal)),
        ("cuda-checkpoint", if status.stock_safe { "safe" } else { "not safe now" }.into()),
        ("keeper", keeper(&status.keeper)),
        ("cycles", status.cycles.to_string()),
    ];
    rows.extend(
        (status.discardable_bytes > 0)
            .then(|| ("discardable", Bytes(status.discardable_bytes).to_string())),
    );
    rows.extend(
        (status.waiting_calls > 0).then(|| ("calls at the gate", status.waiting_calls.to_string())),
    );
    rows.extend(status.name.as_deref().map(|name| ("name", plain(name))));
    rows.extend(
        status
            .sharing
            .map(|sharing| ("shares its GPUs", format!("with priority {}", sharing.priority))),
    );
    rows.extend(status.idle_ms.map(|ms| ("no work for", format!("{:.1} s", ms as f64 / 1e3))));
    let resident: u64 = status.holdings.iter().map(|holding| holding.resident_bytes).sum();
    rows.extend(
        (status.context_kept && resident > 0)
            .then(|| ("still on the GPU", Bytes(resident).to_string())),
    );
    rows.extend(status.image_files.iter().map(|file| ("image file", plain(file))));
    for (label, last) in
        [("last suspend", &status.last_suspend), ("last resume", &status.last_resume)]
    {
        rows.extend(last.iter().flat_map(|last| [(label, phases(last)), ("", traffic(last))]));
    }
    rows.extend(status.notes.iter().map(|note| ("note", plain(note))));
    rows.extend(status.last_error.as_deref().map(|error| ("last error", plain(error))));
    table(&rows)
}

/// Labels, and their values beside them.
pub fn table(rows: &[(&str, String)]) -> String {
    rows.iter().map(|(label, value)| format!("{label:20}{value}")).collect::<Vec<_>>().join("\n")
}

pub fn inspection(inspection: &Inspection, usage: Option<Usage>) -> String {
    let row = |label: &str, device: &dyn Display, size: &dyn Display, rest: &dyn Display| {
        format!("{label:28}{device:>4}{size:>13}  {rest}").trim_end().to_owned()
    };
    let mut lines = vec![status(&inspection.status), String::new()];
    lines.push(row("ON THE FAST PATH", &"GPU", &"SIZE", &"UPLOADED BY THE HOST"));
    for allocation in &inspection.allocations {
        let Allocation { kind, address, device, mapped_bytes, .. } = allocation;
        lines.push(row(
            &format!("{kind:11}{address:#x}"),
            device,
            &Bytes(*mapped_bytes),
            &uploads(allocation),
        ));
    }
    if inspection.uploads_partial {
        lines.push("There were too many separate uploads to record them all.".into());
    }
    lines.extend([String::new(), row("LEFT TO THE DRIVER", &"GPU", &"SIZE", &"COUNT")]);
    for left in &inspection.left_to_driver {
        lines.push(row(&left.reason, &left.device, &Bytes(left.bytes), &left.count));
    }
    match usage {
        Some(Usage { total, context }) => lines.extend([
            row("contexts and code", &"", &Bytes(context), &""),
            String::new(),
            row("IN ALL", &"", &Bytes(total), &""),
        ]),
        None if inspection.status.state == State::Running => {
            lines.push(row(
                "contexts and code",
                &"",
                &"unknown",
                &"NVML does not list the process",
            ));
        }
        None => {}
    }
    lines.join("\n")
}

pub fn list(rows: &[(Target, Result<Status, String>)]) -> String {
    if rows.is_empty() {
        return "No process is using CUDA under gpuckpt. Start one with `gpuckpt run -- COMMAND`."
            .into();
    }
    let mut lines = vec![format!("{:>8}  {:28}{:>12}  COMMAND", "PID", "STATE", "MEMORY")];
    for (target, status) in rows {
        let (state, size) = match status {
            Ok(status) => (state(status), Bytes(status.tracked_bytes).to_string()),
            Err(_) => ("unreachable".into(), "-".into()),
        };
        lines.push(format!(
            "{:>8}  {state:28}{size:>12}  {}",
            target.0,
            plain(&target.command_line())
        ));
    }
    lines.join("\n")
}

fn state(status: &Status) -> String {
    match &status.phase {
        Some(phase) => format!("{} ({phase})", status.state),
        None if status.waits_for_room => format!("{} (waits for room)", status.state),
        None if status.wakes => format!("{} (wakes)", status.state),
        None if status.context_kept => format!("{} (context kept)", status.state),
        None => status.state.to_string(),
    }
}

fn trigger(trigger: &Trigger) -> String {
    match &trigger.signal {
        Some(signal) if trigger.active => signal.clone(),
        Some(signal) => format!("off (the application handles or ignores {signal})"),
        None => "off".into(),
    }
}

fn keeper(keeper: &KeeperUse) -> String {
    match &keeper.error {
        _ if !keeper.enabled => "off".into(),
        _ if keeper.in_use => "in use".into(),
        Some(why) => format!("not in use: {}", plain(why)),
        None => "on, and not asked yet".into(),
    }
}

fn moved(timing: &Timing) -> String {
    format!("{} in {:.3} s", Bytes(timing.bytes), timing.seconds)
}

fn traffic(timing: &Timing) -> String {
    let [raw, skipped, sent] = [timing.bytes, timing.skipped_bytes, timing.sent_bytes].map(Bytes);
    let extras = [
        (timing.discarded_bytes, "discarded"),
        (timing.keeper_bytes, "by the keeper"),
        (timing.verified_bytes, "verified"),
    ];
    let extras = extras.iter().filter(|(bytes, _)| *bytes > 0);
    let extras =
        String::from_iter(extras.map(|&(bytes, what)| format!(", {} {what}", Bytes(bytes))));
    format!("{raw} raw, {skipped} skipped, {sent} sent{extras}")
}

fn phases(timing: &Timing) -> String {
    let phases: Vec<_> =
        timing.phases.iter().map(|p| format!("{} {:.3}", p.name, p.seconds)).collect();
    format!("{} ({})", moved(timing), phases.join(", "))
}

fn uploads(allocation: &Allocation) -> String {
    let bytes = Bytes(allocation.uploads.iter().map(|upload| upload.size).sum());
    match &allocation.uploads[..] {
        [] => "-".into(),
        [only] => format!("{bytes} at offset {:#x}", only.offset),
        all => format!("{bytes} in {} ranges", all.len()),
    }
}
