//! Reads the command line's values as people type them.

use clap::builder::{OsStringValueParser, TypedValueParser};
use gpuckpt_protocol::units;
use gpuckpt_repo::{MAX_NAME, Place};
use gpuckpt_snapshot::Folder;
use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

#[derive(Clone)]
pub enum Source {
    Folder(PathBuf),
    Url(String),
}

/// Old and new GPUs.
#[derive(Clone)]
pub struct DeviceMap(pub Vec<[String; 2]>);

pub fn device_map(text: &str) -> Result<DeviceMap, String> {
    units::pairs(text).map(DeviceMap).map_err(|expected| format!("expected {expected}"))
}

pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(absolute)
}

/// The path goes to other processes, as text. A shell leaves `~` alone in `--to=~/images`.
fn absolute(text: OsString) -> Result<PathBuf, &'static str> {
    let text = text.to_str().ok_or("expected a path in UTF-8")?.trim_end_matches('\r');
    if text.contains("://") {
        return Err("expected a local path; `gpuckpt push` copies a snapshot to S3");
    }
    let in_home = text.strip_prefix("~/").zip(std::env::home_dir());
    let path = in_home.map_or(text.into(), |(rest, home)| home.join(rest));
    std::path::absolute(path).map(|path| path.components().collect()).or(Err("expected a path"))
}

pub fn url(text: &str) -> Result<String, &'static str> {
    let url = Some(units::unquote(text)).filter(|url| gpuckpt_objects::is_url(url));
    url.map(String::from).ok_or("expected s3://BUCKET/PREFIX")
}

pub fn source(text: OsString) -> Result<Source, &'static str> {
    match text.to_str().filter(|text| text.contains("://")) {
        Some(text) => url(text).map(Source::Url),
        None if text.to_str().is_some_and(|text| pid(text).is_ok())
            && !Path::new(&text).exists() =>
        {
            Err("expected a snapshot; `gpuckpt resume` brings a process back")
        }
        None => absolute(text).map(Source::Folder),
    }
}

pub fn place() -> impl TypedValueParser<Value = Place> {
    let is_url = |it: &&str| it.contains("://") || units::clean(it).starts_with("s3:");
    OsStringValueParser::new().try_map(move |text| match text.to_str().filter(is_url) {
        Some(text) => url(text).map(Place::Url).or(Err("expected a folder, or s3://BUCKET/PREFIX")),
        None if text.to_str().is_some_and(|it| units::clean(it) == "daemon") => Ok(Place::Daemon),
        None => absolute(text).map(Place::Folder),
    })
}

/// That of a repository's snapshots.
pub fn name(text: &str) -> Result<String, String> {
    let name = Some(units::unquote(text))
        .filter(|it| (1..=MAX_NAME).contains(&it.len()) && !it.contains(char::is_control));
    name.map(String::from).ok_or(format!("expected one line of 1 to {MAX_NAME} bytes"))
}

pub fn id(text: &str) -> Result<String, &'static str> {
    let id = Some(units::clean(text))
        .filter(|it| it.len() >= 4 && it.bytes().all(|digit| digit.is_ascii_hexdigit()));
    id.ok_or("expected at least 4 digits of an id that `gpuckpt repo list` shows")
}

pub fn count(text: &str) -> Result<usize, &'static str> {
    units::clean(text).parse().ok().filter(|&count| count > 0).ok_or("expected a number from 1 up")
}

pub fn variable_name(text: &str) -> Result<String, &'static str> {
    let name =
        Some(units::unquote(text)).filter(|it| !it.is_empty() && !it.contains(['=', '$', ' ']));
    name.map(String::from).ok_or("expected a variable's name, without its value")
}

/// The value stays as it is typed.
pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text
        .split_once('=')
        .filter(|(name, _)| !name.trim().is_empty())
        .ok_or("expected KEY=VALUE")?;
    Ok((name.trim().into(), value.trim_end_matches('\r').into()))
}

pub fn http_url(text: &str) -> Result<String, &'static str> {
    let text = units::unquote(text);
    let url = if text.contains("://") { text.into() } else { format!("http://{text}") };
    let is_http = url.parse::<axum::http::Uri>().is_ok_and(|it| {
        it.scheme_str() == Some("http") && it.host().is_some_and(|host| !host.is_empty())
    });
    is_http
        .then_some(url)
        .ok_or("expected a plain HTTP address, such as http://127.0.0.1:8000/health")
}

pub fn pid(text: &str) -> Result<u32, &'static str> {
    let pid = units::clean(text).parse().ok().filter(|pid| (1..=i32::MAX as u32).contains(pid));
    pid.ok_or_else(|| match Path::new(text).join(Folder::MANIFEST).exists() {
        true => "expected a process id; `gpuckpt restore` starts a snapshot",
        false => "expected a process id; `gpuckpt list` shows them",
    })
}

#[derive(Clone)]
pub struct Pids(pub Vec<u32>);

pub fn pids(text: &str) -> Result<Pids, &'static str> {
    units::unquote(text).split(',').map(pid).collect::<Result<_, _>>().map(Pids)
}

/// How many containers may have one GPU.
pub fn shares(text: &str) -> Result<u32, &'static str> {
    let shares = units::clean(text).parse().ok().filter(|count| (1..=1000).contains(count));
    shares.ok_or("expected a number from 1 to 1000")
}

/// A part of a CDI device's name.
pub fn cdi_name(text: &str) -> Result<String, &'static str> {
    let (name, is_edge) = (units::unquote(text), |it: char| it.is_ascii_alphanumeric());
    let is_name = name.len() <= 63
        && name.starts_with(is_edge)
        && name.ends_with(is_edge)
        && name.chars().all(|it| is_edge(it) || "-_.".contains(it));
    is_name
        .then(|| name.into())
        .ok_or("expected up to 63 letters and digits, with '-', '_' or '.' between them")
}

pub fn cdi_kind(text: &str) -> Result<String, &'static str> {
    let parts = units::unquote(text).split_once('/');
    let kind = parts.and_then(|(vendor, class)| {
        Some([cdi_name(vendor).ok()?, cdi_name(class).ok()?].join("/"))
    });
    kind.ok_or("expected VENDOR/CLASS, such as nvidia.com/gpu")
}

pub fn size(text: &str) -> Result<u64, String> {
    units::size(text).map_err(|expected| format!("expected {expected}"))
}

pub fn address(text: &str) -> Result<std::net::SocketAddr, String> {
    gpuckpt_serve::socket_address(text).map_err(|expected| format!("expected {expected}"))
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    units::duration(text).map_err(|expected| format!("expected {expected}"))
}
