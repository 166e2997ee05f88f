//! `--launch-job`, of NVIDIA's tool from driver 590 on. Only that tool knows the job file's format.

use std::{env, os::unix::process::CommandExt, path::Path, process::Command};

/// Becomes NVIDIA's tool if the command line starts with that flag, and otherwise returns.
pub fn pass_on_if_asked() -> Result<(), String> {
    if !env::args_os().nth(1).is_some_and(|flag| flag == "--launch-job" || flag == "-j") {
        return Ok(());
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let mut tools = env::split_paths(&path).map(|folder| folder.join("cuda-checkpoint"));
    let stock = tools.find(|tool| tool.canonicalize().is_ok_and(|tool| !is_a_drop_in(&tool))).ok_or(
        "--launch-job needs NVIDIA's cuda-checkpoint on the PATH too; under gpuckpt, processes that \
         share GPU memory need no job, so `gpuckpt run` can take its place",
    )?;
    Err(format!(
        "cannot run {stock:?}: {}",
        Command::new(&stock).args(env::args_os().skip(1)).exec()
    ))
}

/// This program, or that of another installation.
fn is_a_drop_in(tool: &Path) -> bool {
    env::current_exe().is_ok_and(|own| own == tool)
        || tool.ends_with("dropin/cuda-checkpoint")
        || tool.ends_with(env!("CARGO_BIN_NAME"))
}
