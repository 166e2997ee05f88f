//! How the threads that a command leaves behind give commands of their own.

use gpuckpt_protocol::{Failure, Request, Status};

/// Carries out commands for a thread of ours.
pub trait Commander: Sync {
    /// Carries out `request` on this process.
    fn on_itself(&self, request: &Request) -> Result<Status, Failure>;

    /// Carries out a command of the process's own accord. `None` if it is no longer `wanted` once no
    /// other command holds the process.
    fn unasked(
        &self,
        request: &Request,
        pids: &[u32],
        wanted: &dyn Fn() -> bool,
    ) -> Option<Result<(), Failure>>;
}
