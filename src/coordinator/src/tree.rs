//! Which processes a command is for.

use gpuckpt_control::{Absence, Client, ClientError};
use gpuckpt_host::Target;
use gpuckpt_protocol::Status;
use std::collections::BTreeSet;

/// Which processes a list of pids stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Those processes.
    Listed,
    /// Those, and all of their descendants.
    Trees,
}

/// The states of the chosen processes that use CUDA, in pid order. There is at least one.
///
/// A process that uses a GPU and cannot be reached is an error, since it would be left behind.
pub fn choose(pids: &[u32], choice: Choice) -> Result<Vec<Status>, (u32, ClientError)> {
    let listed: BTreeSet<_> = pids.iter().map(|&pid| Target(pid).process()).collect();
    let all =
        if choice == Choice::Trees { Target::with_descendants(&listed) } else { listed.clone() };
    let (mut statuses, mut skipped) = (Vec::new(), None);
    for target in all {
        let is_listed = listed.contains(&target);
        match Client::new(target.0).status() {
            Ok(status) => statuses.push(status),
            Err(ClientError::Absent(absence)) if is_harmless(absence, target, is_listed) => {
                skipped = skipped.or(is_listed.then_some((target.0, absence)));
            }
            Err(error) => return Err((target.0, error)),
        }
    }
    match skipped {
        Some((pid, absence)) if statuses.is_empty() => Err((pid, absence.into())),
        _ => Ok(statuses),
    }
}

fn is_harmless(absence: Absence, target: Target, is_listed: bool) -> bool {
    match absence {
        Absence::NoCuda => true,
        Absence::NoProcess => !is_listed,
        Absence::OtherUser
        | Absence::NotPreloaded
        | Absence::Disabled
        | Absence::OtherNamespace => !target.has_context(),
    }
}
