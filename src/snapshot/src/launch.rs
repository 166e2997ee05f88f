//! How a server was started, for telling whether a snapshot is of the same command.

use gpuckpt_host::Target;
use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fmt, fs,
    os::unix::ffi::OsStrExt,
};

/// These do not end up in the server, or `gpuckpt run` sets them.
const NOT_SETTINGS: [&str; 6] =
    ["LAUNCHER", "API_KEY", "CRIU", "LIB", "SUSPEND_SIGNAL", "RESUME_SIGNAL"];
const PARTS: [&str; 3] = [
    "it is of another command",
    "its command was started in another folder",
    "its command had other values of CUDA_VISIBLE_DEVICES, of a GPUCKPT setting, or of a variable in --match-env",
];

/// The hashes of a command's words, of its folder and of the variables that count, with dots between.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch(pub String);

impl Launch {
    /// Where `gpuckpt run` leaves it. The library would take a name with its prefix for a misspelt setting.
    pub const VARIABLE: &str = "_GPUCKPT_LAUNCH";

    /// That of `words`, started from here. The `matched` variables count beside the usual ones.
    pub fn new(words: &[OsString], matched: &[String]) -> Self {
        let is_setting = |name: &str| {
            name.strip_prefix("GPUCKPT_").is_some_and(|it| !NOT_SETTINGS.contains(&it))
        };
        let counts = |name: &str| {
            name == "CUDA_VISIBLE_DEVICES"
                || is_setting(name)
                || matched.iter().any(|it| it == name)
        };
        let variables = BTreeMap::from_iter(
            env::vars_os().filter(|(name, _)| name.to_str().is_some_and(counts)),
        );
        let hashes = [
            hash(words.iter().map(|word| &**word)),
            hash([env::current_dir().unwrap_or_default().as_os_str()]),
            hash(variables.iter().flat_map(|(name, value)| [&**name, value])),
        ];
        Self(hashes.join("."))
    }

    /// That of a process which `gpuckpt run` has started. Its descendants inherit the variable.
    pub fn of(root: Target) -> Option<Self> {
        let variables = fs::read(root.path("environ")).ok()?;
        let variables = String::from_utf8_lossy(&variables);
        let value = |name: &str| {
            variables.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
        };
        let is_launcher = value("GPUCKPT_LAUNCHER")?.parse() == Ok(root.own_name().ok()?.1);
        value(Self::VARIABLE).filter(|_| is_launcher).map(|text| Self(text.into()))
    }

    /// How an `earlier` one differs, in words.
    pub(crate) fn difference(&self, earlier: &str) -> Option<&'static str> {
        let mut parts = self.0.split('.').zip(earlier.split('.')).zip(PARTS);
        parts.find(|((now, then), _)| now != then).map(|(_, difference)| difference)
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

fn hash<'a>(texts: impl IntoIterator<Item = &'a OsStr>) -> String {
    let mut hasher = blake3::Hasher::new();
    texts.into_iter().for_each(|text| _ = hasher.update(text.as_bytes()).update(&[0]));
    hasher.finalize().to_hex()[..16].into()
}
