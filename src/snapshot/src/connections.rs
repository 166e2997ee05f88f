//! What becomes of a tree's TCP connections. CRIU either closes all or saves all.
//!
//! One to a client is closed, since the client will be gone. One between the server's own processes,
//! as `torch.distributed` has, must be saved.

use crate::links::descriptors;
use gpuckpt_host::{Target, tcp};
use gpuckpt_protocol::{ErrorKind, Failure};
use std::collections::BTreeSet;

/// Whether the connections are to be saved. Fails if there are some of each kind.
pub(crate) fn must_be_saved(root: Target, tree: &[Target]) -> Result<bool, Failure> {
    let open = BTreeSet::from_iter(descriptors(tree).map(|link| link.to.display().to_string()));
    let is_ours =
        |it: &tcp::Entry| it.is_established() && open.contains(&format!("socket:[{}]", it.inode));
    let ours = tcp::entries(&root.path("net")).into_iter().filter(is_ours);
    let all = BTreeSet::from_iter(ours.map(|it| (it.port, it.peer_port)));
    let (inner, outer): (Vec<_>, Vec<_>) =
        all.iter().partition(|&&(own, other)| all.contains(&(other, own)));
    match outer.first().filter(|_| !inner.is_empty()) {
        None => Ok(!inner.is_empty()),
        Some((own, other)) => Err(Failure::with_kind(
            format!(
                "CRIU cannot save this server: its processes are connected to each other by TCP, \
                 and its port {own} is also connected to port {other} of something else \
                 (have that connection closed first)"
            ),
            ErrorKind::NotSupported,
        )),
    }
}
