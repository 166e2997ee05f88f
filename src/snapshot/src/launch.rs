//! How a server was started, for telling whether a snapshot is of the same command.

use gpuckpt_host::Target;
use gpuckpt_protocol::units::is_service_link;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::{OsStr, OsString},
    fmt, fs,
    os::unix::ffi::OsStrExt,
    path::Path,
    str::FromStr,
};

/// These do not change what the server does, or `gpuckpt run` sets them.
const NOT_SETTINGS: [&str; 8] =
    ["LAUNCHER", "API_KEY", "CRIU", "LIB", "LOG", "NAME", "SUSPEND_SIGNAL", "RESUME_SIGNAL"];
/// A word of the command that ends so names a file that the server reads once, and closes.
const SCRIPTS: [&str; 5] = ["py", "sh", "toml", "yaml", "yml"];
const MAX_SCRIPT: u64 = 16 << 20;

/// Each part is a hash, since a word or a variable may be a secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    words: String,
    folder: String,
    /// Those that count, by name.
    variables: BTreeMap<String, String>,
    /// The contents of the scripts and configuration files that the words name.
    scripts: String,
}

/// How an earlier launch differs.
#[derive(Debug, PartialEq, Eq)]
pub enum Difference {
    /// In its words.
    Command,
    /// In its working folder.
    Folder,
    /// In this variable.
    Variable(String),
    /// Only in a script.
    Script,
}

impl Launch {
    /// Where `gpuckpt run` leaves it. The library would take a name with its prefix for a misspelt setting.
    pub const VARIABLE: &str = "_GPUCKPT_LAUNCH";

    /// That of `words`, started from here with these variables `added`. The `matched` ones count beside the usual.
    pub fn new(words: &[OsString], added: &[(String, String)], matched: &[String]) -> Self {
        let is_setting = |name: &str| {
            name.strip_prefix("GPUCKPT_")
                .is_some_and(|it| !NOT_SETTINGS.contains(&it) && !is_service_link(it))
        };
        let counts = |name: &str| {
            name == "CUDA_VISIBLE_DEVICES"
                || is_setting(name)
                || matched.iter().any(|it| it == name)
        };
        let inherited =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let all = inherited.chain(added.iter().map(|(name, value)| (name.clone(), value.into())));
        Self {
            words: hash(words.iter().map(|word| word.as_bytes())),
            folder: hash([env::current_dir().unwrap_or_default().as_os_str().as_bytes()]),
            variables: all
                .filter(|(name, _)| counts(name))
                .map(|(name, value)| (name, hash([value.as_bytes()])))
                .collect(),
            scripts: hash(
                BTreeSet::from_iter(words.iter().flat_map(|word| paths_in(word)))
                    .into_iter()
                    .filter_map(read_script),
            ),
        }
    }

    /// That of a process which `gpuckpt run` has started. Its descendants inherit the variable.
    pub fn of(root: Target) -> Option<Self> {
        let variables = fs::read(root.path("environ")).ok()?;
        let variables = String::from_utf8_lossy(&variables);
        let value = |name: &str| {
            variables.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
        };
        let is_launcher = value("GPUCKPT_LAUNCHER")?.parse() == Ok(root.own_name().ok()?.1);
        value(Self::VARIABLE).filter(|_| is_launcher)?.parse().ok()
    }

    pub(crate) fn difference(&self, earlier: &Self) -> Option<Difference> {
        let mut names = self.variables.keys().chain(earlier.variables.keys());
        let variable = names.find(|name| self.variables.get(*name) != earlier.variables.get(*name));
        if self.words != earlier.words {
            Some(Difference::Command)
        } else if self.folder != earlier.folder {
            Some(Difference::Folder)
        } else if let Some(name) = variable {
            Some(Difference::Variable(name.clone()))
        } else {
            (self.scripts != earlier.scripts).then_some(Difference::Script)
        }
    }

    /// What stays the same from one version of the scripts to the next.
    pub(crate) fn without_scripts(&self) -> Self {
        Self { scripts: String::new(), ..self.clone() }
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        serde_json::json!(self).fmt(out)
    }
}

impl FromStr for Launch {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_str(text)
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Command => write!(out, "it is of another command"),
            Self::Folder => write!(out, "its command was started in another folder"),
            Self::Variable(name) => write!(out, "its command had another value of {name}"),
            Self::Script => {
                write!(out, "a script or a configuration file that the command names has changed")
            }
        }
    }
}

/// What may name a file in a word, which may also be `--flag=FILE`, or a line for a shell.
fn paths_in(word: &OsStr) -> impl Iterator<Item = &Path> {
    let word = word.as_bytes();
    let parts = word.split(|byte| byte.is_ascii_whitespace() || b"'\";&|()<>".contains(byte));
    let quoted = word.split(|byte| b"'\"".contains(byte));
    let values = [word].into_iter().chain(parts).chain(quoted).flat_map(|part| {
        let starts = (1..part.len()).filter(|&start| part[start - 1] == b'=');
        [0].into_iter().chain(starts).map(move |start| &part[start..])
    });
    values.map(|value| Path::new(OsStr::from_bytes(value)))
}

fn read_script(path: &Path) -> Option<Vec<u8>> {
    let is_script = SCRIPTS.contains(&path.extension()?.to_str()?);
    let is_small = || fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() <= MAX_SCRIPT);
    (is_script && is_small()).then(|| fs::read(path).ok())?
}

fn hash(texts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hasher = blake3::Hasher::new();
    texts.into_iter().for_each(|text| _ = hasher.update(text.as_ref()).update(&[0]));
    hasher.finalize().to_hex()[..16].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_script_is_noticed_however_the_command_names_it() {
        let folder = tempfile::tempdir().unwrap();
        for (name, word) in [
            ("a.py", "{}"),
            ("lr=0.1.py", "{}"),
            ("lr=0.1.yaml", "--config={}"),
            ("my job.py", "{}"),
            ("a.py", "cd /; exec python3 {}; exit"),
            ("my job.py", "python3 '{}' --steps 9"),
        ] {
            let script = folder.path().join(name);
            let words = [word.replace("{}", script.to_str().unwrap()).into()];
            let [old, new] = ["old", "new"].map(|text| {
                fs::write(&script, text).unwrap();
                Launch::new(&words, &[], &[])
            });
            assert_eq!(new.difference(&old), Some(Difference::Script), "{word} with {name}");
        }
    }
}
