//! `gpuckpt doctor`: what this machine offers, what to expect of it, and how to mend what it lacks.

mod container;
mod gpus;
mod host;

use crate::Output;
use gpuckpt_protocol::units::plain;
use serde::Serialize;
use serde_json::json;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Level {
    Ok,
    /// An optional part is missing.
    Note,
    /// It works, but slower or not always.
    Warning,
    /// A suspend or a resume would fail.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    level: Level,
    found: String,
    fix: Option<String>,
}

impl Finding {
    fn ok(check: impl Into<String>, found: impl Into<String>) -> Self {
        Self { check: check.into(), level: Level::Ok, found: found.into(), fix: None }
    }

    /// Makes it one of that level, with its fix, if it `applies`.
    fn unless(self, applies: bool, level: Level, fix: impl Into<String>) -> Self {
        if applies { Self { level, fix: Some(fix.into()), ..self } } else { self }
    }

    /// For a check whose failure gives its cause, a semicolon, and its remedy.
    fn of(check: &str, result: Result<String, String>, level: Level) -> Self {
        result.map_or_else(
            |why| {
                let (found, fix) = why.split_once("; ").unwrap_or((&why, "see the manual"));
                Self::ok(check, found).unless(true, level, fix)
            },
            |found| Self::ok(check, found),
        )
    }
}

/// Also returns whether it has found a problem.
pub fn examine() -> (Output, bool) {
    let (mut findings, gpus) = gpus::examine();
    findings.extend(host::examine(gpus.iter().map(|gpu| gpu.bytes).max().unwrap_or(0)));
    if container::is_in_one() {
        let own = container::examine();
        // The daemon then brings its own CRIU.
        let has_snapshots = own.iter().any(|it| it.check == "snapshots" && it.level == Level::Ok);
        findings.retain(|it| !(has_snapshots && it.check == "CRIU"));
        findings.extend(own);
    }
    let line = |Finding { check, level, found, fix }: &Finding| {
        let fix = fix.as_ref().map(|fix| format!("\n{:27}fix: {}", "", plain(fix)));
        let level = json!(level);
        format!(
            "{:9}{check:18}{}{}",
            level.as_str().unwrap_or_default(),
            plain(found),
            fix.unwrap_or_default()
        )
    };
    let expected = gpus.iter().filter_map(gpus::Gpu::expectation).map(|text| format!("\n{text}"));
    let text = Vec::from_iter(findings.iter().map(line).chain(expected)).join("\n");
    let has_problem = findings.iter().any(|finding| finding.level == Level::Problem);
    (Output { text, json: json!({ "findings": findings, "gpus": gpus }) }, has_problem)
}
