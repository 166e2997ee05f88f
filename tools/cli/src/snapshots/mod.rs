//! The commands that take, keep and restore snapshots.

pub mod arguments;
pub mod broker;
mod choice;
mod namespace;
pub mod push;
pub mod repo;
pub mod restore;
pub mod run;
pub mod take;
mod turns;

use crate::service;
use gpuckpt_host::locks;
use gpuckpt_protocol::{Failure, units::plain};
use std::{fmt::Display, path::Path};
use turns::carry_out;

/// One line for the user, on stderr.
fn say(line: impl Display) {
    let line = format!("gpuckpt: {}\n", plain(&line.to_string()));
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}

/// Comes before `path` is made for root alone, which may lie in the folder that is for every user.
fn spare_the_runtime_folder(path: &Path) {
    let runtime = service::runtime_folder().unwrap_or(locks::RUNTIME_FOLDER.into());
    locks::make_runtime_folder_above(path, &runtime);
}

/// Makes a failure that says what could not be done, with the error's causes.
fn cannot(what: impl Display) -> impl FnOnce(anyhow::Error) -> Failure {
    move |error| {
        // An outer error may have quoted an inner one already.
        let chain = error.chain().map(ToString::to_string);
        let joined = chain
            .reduce(|all, next| if all.contains(&next) { all } else { format!("{all}: {next}") });
        let reason =
            Vec::from_iter(joined.unwrap_or_default().split_whitespace().map(String::from));
        Failure::refusal(format!("cannot {what}: {}", reason.join(" ")))
    }
}
