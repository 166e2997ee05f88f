//! What the commands that keep running have in common.

use gpuckpt_host::Target;
use gpuckpt_protocol::units;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{env, io, os::unix::process::CommandExt, path::PathBuf, process::Command};

pub fn runtime_folder() -> Result<PathBuf, String> {
    let value = env::var("GPUCKPT_RUNTIME_DIR").unwrap_or_default();
    match units::unquote(&value) {
        "" => Ok(gpuckpt_host::locks::RUNTIME_FOLDER.into()),
        folder if folder.starts_with('/') => Ok(folder.into()),
        _ => Err(format!("GPUCKPT_RUNTIME_DIR={value:?} is not an absolute path")),
    }
}

/// Starts the log, in a process whose own driver calls go straight to the driver.
pub fn become_a_service() -> Result<(), String> {
    // An image that sets LD_PRELOAD for everything would put the service behind the hooks.
    let own = Target(std::process::id());
    if own.is_preloaded().unwrap_or(false) && !own.is_disabled() {
        let mut again = Command::new(env::current_exe().unwrap_or_default());
        let error = again.args(env::args_os().skip(1)).env("GPUCKPT_DISABLE", "1").exec();
        return Err(format!("cannot start again with GPUCKPT_DISABLE=1: {error}"));
    }
    start_log();
    Ok(())
}

pub fn start_log() {
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).without_time();
    log.log_internal_errors(false).init();
}

/// The usual limit of 1024 descriptors is too low for a connection to each process or client.
pub fn allow_all_descriptors() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
