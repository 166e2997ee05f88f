//! Reads the command line's values as people type them.

use clap::builder::{OsStringValueParser, TypedValueParser};
use gpuckpt_protocol::units;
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

pub fn size(text: &str) -> Result<u64, String> {
    units::size(text).map_err(|expected| format!("expected {expected}"))
}

pub fn address(text: &str) -> Result<std::net::SocketAddr, String> {
    gpuckpt_serve::socket_address(text).map_err(|expected| format!("expected {expected}"))
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    units::duration(text).map_err(|expected| format!("expected {expected}"))
}
