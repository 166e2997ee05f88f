//! Reads `models.toml`. Each refusal names its line.

use gpuckpt_protocol::{Sharing, daemon::MAX_NAME, units};
use serde::{Deserialize, Deserializer, de::Error};
use std::{
    collections::BTreeMap,
    net::{SocketAddr, ToSocketAddrs},
    ops::Range,
    time::Duration,
};
use toml::Spanned;

/// What stands for a server's port in its command and its variables.
pub(crate) const PORT: &str = "{port}";

/// The whole file.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    #[serde(deserialize_with = "address")]
    pub(crate) listen: SocketAddr,
    /// What clients must send as their bearer token.
    #[serde(deserialize_with = "key")]
    pub api_key: Option<String>,
    #[serde(deserialize_with = "size")]
    pub(crate) max_body: usize,
    /// How many requests may wait for each model.
    #[serde(deserialize_with = "queue")]
    pub(crate) queue: usize,
    /// How long requests may go on once their model is to leave.
    #[serde(deserialize_with = "duration")]
    pub(crate) drain: Duration,
    pub(crate) daemon: Daemon,
    /// Where the servers' snapshots are.
    #[serde(deserialize_with = "place")]
    pub(crate) repo: Option<String>,
    #[serde(deserialize_with = "place")]
    pub(crate) cache: Option<String>,
    #[serde(rename = "models")]
    tables: BTreeMap<Spanned<String>, Model>,
    /// In the file's order.
    #[serde(skip)]
    pub(crate) models: Vec<Model>,
}

impl Default for Config {
    fn default() -> Self {
        let (api_key, daemon, repo, cache, tables, models) = Default::default();
        let (listen, drain) = (([127, 0, 0, 1], 8000).into(), Duration::from_secs(30));
        Self {
            listen,
            api_key,
            max_body: 32 << 20,
            queue: 1024,
            drain,
            daemon,
            repo,
            cache,
            tables,
            models,
        }
    }
}

/// The flags of a daemon that `serve` starts.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Daemon {
    #[serde(deserialize_with = "duration")]
    pub turn: Option<Duration>,
    #[serde(deserialize_with = "size")]
    pub host_budget: Option<usize>,
    #[serde(deserialize_with = "address")]
    pub metrics: Option<SocketAddr>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Model {
    #[serde(skip)]
    pub name: String,
    /// The line of its table.
    #[serde(skip)]
    pub line: usize,
    #[serde(deserialize_with = "words")]
    pub command: Vec<String>,
    #[serde(deserialize_with = "path")]
    pub ready: String,
    #[serde(deserialize_with = "variables")]
    pub env: BTreeMap<String, String>,
    pub gpus: Gpus,
    #[serde(deserialize_with = "priority")]
    pub priority: u32,
    pub discard: bool,
    pub snapshot: bool,
    #[serde(deserialize_with = "duration")]
    pub start_timeout: Duration,
}

impl Default for Model {
    fn default() -> Self {
        let (name, line, command, env, priority) = Default::default();
        let (ready, gpus, start_timeout) =
            ("/health".into(), Gpus::Count(1), Duration::from_secs(1200));
        Self {
            name,
            line,
            command,
            ready,
            env,
            gpus,
            priority,
            discard: true,
            snapshot: true,
            start_timeout,
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "expected a number of GPUs, or their indices such as [0, 1]")]
pub(crate) enum Gpus {
    Count(usize),
    Indices(Vec<usize>),
}

impl Config {
    /// Reads the file's text.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        let line_of = |span: Range<usize>| {
            1 + text.bytes().take(span.start).filter(|&it| it == b'\n').count()
        };
        let mut config: Self = toml::from_str(text).map_err(|error| {
            let line = error.span().map_or(1, line_of);
            let written = text.lines().nth(line - 1).unwrap_or_default().trim_start();
            let is_dotted = written.starts_with("[models.") && written.matches('.').count() > 1;
            let hint = if is_dotted {
                "; quote a name that has a dot, as in [models.\"llama-3.1\"]"
            } else {
                ""
            };
            format!("line {line}: {}{hint}", error.message())
        })?;
        for (name, model) in std::mem::take(&mut config.tables) {
            let model = Model { line: line_of(name.span()), name: name.into_inner(), ..model };
            model.check().map_err(|why| model.complain(why))?;
            config.models.push(model);
        }
        config.models.sort_by_key(|model| model.line);
        if config.models.is_empty() {
            return Err(
                "it has no model; add a table such as [models.llama] with a `command`".into()
            );
        }
        Ok(config)
    }
}

impl Model {
    pub fn complain(&self, why: &str) -> String {
        format!("line {}: model {:?} {why}", self.line, self.name)
    }

    fn check(&self) -> Result<(), &'static str> {
        if self.name.is_empty()
            || self.name.len() > MAX_NAME
            || self.name.contains(char::is_control)
        {
            Err("needs a name of 1 to 256 bytes, without control characters")
        } else if self.command.is_empty() {
            Err("has no `command`")
        } else if !self.command.iter().chain(self.env.values()).any(|word| word.contains(PORT)) {
            Err(
                "needs \"{port}\" in its `command` or its `env`, where the port that it is to listen on goes",
            )
        } else if matches!(&self.gpus, Gpus::Indices(all) if all.is_empty())
            || matches!(self.gpus, Gpus::Count(0))
        {
            Err("needs at least one of `gpus`")
        } else {
            Ok(())
        }
    }
}

/// A value that people write with quotes or without.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a text or a number")]
enum Scalar {
    Text(String),
    Integer(i64),
    Float(f64),
    Switch(bool),
}

impl From<Scalar> for String {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Text(text) => text,
            Scalar::Integer(number) => number.to_string(),
            Scalar::Float(number) => number.to_string(),
            Scalar::Switch(is_on) => u8::from(is_on).to_string(),
        }
    }
}

fn read<'a, D: Deserializer<'a>, T, U: From<T>>(
    from: D,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<U, D::Error> {
    let text = String::from(Scalar::deserialize(from)?);
    parse(&text).map(U::from).map_err(|expected| D::Error::custom(format!("expected {expected}")))
}

fn duration<'a, D: Deserializer<'a>, T: From<Duration>>(from: D) -> Result<T, D::Error> {
    read(from, units::duration)
}

fn size<'a, D: Deserializer<'a>, T: From<usize>>(from: D) -> Result<T, D::Error> {
    read(from, |text| units::size(text).map(|bytes| bytes as usize))
}

fn address<'a, D: Deserializer<'a>, T: From<SocketAddr>>(from: D) -> Result<T, D::Error> {
    read(from, socket_address)
}

/// `HOST:PORT`, or a port on the loopback interface.
pub fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = units::unquote(text).trim_start_matches("http://").trim_end_matches('/');
    let on_loopback =
        text.trim_start_matches(':').parse().ok().map(|port: u16| ([127, 0, 0, 1], port).into());
    let found = on_loopback.or_else(|| text.to_socket_addrs().ok()?.min());
    found.ok_or("an address such as 127.0.0.1:8000")
}

fn key<'a, D: Deserializer<'a>>(from: D) -> Result<Option<String>, D::Error> {
    read(from, |text| {
        Some(text.trim().to_owned()).filter(|key| !key.is_empty()).ok_or("a key that is not empty")
    })
}

fn place<'a, D: Deserializer<'a>>(from: D) -> Result<Option<String>, D::Error> {
    read(from, |text| {
        let is_place = |it: &&str| {
            !it.is_empty() && (!it.contains("://") || it.to_lowercase().starts_with("s3://"))
        };
        Some(text.trim())
            .filter(is_place)
            .map(String::from)
            .ok_or("a folder, or for `repo` also s3://BUCKET/PREFIX")
    })
}

fn queue<'a, D: Deserializer<'a>>(from: D) -> Result<usize, D::Error> {
    read(from, |text| {
        text.parse().ok().filter(|count: &usize| *count > 0).ok_or("a number from 1 up")
    })
}

fn priority<'a, D: Deserializer<'a>>(from: D) -> Result<u32, D::Error> {
    read(from, |text| {
        text.parse()
            .ok()
            .filter(|it: &u32| *it <= Sharing::MAX_PRIORITY)
            .ok_or("a number from 0 to 9")
    })
}

fn path<'a, D: Deserializer<'a>>(from: D) -> Result<String, D::Error> {
    read(from, |text| {
        let path = format!("/{}", text.trim().trim_start_matches('/'));
        let is_valid = !text.contains("://") && path.parse::<axum::http::Uri>().is_ok();
        is_valid.then_some(path).ok_or("a path such as \"/health\"")
    })
}

fn words<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<String>, D::Error> {
    let expected = r#"expected a list of words, such as ["vllm", "serve", "MODEL", "--port", "{port}"]; no shell reads it"#;
    let words = Vec::<Scalar>::deserialize(from).map_err(|_| D::Error::custom(expected))?;
    Ok(words.into_iter().map(String::from).collect())
}

fn variables<'a, D: Deserializer<'a>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let variables = BTreeMap::<String, Scalar>::deserialize(from)?;
    Ok(variables.into_iter().map(|(name, value)| (name, value.into())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: &str = "[models.b]\ncommand = ['x', '{port}']\n";

    #[test]
    fn a_file_from_windows_with_loose_values_is_read() {
        let text = "\u{feff}listen = 9000\r\ndrain = 2.5\r\nmax_body = '1 mb'\r\n[daemon]\r\nturn = '2 min'\r\n\
            [models.z]\r\ncommand = ['x', 8]\r\nready = 'up'\r\nenv = { P = '{port}', N = 3, ON = true }\r\n\
            [models.'a.1']\r\ncommand = ['{port}']\r\n";
        let config = Config::parse(text).unwrap();
        assert_eq!(config.listen.to_string(), "127.0.0.1:9000");
        assert_eq!((config.drain.as_millis(), config.max_body), (2500, 1 << 20));
        assert_eq!(config.daemon.turn, Some(Duration::from_secs(120)));
        let [z, a] = &config.models[..] else { panic!("{config:?}") };
        assert_eq!(
            (&*z.name, &*z.ready, &*z.command[1], &*z.env["N"], &*z.env["ON"]),
            ("z", "/up", "8", "3", "1")
        );
        assert_eq!((&*a.name, &*a.ready, a.discard), ("a.1", "/health", true));
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        for (text, cause) in [
            (format!("\nlisten = 'nowhere'\n{MODEL}"), "line 2: expected an address"),
            (format!("lisen = 1\n{MODEL}"), "line 1: unknown field `lisen`"),
            (format!("queue = 0\n{MODEL}"), "line 1: expected a number from 1 up"),
            (format!("api_key = ' '\n{MODEL}"), "line 1: expected a key"),
            (format!("{MODEL}priority = 10\n"), "line 3: expected a number from 0 to 9"),
            (format!("{MODEL}gpus = 'all'\n"), "line 3: expected a number of GPUs"),
            (format!("{MODEL}gpus = []\n"), "line 1: model \"b\" needs at least one"),
            (format!("{MODEL}ready = 'http://x/y'\n"), "line 3: expected a path"),
            (format!("{MODEL}{MODEL}"), "line 3: duplicate key"),
            (format!("{MODEL}[models.c]\n"), "line 3: model \"c\" has no `command`"),
            ("[models.a]\ncommand = 'x --port {port}'".into(), "line 2: expected a list of words"),
            ("[models.a]\ncommand = ['x']".into(), "line 1: model \"a\" needs \"{port}\""),
            ("[models.a]\ncommand = [\u{201c}x\u{201d}]".into(), "line 2: "),
            ("\n[models.llama-3.1]\ncommand = ['x']".into(), "quote a name that has a dot"),
            (String::new(), "it has no model"),
        ] {
            let complaint = Config::parse(&text).unwrap_err();
            assert!(complaint.contains(cause), "{text}: {complaint}");
        }
    }
}
