//! The checks of a container's set-up.

use super::{Finding, Level};
use crate::{containers::hook::PRELOAD_FILE, service};
use gpuckpt_control::daemon::Channel;
use gpuckpt_host::Target;
use gpuckpt_protocol::broker::{Answer, Ask};
use gpuckpt_snapshot::Broker;
use std::{env, fs, path::Path};

const BY_CDI: &str = "start the container with the CDI device of `gpuckpt cdi`";

/// Whether CDI has brought this command, or a runtime has left its mark.
pub fn is_in_one() -> bool {
    let has_variable =
        [crate::containers::cdi::PYTHON_VARIABLE, "KUBERNETES_SERVICE_HOST", "container"]
            .iter()
            .any(|name| env::var_os(name).is_some());
    has_variable || ["/.dockerenv", "/run/.containerenv"].iter().any(|it| Path::new(it).exists())
}

pub fn examine() -> Vec<Finding> {
    let folder = service::runtime_folder().unwrap_or_default();
    let is_preloaded = Target(std::process::id()).is_preloaded().unwrap_or(false);
    let is_listed = fs::read_to_string(PRELOAD_FILE).is_ok_and(|it| it.contains("libgpuckpt"));
    let preload = match (is_preloaded, is_listed) {
        (true, true) => Ok(format!("every program has the library, by {PRELOAD_FILE}")),
        (true, false) => Ok("programs have the library, by LD_PRELOAD".into()),
        (false, _) => {
            Err(format!("programs do not get the library; {BY_CDI}, or them with `gpuckpt run`"))
        }
    };
    let daemon = Channel::dial(&folder).map(|_| format!("answers in {}", folder.display())).map_err(|_| {
        format!("none answers in {folder:?}, so the container cannot share its GPU; run `gpuckpt daemon` as root on the host, and {BY_CDI}")
    });
    let scope = || match Broker::dial(&folder)?.ask(&Ask::Scope, None)? {
        Answer::Scope(scope) => Ok(format!("the daemon takes them, in the scope {scope}")),
        _ => Err(gpuckpt_protocol::Failure::refusal("the daemon's answer is of the wrong kind")),
    };
    let snapshots = daemon
        .is_ok()
        .then(|| Finding::of("snapshots", scope().map_err(|it| it.to_string()), Level::Note));
    let always =
        [Finding::of("preload", preload, Level::Note), Finding::of("daemon", daemon, Level::Note)];
    always.into_iter().chain(snapshots).collect()
}
