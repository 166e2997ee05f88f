//! What becomes of a tree's TCP connections. CRIU either closes all or saves all.
//!
//! One to a client is closed, since the client will be gone. One between the server's own processes,
//! as `torch.distributed` has, must be saved.

use crate::links::descriptors;
use gpuckpt_host::Target;
use gpuckpt_protocol::{ErrorKind, Failure};
use std::{collections::BTreeSet, fs};

const ESTABLISHED: &str = "01";

/// Whether the connections are to be saved. Fails if there are some of each kind.
pub(crate) fn must_be_saved(root: Target, tree: &[Target]) -> Result<bool, Failure> {
    let open = BTreeSet::from_iter(descriptors(tree).map(|link| link.to.display().to_string()));
    let tables =
        ["net/tcp", "net/tcp6"].map(|file| fs::read_to_string(root.path(file)).unwrap_or_default());
    let ports = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let port = |end: &str| u16::from_str_radix(end.rsplit_once(':')?.1, 16).ok();
        let is_ours = open.contains(&format!("socket:[{}]", words.get(9)?));
        (is_ours && words[3] == ESTABLISHED).then(|| port(words[1]).zip(port(words[2])))?
    };
    let all = BTreeSet::from_iter(tables.iter().flat_map(|table| table.lines()).filter_map(ports));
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
