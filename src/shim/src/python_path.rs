//! Lets an unchanged image's Python find the engines' plugins, which `gpuckpt cdi` has mounted.

use std::{env, iter};

/// Names their folder. The CDI spec could only replace the image's own `PYTHONPATH`.
const FOLDER: &str = "_GPUCKPT_PYTHON";

/// Puts that folder last, unless it is there. This must run at load, before Python reads its variables.
pub fn extend() {
    let Some(ours) = env::var_os(FOLDER).filter(|it| !it.is_empty()) else { return };
    let before = env::var_os("PYTHONPATH").filter(|it| !it.is_empty());
    let before = Vec::from_iter(before.iter().flat_map(env::split_paths));
    if !before.iter().any(|it| *it == ours)
        && let Ok(all) = env::join_paths(before.into_iter().chain(iter::once(ours.into())))
    {
        // SAFETY: a preloaded library starts before the program has other threads.
        unsafe { env::set_var("PYTHONPATH", all) };
    }
}
