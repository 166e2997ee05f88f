//! `libcriu_confine.so`: a plugin with which the daemon confines CRIU to a container.
//!
//! CRIU must have the container's files as its root, and must not load any code from them. So it starts from
//! the daemon's files, and enters the container only when it loads its plugins.
//!
//! ```text
//! init      join the container's cgroups and namespaces > take its user > keep few other capabilities
//! restored  wait for the fill of host memory > give each process the container's limits
//! fini      give up the last capabilities > stay as the parent of the restored tree
//! ```

mod entry;
mod mounts;
mod parent;

pub use mounts::set_attributes;

use nix::unistd::Uid;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use std::{
    env,
    ffi::c_int,
    io::{self, PipeWriter, Read},
    os::{fd::RawFd, unix::net::UnixStream},
    panic::catch_unwind,
    sync::OnceLock,
};

/// The plugin's file.
pub const FILE: &str = "libcriu_confine.so";

/// What the plugin is to do. Each descriptor is one that CRIU has inherited.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    /// The `cgroup.procs` files of the container's cgroups.
    pub cgroups: Vec<RawFd>,
    /// Its namespaces, except for that of its pids, in which CRIU starts.
    pub namespaces: Vec<RawFd>,
    /// Its root folder.
    pub root: RawFd,
    /// CRIU's working folder.
    pub work: RawFd,
    /// What CRIU takes on.
    pub credentials: Credentials,
    /// `None` for a dump.
    pub restore: Option<RestoreTerms>,
}

/// Those of the process that has asked the daemon.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    /// Its user.
    pub user: u32,
    /// Its group.
    pub group: u32,
    /// Its other groups, in order.
    pub groups: Vec<u32>,
    /// The bits of its permitted capabilities.
    pub permitted: u64,
    /// Those of its bounding set.
    pub bounding: u64,
    /// Its hard limits, by their resources' numbers.
    pub limits: Vec<u64>,
    /// How soon the kernel kills it for memory.
    pub oom_score_adj: i32,
}

/// What only a restore needs.
#[derive(Serialize, Deserialize)]
pub struct RestoreTerms {
    /// The pid of the tree's root.
    pub root: i32,
    /// The highest id among the tree's threads.
    pub last_id: u32,
    /// `/proc/sys/kernel/ns_last_pid`, which is read-only in a container. It acts on the writer's namespace.
    pub last_pid_file: RawFd,
    /// The socket in the working folder that gives a byte once the host memory is filled.
    pub filled: Option<String>,
    /// Gets the root's exit code, as one byte.
    pub ending: RawFd,
}

impl Terms {
    /// The variable that holds them, as JSON.
    pub const VARIABLE: &str = "CRTOOLS_GPUCKPT_TERMS";
}

/// The terms, and for a restore the pipe that reports its success.
static STATE: OnceLock<(Terms, Option<PipeWriter>)> = OnceLock::new();
/// Whether the restored tree is whole, and CRIU has the user that it needs to set its limits.
static MAY_RUN: OnceLock<bool> = OnceLock::new();

fn start() -> io::Result<()> {
    let terms: Terms = serde_json::from_str(&env::var(Terms::VARIABLE).unwrap_or_default())?;
    entry::enter(&terms)?;
    let report = terms.restore.as_ref().map(|_| parent::fork_off()).transpose()?;
    terms.restore.iter().for_each(entry::skip_ids);
    let real_user = if terms.restore.is_some() { 0 } else { terms.credentials.user };
    entry::take_on(&terms.credentials, real_user)?;
    let _ = STATE.set((terms, report));
    Ok(())
}

/// CRIU calls this before it touches a process. It gives up unless the result is 0.
#[unsafe(no_mangle)]
extern "C" fn cr_plugin_init() -> c_int {
    let started = catch_unwind(start).unwrap_or(Err(io::Error::other("it has panicked")));
    started.inspect_err(|error| eprintln!("cannot enter the container: {error}")).map_or(-1, |()| 0)
}

/// CRIU calls this for each restored process, before any of them runs. It ignores the result.
#[unsafe(no_mangle)]
extern "C" fn cr_plugin_resume_devices_late(pid: c_int) -> c_int {
    let (Some((terms, _)), Some(pid)) = (STATE.get(), Pid::from_raw(pid.max(0))) else { return 0 };
    let wait = |socket| UnixStream::connect(socket)?.read_exact(&mut [0]);
    let socket = terms.restore.as_ref().and_then(|it| it.filled.as_ref());
    let user = Uid::from_raw(terms.credentials.user);
    let prepare = || socket.map_or(Ok(()), wait).and_then(|()| entry::set_users(user, user));
    if *MAY_RUN.get_or_init(|| prepare().is_ok()) {
        entry::limit(pid, &terms.credentials);
    } else {
        let _ = kill_process(pid, Signal::KILL);
    }
    0
}

/// CRIU calls this last, with the result of its work. After a restore that has succeeded, it does not return.
#[unsafe(no_mangle)]
extern "C" fn cr_plugin_fini(_stage: c_int, result: c_int) {
    if let Some((Terms { restore: Some(restore), .. }, Some(report))) = STATE.get()
        && result == 0
    {
        let is_whole = MAY_RUN.get() == Some(&true);
        let stayed = is_whole && parent::stay(restore, report).is_ok();
        parent::exit((!stayed).into());
    }
}
