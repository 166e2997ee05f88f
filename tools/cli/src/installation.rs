//! Finds the files that come with the command.

use gpuckpt_protocol::units;
use std::{
    env,
    path::{Path, PathBuf},
};

const SHIM: &str = "libgpuckpt.so";

pub fn library() -> Result<PathBuf, String> {
    if let Some(path) = env::var_os("GPUCKPT_LIB").filter(|path| !path.is_empty()) {
        let tidied = path.to_str().map(|path| units::unquote(path).into());
        let found = [Some(path.clone()), tidied]
            .into_iter()
            .flatten()
            .find_map(|path| existing(path.into()));
        return found
            .ok_or(format!("GPUCKPT_LIB={path:?} is not a file; set it to the path of {SHIM}"));
    }
    find(SHIM).map_err(|why| format!("{why}; set GPUCKPT_LIB to its path"))
}

/// The plugin that confines CRIU to a container.
pub fn criu_plugin() -> Result<PathBuf, String> {
    find(gpuckpt_snapshot::container::PLUGIN)
}

/// The folder that holds the Python package for containers, with its entry points.
pub fn python_packages() -> Result<PathBuf, String> {
    let file = find("python/gpuckpt.dist-info/entry_points.txt")?;
    Ok(file.ancestors().nth(2).unwrap_or(&file).into())
}

/// The folder of the simulated driver.
pub fn simulated_driver() -> Result<PathBuf, String> {
    find("sim/nvidia-smi").map(|file| file.with_file_name(""))
}

/// A build has the file beside the command, and an installation in one of the other folders.
fn find(name: &str) -> Result<PathBuf, String> {
    let executable = env::current_exe().unwrap_or_default();
    let folder = executable.parent().unwrap_or(Path::new("/"));
    let mut places = [".", "../libexec/gpuckpt", "../lib"].into_iter();
    let found = places.find_map(|place| existing(folder.join(place).join(name)));
    found.ok_or(format!("{name} is neither in {folder:?} nor in ../libexec/gpuckpt or ../lib"))
}

fn existing(path: PathBuf) -> Option<PathBuf> {
    path.canonicalize().ok().filter(|path| path.is_file())
}
