//! The `GPUCKPT_*` variables. A bad one gets a line on stderr, and its default.

use crate::base::{say, signal_name::Signal};
use gpuckpt_engine::{Config, KeepImage, Remap};
use gpuckpt_host::Target;
use gpuckpt_protocol::{
    Sharing, Suspend,
    daemon::{MAX_NAME, Registration},
    units,
};
use std::{path::PathBuf, sync::LazyLock, time::Duration};
use tracing::level_filters::LevelFilter;

const PREFIX: &str = "GPUCKPT_";

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub engine: Config,
    pub suspend_signal: Option<Signal>,
    pub resume_signal: Option<Signal>,
    /// Whether a signal variable is set, which asks for the handlers from the start.
    pub signals_at_load: bool,
    /// Whether the suspend signal and an idle suspend skip the driver's checkpoint.
    pub keep_context: bool,
    /// Whether they drop the discardable memory.
    pub discard: bool,
    pub remap: Remap,
    /// Whether the GPUs seem to lack multicast objects and fabric handles.
    pub hide_multicast: bool,
    /// Whether commands check for room on the host and on the GPUs.
    pub check_room: bool,
    /// How long without work suspends the process.
    pub idle: Option<Duration>,
    /// Whether resumes use the keeper, if the user has said.
    keeper: Option<bool>,
    /// Whether the daemon may move the process, and moves others for it.
    share: bool,
    priority: u32,
    /// What reports call the process.
    pub name: Option<String>,
    /// Where its image goes when the host runs short of memory.
    pub spill_dir: PathBuf,
    pub runtime_dir: PathBuf,
    /// The process whose signals are for its descendants too.
    launcher: Option<u32>,
    pub log: LevelFilter,
    pub disable: bool,
}

impl Settings {
    /// How the suspend signal and an idle suspend leave the GPU.
    pub fn suspend(&self) -> Suspend {
        Suspend { keep_context: self.keep_context, discard: self.discard, ..Suspend::default() }
    }

    pub fn uses_keeper(&self) -> bool {
        self.keeper.unwrap_or(self.share)
    }

    /// `None` unless the process shares its GPUs.
    pub fn sharing(&self) -> Option<Sharing> {
        let Self { priority, discard, keep_context, .. } = *self;
        self.share.then_some(Sharing { priority, discards: discard, keeps_context: keep_context })
    }

    /// What the daemon is told.
    pub fn registration(&self) -> Registration {
        let (launcher, name) = (self.launcher, self.name.clone());
        Registration { launcher, name, sharing: self.sharing(), uses_keeper: self.uses_keeper() }
    }

    /// Whether this process's signals are for its descendants too.
    pub fn is_launcher(&self) -> bool {
        self.launcher == Some(std::process::id())
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            engine: Config::default(),
            suspend_signal: Some(Signal(libc::SIGUSR1)),
            resume_signal: Some(Signal(libc::SIGUSR2)),
            signals_at_load: false,
            keep_context: false,
            discard: false,
            remap: Remap::All,
            hide_multicast: false,
            check_room: true,
            idle: None,
            keeper: None,
            share: false,
            priority: 0,
            name: None,
            spill_dir: "/var/tmp".into(),
            runtime_dir: gpuckpt_host::locks::RUNTIME_FOLDER.into(),
            launcher: None,
            log: LevelFilter::WARN,
            disable: false,
        }
    }
}

/// Takes in an unquoted value, or says what was expected.
type Reader = fn(&mut Settings, &str) -> Result<(), &'static str>;

const VARIABLES: &[(&str, Reader)] = &[
    ("STREAMS", |settings, value| {
        let count = value.parse().ok().filter(|count| (1..=64).contains(count));
        let streams = count.map(Some).or(value.eq_ignore_ascii_case("auto").then_some(None));
        settings.engine.copy.streams = streams.ok_or("auto or a number from 1 to 64")?;
        Ok(())
    }),
    ("CHUNK_SIZE", |settings, value| {
        let size = units::size(value).ok().filter(|size| (64 << 10..=256 << 20).contains(size));
        let size = size.ok_or("a size from 64K to 256M")? as usize;
        settings.engine.copy.chunk_size = size.next_multiple_of(4096);
        Ok(())
    }),
    ("SUSPEND_SIGNAL", |settings, value| {
        settings.signals_at_load = true;
        Signal::parse(&units::clean(value)).map(|signal| settings.suspend_signal = signal)
    }),
    ("RESUME_SIGNAL", |settings, value| {
        settings.signals_at_load = true;
        Signal::parse(&units::clean(value)).map(|signal| settings.resume_signal = signal)
    }),
    ("KEEP_CONTEXT", |settings, value| units::switch(value).map(|on| settings.keep_context = on)),
    ("DISCARD", |settings, value| units::switch(value).map(|on| settings.discard = on)),
    ("TIMEOUT", |settings, value| {
        units::duration(value).map(|time| settings.engine.timeout = time)
    }),
    ("KEEP_IMAGE", |settings, value| {
        settings.engine.keep_image = match (&*units::clean(value), units::switch(value)) {
            ("auto", _) => KeepImage::Auto,
            ("always", _) | (_, Ok(true)) => KeepImage::Always,
            ("never", _) | (_, Ok(false)) => KeepImage::Never,
            _ => return Err("auto, 1 or 0"),
        };
        Ok(())
    }),
    ("SKIP", |settings, value| units::switch(value).map(|on| settings.engine.copy.skip = on)),
    ("COMPRESS", |settings, value| {
        units::switch(value).map(|on| settings.engine.copy.compress = on)
    }),
    ("DIRECT", |settings, value| {
        settings.engine.copy.direct = match units::switch(value) {
            _ if units::clean(value) == "auto" => None,
            switch => Some(switch.or(Err("auto, 1 or 0"))?),
        };
        Ok(())
    }),
    ("VERIFY", |settings, value| units::switch(value).map(|on| settings.engine.copy.verify = on)),
    ("REMAP", |settings, value| {
        settings.remap = match (&*units::clean(value), units::switch(value)) {
            ("large", _) => Remap::Large,
            (_, Ok(true)) => Remap::All,
            (_, Ok(false)) => Remap::Off,
            _ => return Err("1, large or 0"),
        };
        Ok(())
    }),
    ("HIDE_MULTICAST", |settings, value| {
        units::switch(value).map(|on| settings.hide_multicast = on)
    }),
    ("IGNORE_RDMA", |settings, value| {
        units::switch(value).map(|on| settings.engine.ignore_rdma = on)
    }),
    ("CHECK_ROOM", |settings, value| units::switch(value).map(|on| settings.check_room = on)),
    ("IDLE", |settings, value| {
        let is_off = units::switch(value) == Ok(false) || units::clean(value) == "never";
        let time = units::duration(value).ok().filter(|time| time.as_millis() >= 100).map(Some);
        settings.idle = time.or(is_off.then_some(None)).ok_or("off or a time from 100ms to 24h")?;
        Ok(())
    }),
    ("KEEPER", |settings, value| units::switch(value).map(|on| settings.keeper = Some(on))),
    ("SHARE", |settings, value| units::switch(value).map(|on| settings.share = on)),
    ("PRIORITY", |settings, value| {
        let priority = value.parse().ok().filter(|it| *it <= Sharing::MAX_PRIORITY);
        settings.priority = priority.ok_or("a number from 0 to 9")?;
        Ok(())
    }),
    ("NAME", |settings, value| {
        let name = Some(value).filter(|it| it.len() <= MAX_NAME);
        settings.name = Some(name.ok_or("a text of at most 256 bytes")?.into());
        Ok(())
    }),
    ("SPILL_DIR", |settings, value| folder(value).map(|path| settings.spill_dir = path)),
    ("STORE", |settings, value| folder(value).map(|path| settings.engine.copy.store = Some(path))),
    ("RUNTIME_DIR", |settings, value| folder(value).map(|path| settings.runtime_dir = path)),
    ("LAUNCHER", |settings, value| {
        value.parse().map(|pid| settings.launcher = Some(pid)).or(Err("a process id"))
    }),
    ("LOG", |settings, value| {
        settings.log = match (&*units::clean(value), units::switch(value)) {
            (_, Ok(true)) => LevelFilter::INFO,
            ("none", _) | (_, Ok(false)) => LevelFilter::OFF,
            ("warning", _) => LevelFilter::WARN,
            _ => value.parse().or(Err("off, error, warn, info or debug"))?,
        };
        Ok(())
    }),
    ("DISABLE", |settings, value| units::switch(value).map(|on| settings.disable = on)),
    // The command reads these.
    ("LIB", |_, _| Ok(())),
    ("CRIU", |_, _| Ok(())),
    ("API_KEY", |_, _| Ok(())),
];

/// The processes of one server need not have the same working folder.
fn folder(value: &str) -> Result<PathBuf, &'static str> {
    Some(PathBuf::from(value)).filter(|path| path.is_absolute()).ok_or("an absolute path")
}

/// The settings, as the environment had them when the library was loaded.
pub fn get() -> &'static Settings {
    static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let (mut settings, complaints) =
            read(std::env::vars_os().map(|(name, value)| (text(name), text(value))));
        complaints.into_iter().for_each(say);
        if settings.launcher.is_none()
            && settings.signals_at_load
            && Target(std::process::id()).is_top_process()
        {
            settings.launcher = Some(std::process::id());
        }
        settings
    });
    &SETTINGS
}

fn read(variables: impl Iterator<Item = (String, String)>) -> (Settings, Vec<String>) {
    let (mut settings, mut complaints) = (Settings::default(), Vec::new());
    for (name, value) in variables {
        let upper = name.to_uppercase();
        let Some(short) = upper.strip_prefix(PREFIX) else { continue };
        match VARIABLES.iter().find(|(known, _)| name.strip_prefix(PREFIX) == Some(known)) {
            Some(_) if units::clean(&value).is_empty() => {}
            Some((_, reader)) => {
                if let Err(expected) = reader(&mut settings, units::unquote(&value)) {
                    complaints
                        .push(format!("{name}={value:?} is not {expected}; using the default"));
                }
            }
            None if units::is_service_link(&name) => {}
            None => complaints.push(unknown(&name, short)),
        }
    }
    if let Some(signal) =
        settings.suspend_signal.filter(|_| settings.suspend_signal == settings.resume_signal)
    {
        complaints.push(format!(
            "{PREFIX}SUSPEND_SIGNAL and {PREFIX}RESUME_SIGNAL are both {signal}; using the defaults"
        ));
        let Settings { suspend_signal, resume_signal, .. } = Settings::default();
        settings = Settings { suspend_signal, resume_signal, ..settings };
    }
    (settings, complaints)
}

fn unknown(name: &str, short: &str) -> String {
    let nearest =
        VARIABLES.iter().map(|(known, _)| (strsim::damerau_levenshtein(short, known), known)).min();
    let hint = nearest
        .filter(|(distance, _)| *distance <= 3)
        .map(|(_, known)| format!("; did you mean {PREFIX}{known}?"));
    format!("{} is not a setting and is ignored{}", name.escape_debug(), hint.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuckpt_transfer::CopyConfig;
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    fn read_all(variables: &[(&str, &str)]) -> (Settings, Vec<String>) {
        read(variables.iter().map(|&(name, value)| (format!("{PREFIX}{name}"), value.to_owned())))
    }

    #[test]
    fn the_variables_of_a_kubernetes_service_get_no_complaint() {
        let links = [("ROUTER_SERVICE_HOST", "10.0.0.1"), ("PORT_80_TCP_ADDR", "10.0.0.1")];
        assert_eq!(read_all(&links), (Settings::default(), Vec::new()));
        assert!(!VARIABLES.iter().any(|(name, _)| units::is_service_link(name)));
    }

    #[test]
    fn values_from_an_env_file_are_read() {
        let (settings, complaints) = read_all(&[
            ("STREAMS", " 3\r"),
            ("CHUNK_SIZE", "\"8 mb\""),
            ("SUSPEND_SIGNAL", "'rtmin+1'\r"),
            ("RESUME_SIGNAL", "Off"),
            ("KEEP_CONTEXT", "On"),
            ("DISCARD", "yes"),
            ("TIMEOUT", "2 min"),
            ("KEEP_IMAGE", "False"),
            ("SKIP", "off"),
            ("COMPRESS", "0"),
            ("DIRECT", "Yes"),
            ("VERIFY", "true"),
            ("STORE", "\"/var/My images\"\r"),
            ("REMAP", "no"),
            ("HIDE_MULTICAST", "TRUE"),
            ("IGNORE_RDMA", "1"),
            ("CHECK_ROOM", "Off"),
            ("KEEPER", "On"),
            ("SHARE", "yes"),
            ("PRIORITY", " 3\r"),
            ("NAME", "'My model'"),
            ("SPILL_DIR", "/spill"),
            ("IDLE", "5 min"),
            ("RUNTIME_DIR", "'/Run/my locks'\r"),
            ("LAUNCHER", "7"),
            ("LOG", "DEBUG"),
            ("DISABLE", ""),
        ]);
        let expected = Settings {
            engine: Config {
                copy: CopyConfig {
                    streams: Some(3),
                    chunk_size: 8 << 20,
                    skip: false,
                    compress: false,
                    direct: Some(true),
                    verify: true,
                    store: Some("/var/My images".into()),
                },
                timeout: Duration::from_secs(120),
                keep_image: KeepImage::Never,
                ignore_rdma: true,
                discard: false,
            },
            remap: Remap::Off,
            hide_multicast: true,
            suspend_signal: Some(Signal(libc::SIGRTMIN() + 1)),
            resume_signal: None,
            signals_at_load: true,
            keep_context: true,
            discard: true,
            check_room: false,
            idle: Some(Duration::from_secs(300)),
            keeper: Some(true),
            share: true,
            priority: 3,
            name: Some("My model".into()),
            spill_dir: "/spill".into(),
            runtime_dir: "/Run/my locks".into(),
            launcher: Some(7),
            log: LevelFilter::DEBUG,
            disable: false,
        };
        assert_eq!((settings, complaints), (expected, vec![]));
    }

    #[test]
    fn a_bad_value_gets_one_line_and_the_default() {
        let of_the_command = ["LIB", "CRIU", "API_KEY"];
        for (name, _) in VARIABLES.iter().filter(|(name, _)| !of_the_command.contains(name)) {
            let values = ["two\nlines", &"9".repeat(MAX_NAME + 1), "-1"];
            for value in
                values.into_iter().filter(|value| *name != "NAME" || value.len() > MAX_NAME)
            {
                let (settings, complaints) = read_all(&[(name, value)]);
                assert_eq!(Settings { signals_at_load: false, ..settings }, Settings::default());
                assert!(
                    matches!(&complaints[..], [line] if line.contains(name) && !line.contains('\n'))
                );
            }
        }
    }

    const PIECES: &[&str] = &[
        "0",
        "1",
        "64",
        "999999999999",
        "-",
        "+",
        ".",
        "e",
        " ",
        "\"",
        "\r",
        "\n",
        "\u{1b}",
        "/",
        "k",
        "MiB",
        "ms",
        "h",
        "sig",
        "RTMIN",
        "rtmax",
        "usr1",
        "on",
        "auto",
        "nan",
        "İ",
        "ß",
        "٣",
        "\u{fffd}",
    ];

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 8000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_variable_gives_usable_settings_or_one_line_and_the_default(
            (name, _) in select(VARIABLES),
            typo in prop_oneof![4 => Just(""), 1 => select(PIECES)],
            value in vec(select(PIECES), 0..5),
        ) {
            let (settings, complaints) = read_all(&[(&format!("{name}{typo}"), &value.concat())]);
            let Config { copy: CopyConfig { streams, chunk_size, .. }, timeout, .. } = settings.engine;
            prop_assert!(streams.is_none_or(|streams| (1..=64).contains(&streams)));
            prop_assert!((64 << 10..=256 << 20).contains(&chunk_size) && chunk_size % 4096 == 0);
            prop_assert!((1..=86_400_000).contains(&timeout.as_millis()));
            prop_assert!(settings.runtime_dir.is_absolute());
            prop_assert_ne!(settings.suspend_signal, settings.resume_signal);
            if let [line, rest @ ..] = &complaints[..] {
                prop_assert!(rest.is_empty() && !line.contains(char::is_control), "{line:?}");
                prop_assert_eq!(Settings { signals_at_load: false, ..settings }, Settings::default());
            }
        }
    }

    #[test]
    fn a_misspelt_name_gets_a_suggestion() {
        let expected =
            "GPUCKPT_STREAM is not a setting and is ignored; did you mean GPUCKPT_STREAMS?";
        assert_eq!(read_all(&[("STREAM", "4")]), (Settings::default(), vec![expected.to_owned()]));
    }

    #[test]
    fn one_signal_cannot_serve_both_ways() {
        let (settings, complaints) = read_all(&[("SUSPEND_SIGNAL", "usr2")]);
        assert_eq!(settings.suspend_signal, Some(Signal(libc::SIGUSR1)));
        assert!(complaints[0].contains("both SIGUSR2"));
    }

    #[test]
    fn the_manual_lists_every_variable_and_no_other() {
        let rows = include_str!("../../../docs/reference/settings.md").lines();
        let listed = rows.filter_map(|row| row.strip_prefix("| `GPUCKPT_")?.split('`').next());
        let [mut listed, mut known] =
            [Vec::from_iter(listed), VARIABLES.iter().map(|(name, _)| *name).collect()];
        listed.sort();
        known.sort();
        assert_eq!(listed, known);
    }
}
