//! What CRIU is known to reject, with the remedy for each.

use crate::links::links;
use gpuckpt_host::Target;
use gpuckpt_protocol::{ErrorKind, Failure};
use std::fs;

/// What a process has open or mapped.
fn held(process: Target) -> Vec<String> {
    let open = links(process, "fd").map(|link| link.to.display().to_string());
    let maps =
        String::from_utf8_lossy(&fs::read(process.path("maps")).unwrap_or_default()).into_owned();
    open.chain(maps.lines().filter_map(|line| line.split_whitespace().nth(5).map(String::from)))
        .collect()
}

/// One of the GPU's device files that it has open or mapped.
pub(crate) fn gpu_file(process: Target) -> Option<String> {
    held(process).into_iter().find(|file| file.starts_with("/dev/nvidia"))
}

/// Whether its session began outside its pid namespace, where the kernel shows the leader as 0.
fn has_foreign_session(process: Target) -> bool {
    process.sessions().last() == Some(&0)
}

/// Lists every obstacle in the `tree`. The processes that are `to_be_freed` may still hold the GPU.
pub(crate) fn check(tree: &[Target], to_be_freed: &[u32]) -> Result<(), Failure> {
    let mut found = Vec::new();
    for &process in tree {
        let pid = process.0;
        if held(process).iter().any(|file| file == "anon_inode:[io_uring]") {
            found.push(format!(
                "process {pid} has an io_uring, as uvloop and Node.js make \
                 (start it with `gpuckpt run --no-io-uring`)"
            ));
        }
        if let Some(file) = gpu_file(process).filter(|_| !to_be_freed.contains(&pid)) {
            found.push(format!(
                "process {pid} holds {file}, which the driver does not close (if it was forked \
                 after CUDA or NVML had started, have the server spawn it; otherwise have it close the file)"
            ));
        }
    }
    if let Some(Target(pid)) = tree.iter().find(|&&process| has_foreign_session(process)) {
        found.push(format!(
            "the session of process {pid} began outside its pid namespace, as under nsenter or \
             unshare (start it with `setsid`, and redirect its standard streams in there)"
        ));
    }
    match found.is_empty() {
        true => Ok(()),
        false => Err(Failure::with_kind(
            format!("CRIU cannot save this server: {}", found.join("; ")),
            ErrorKind::NotSupported,
        )),
    }
}
