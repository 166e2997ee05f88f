//! How one model's server is started: its port, the words for `gpuckpt run`, and its variables.

use crate::{
    Config,
    config::{Model, PORT},
};
use gpuckpt_host::tcp;
use std::{
    ffi::OsString,
    fs, io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    ops::Range,
    process::Command,
};
use tempfile::TempPath;

/// Below the ports that the kernel gives out.
const STEADY_PORTS: Range<u16> = 20_000..30_000;

pub(crate) struct Launch<'a> {
    model: &'a Model,
    pub port: u16,
    pub words: Vec<OsString>,
    /// With snapshots: where `gpuckpt run` says that the start is over, and which process is the server.
    pid_file: Option<TempPath>,
}

impl<'a> Launch<'a> {
    pub fn new(config: &Config, model: &'a Model) -> io::Result<Self> {
        let repo = config.repo.as_ref().filter(|_| model.snapshot);
        // A snapshot has its port for good, so the model must get the same one next time.
        let start = crc32fast::hash(model.name.as_bytes()) as usize % STEADY_PORTS.len();
        let mut steady =
            STEADY_PORTS.cycle().skip(start).take(if repo.is_some() { 100 } else { 0 });
        let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let port = match steady.find(|&port| tcp::obstacle_at(loopback(port), false).is_none()) {
            Some(port) => port,
            None => TcpListener::bind(loopback(0))?.local_addr()?.port(),
        };
        let (mut words, mut pid_file) = (vec!["run".to_owned()], None);
        if let Some(repo) = repo {
            let file = pid_file.insert(tempfile::NamedTempFile::new()?.into_temp_path());
            words.extend([
                format!("--repo={repo}"),
                format!("--name={}", model.name),
                format!("--snapshot-when-ready=http://127.0.0.1:{port}{}", model.ready),
                format!("--pid-file={}", file.display()),
                "--keep=1".into(),
            ]);
            words.extend(config.cache.iter().map(|folder| format!("--cache={folder}")));
            words.extend(model.discard.then(|| "--discard".into()));
            words.extend(model.env.keys().map(|name| format!("--match-env={name}")));
        }
        let command = model.command.iter().map(|word| with_port(word, port));
        let words = words.into_iter().chain(["--".into()]).chain(command).map(OsString::from);
        Ok(Self { model, port, words: words.collect(), pid_file })
    }

    /// `place` is its `CUDA_VISIBLE_DEVICES`.
    pub fn set_variables(&self, command: &mut Command, place: Option<&str>) {
        let model = self.model;
        command.env_remove("GPUCKPT_API_KEY").envs([
            ("GPUCKPT_SHARE", "1"),
            ("GPUCKPT_NAME", &model.name),
            ("GPUCKPT_PRIORITY", &model.priority.to_string()),
            ("GPUCKPT_DISCARD", &model.discard.to_string()),
        ]);
        if let Some(place) = place {
            // Without a list of the user's, the indices are NVML's, which go by the bus.
            let is_listed = std::env::var_os("CUDA_VISIBLE_DEVICES").is_some();
            command
                .env("CUDA_VISIBLE_DEVICES", place)
                .envs((!is_listed).then_some(("CUDA_DEVICE_ORDER", "PCI_BUS_ID")));
        }
        command.envs(model.env.iter().map(|(name, value)| (name, with_port(value, self.port))));
    }

    /// The server's top process, where `launcher` is the one that was started. `None` while a restore or the
    /// first snapshot is under way.
    pub fn root(&self, launcher: u32) -> Option<u32> {
        let Some(file) = &self.pid_file else { return Some(launcher) };
        fs::read_to_string(file).ok()?.strip_suffix('\n')?.parse().ok()
    }
}

fn with_port(text: &str, port: u16) -> String {
    text.replace(PORT, &port.to_string())
}
