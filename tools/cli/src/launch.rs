//! `gpuckpt run`: becomes the program, with the library preloaded.

use crate::{installation, snapshots::arguments::RunArguments};
use gpuckpt_control::NO_DRIVER;
use gpuckpt_protocol::units;
use gpuckpt_snapshot::Launch;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch};
use std::{env, ffi::OsStr, os::unix::process::CommandExt, path::Path, process::Command};

/// Returns only if the program could not be started, with the reason.
pub fn exec(arguments: &RunArguments) -> String {
    let RunArguments { command: words, no_io_uring, own_session, replica, .. } = arguments;
    if *own_session {
        let _ = rustix::process::setsid();
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(replica.env.iter().cloned());
    // With `own_session`, the `gpuckpt run --repo` above has set it.
    if !*own_session {
        command.env(Launch::VARIABLE, Launch::new(words, &replica.env, &[]).to_string());
    }
    if let Err(reason) = installation::library().and_then(|library| preload(&mut command, &library))
    {
        return reason;
    }
    // Setting these puts the handlers in from the start, so that an early signal kills nothing.
    for (name, signal) in [("GPUCKPT_SUSPEND_SIGNAL", "USR1"), ("GPUCKPT_RESUME_SIGNAL", "USR2")] {
        if units::clean(&env::var(name).unwrap_or_default()).is_empty() {
            command.env(name, signal);
        }
    }
    command.env("GPUCKPT_LAUNCHER", std::process::id().to_string());
    // The program may be a script that sets up the driver's path, so it is started anyway.
    if !has_driver() {
        eprintln!("gpuckpt: {NO_DRIVER}");
    }
    if let Some(Err(error)) = no_io_uring.then(refuse_io_uring) {
        return format!(
            "cannot turn io_uring off: {error}; set the sysctl kernel.io_uring_disabled=2"
        );
    }
    format!("cannot run {:?}: {}", words[0], command.exec())
}

/// Makes the kernel look like one without io_uring, for which programs have a way round.
fn refuse_io_uring() -> Result<(), seccompiler::Error> {
    let (calls, missing) = ([(libc::SYS_io_uring_setup, Vec::new())], libc::ENOSYS.cast_unsigned());
    let filter = SeccompFilter::new(
        calls.into(),
        SeccompAction::Allow,
        SeccompAction::Errno(missing),
        TargetArch::x86_64,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

/// Whether the loader finds the driver from here.
pub fn has_driver() -> bool {
    // SAFETY: the driver's initialisers have no preconditions, and it is never unloaded.
    unsafe { libloading::Library::new("libcuda.so.1") }.map(std::mem::forget).is_ok()
}

/// The value for `LD_PRELOAD`.
pub fn library_path() -> Result<String, String> {
    let library = installation::library()?;
    let text = library.to_str().filter(|text| !text.contains([' ', ':', ';']));
    text.map(String::from).ok_or(format!(
        "LD_PRELOAD cannot take {library:?}; install to a path without spaces or colons, or use `gpuckpt run`"
    ))
}

/// The library goes last, so that other interposers wrap it.
fn preload(command: &mut Command, library: &Path) -> Result<(), String> {
    let mut append = |name: &str, entry: &OsStr| {
        let before = env::var_os(name).filter(|list| !list.is_empty());
        command.env(
            name,
            before.into_iter().chain([entry.into()]).collect::<Vec<_>>().join(OsStr::new(":")),
        );
    };
    let text = library.to_string_lossy();
    match (library.parent(), library.file_name()) {
        _ if text.contains([':', ';']) => {
            return Err(format!("the loader cannot take a path with ':' or ';'; move {library:?}"));
        }
        // LD_PRELOAD splits at spaces, and the search path does not.
        (Some(folder), Some(name)) if text.contains(' ') => {
            append("LD_LIBRARY_PATH", folder.as_os_str());
            append("LD_PRELOAD", name);
        }
        _ => append("LD_PRELOAD", library.as_os_str()),
    }
    Ok(())
}
