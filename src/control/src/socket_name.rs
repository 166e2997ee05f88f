//! Finds a process's socket, and explains why there is none.

use gpuckpt_host::Target;
use rustix::process::geteuid;
use std::{fs, io, os::unix::fs::MetadataExt};

/// What to tell a user whose machine has no driver.
pub const NO_DRIVER: &str = "the NVIDIA driver (libcuda.so.1) was not found; \
    install it, or give the container a GPU (`docker run --gpus all`)";

/// Why a process cannot be reached, and what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Absence {
    /// The pid is wrong, or the process has ended.
    #[error("there is no such process; `gpuckpt list` shows the ones that can be suspended")]
    NoProcess,
    /// The caller is neither its user nor root.
    #[error("it belongs to another user; run the command as that user or as root")]
    OtherUser,
    /// The library is not loaded.
    #[error("it was started without libgpuckpt.so; restart it with `gpuckpt run -- COMMAND`")]
    NotPreloaded,
    /// The library is loaded and turned off.
    #[error("it runs with GPUCKPT_DISABLE; restart it without that variable")]
    Disabled,
    /// Its socket is out of reach.
    #[error(
        "it is in another network namespace; run the command there (`nsenter -t PID -n`), or run `gpuckpt daemon` and share its runtime folder"
    )]
    OtherNamespace,
    /// It has not called `cuInit`, or is a forked copy of a process that has.
    #[error("it has not started CUDA; try again once it uses the GPU, or see `gpuckpt list`")]
    NoCuda,
}

/// The abstract name that a process listens on.
pub fn socket_name(process: Target) -> io::Result<String> {
    process.own_name().map(|(namespace, pid)| name_of(namespace, pid))
}

/// The same for the calling process.
pub fn own_socket_name() -> io::Result<String> {
    Ok(name_of(fs::metadata("/proc/self/ns/pid")?.ino(), std::process::id()))
}

/// Containers that share a network namespace may use the same pids, so the name holds both.
fn name_of(pid_namespace: u64, pid: u32) -> String {
    format!("gpuckpt/{pid_namespace}/{pid}")
}

/// Why nothing listens.
pub(crate) fn absence(process: Target) -> Absence {
    match process.is_preloaded() {
        _ if !process.is_alive() => Absence::NoProcess,
        Err(_) if ![Some(0), process.user()].contains(&Some(geteuid().as_raw())) => {
            Absence::OtherUser
        }
        Err(_) if process.is_served() => Absence::OtherNamespace,
        Err(_) if process.has_context() => Absence::NotPreloaded,
        Err(_) => Absence::NoCuda,
        Ok(false) => Absence::NotPreloaded,
        Ok(true) if process.is_disabled() => Absence::Disabled,
        Ok(true) if !process.shares_network() => Absence::OtherNamespace,
        Ok(true) => Absence::NoCuda,
    }
}
