//! What the checks for GPU memory and for host memory have in common.

use gpuckpt_protocol::{ErrorKind, Failure, Needs};
use std::time::Duration;

pub(crate) const OVERRIDE: &str = "--force or GPUCKPT_CHECK_ROOM=0 skips this check";

/// The longest timeout of any member.
pub(crate) fn timeout(needs: &[Needs]) -> Duration {
    Duration::from_millis(needs.iter().map(|needs| needs.timeout_ms).max().unwrap_or(0))
}

pub(crate) fn no_room(why: String) -> Failure {
    failed(why, ErrorKind::NoRoom)
}

pub(crate) fn failed(why: String, kind: ErrorKind) -> Failure {
    Failure::with_kind(format!("check failed: {why}"), kind)
}
