//! `--trace`: the processes' timelines, in the JSON trace format that Perfetto opens.

use gpuckpt_control::Client;
use gpuckpt_host::Target;
use gpuckpt_protocol::{Failure, TraceEvent, units::plain};
use serde_json::{Value, json};
use std::{collections::BTreeSet, io::Write, path::Path};

/// Runs a command on `pids`, and writes their timelines to `path` even if it fails.
pub fn around<T>(
    path: Option<&Path>,
    pids: &[u32],
    command: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let Some(path) = path else { return command() };
    let mut file = gpuckpt_host::open_output(path, false, 0o666).map_err(|error| {
        Failure::refusal(format!("cannot write the trace to {path:?}: {error}"))
    })?;
    let result = command();
    // The exit code is for the command, which is over.
    let warn = |why: String| eprintln!("gpuckpt: the trace is not whole: {}", plain(&why));
    let (mut events, mut next_row) = (Vec::new(), FIRST_ROW);
    for &pid in pids {
        match Client::new(pid).trace() {
            Ok(timeline) => events.extend(events_of(pid, &timeline, &mut next_row)),
            Err(error) => warn(format!("process {pid}: {error}")),
        }
    }
    let trace = json!({ "traceEvents": events, "displayTimeUnit": "ms" });
    file.write_all(trace.to_string().as_bytes()).unwrap_or_else(|error| warn(error.to_string()));
    result
}

/// Each track passes for a thread, with an id that no process has.
const FIRST_ROW: usize = 1 << 23;

fn events_of(pid: u32, timeline: &[TraceEvent], next_row: &mut usize) -> Vec<Value> {
    let key = |event: &TraceEvent| (event.track != "phases", event.track.clone());
    let tracks = Vec::from_iter(timeline.iter().map(key).collect::<BTreeSet<_>>());
    let rows = *next_row..*next_row + tracks.len();
    *next_row = rows.end;
    let label = |kind, row: usize, name: &str| json!({ "ph": "M", "name": kind, "pid": pid, "tid": row, "args": { "name": name } });
    let as_json = |event: &TraceEvent| {
        let row = rows.start + tracks.partition_point(|track| *track < key(event));
        let TraceEvent { name, start_us, end_us, bytes, .. } = event;
        let (length, args) = (end_us.saturating_sub(*start_us), json!({ "bytes": bytes }));
        json!({ "ph": "X", "name": name, "pid": pid, "tid": row, "ts": start_us, "dur": length, "args": args })
    };
    let process = label("process_name", rows.start, &Target(pid).name());
    let names =
        tracks.iter().zip(rows.clone()).map(|((_, name), row)| label("thread_name", row, name));
    [process].into_iter().chain(names).chain(timeline.iter().map(as_json)).collect()
}
