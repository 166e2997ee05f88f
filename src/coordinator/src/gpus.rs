//! The machine's GPUs, as NVML sees them.

use gpuckpt_host::in_helper;
use parking_lot::Mutex;
use rustix::fs::{Access, MemfdFlags, access, memfd_create};
use std::{
    env,
    ffi::OsString,
    fmt,
    fs::File,
    io::{self, Seek},
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Servers are often started with a `PATH` that has only their own tools.
const FOLDERS: [&str; 2] = ["/usr/bin", "/usr/local/nvidia/bin"];

/// The latest `nvidia-smi` that has answered, or else the one that was found when CUDA started. The
/// application can change its environment at any time, also while it is suspended.
static REMEMBERED: Mutex<Option<NvidiaSmi>> = Mutex::new(None);

/// One GPU.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Gpu {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    /// `GPU-` and its UUID.
    pub uuid: String,
    /// Its type.
    pub name: String,
    /// Its free memory, in bytes.
    #[serde(skip)]
    pub free: u64,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({}, {})", self.index, self.name, self.uuid)
    }
}

/// Describes the GPUs with these UUIDs, or without any all GPUs. An error says why it cannot.
pub type ListGpus = fn(&[String]) -> Result<Vec<Gpu>, String>;

/// A [`ListGpus`] for a suspended process, in which starting NVML waits for the resume.
pub fn ask_nvidia_smi(uuids: &[String]) -> Result<Vec<Gpu>, String> {
    let (found, remembered) = (NvidiaSmi::find(), REMEMBERED.lock().clone());
    let remembered = remembered
        .filter(|it| it.exists() && !found.as_ref().is_some_and(|found| found.is_same(it)));
    let mut failure = None;
    for tool in [found, remembered].into_iter().flatten() {
        match tool.ask(uuids) {
            Ok(gpus) => {
                *REMEMBERED.lock() = Some(NvidiaSmi { has_answered: true, ..tool });
                return Ok(gpus);
            }
            Err(why) => failure = failure.or(Some(why)),
        }
    }
    Err(failure.unwrap_or("the process finds no nvidia-smi (`gpuckpt resume` needs none)".into()))
}

/// Notes where `nvidia-smi` is, without running it.
pub fn remember_nvidia_smi() {
    *REMEMBERED.lock() = NvidiaSmi::find();
}

/// Fails unless [`ask_nvidia_smi`] can be expected to work. It runs only a program that is untried.
pub fn check_nvidia_smi() -> Result<(), String> {
    let is_proven = REMEMBERED.lock().as_ref().is_some_and(|it| it.has_answered && it.exists());
    if is_proven { Ok(()) } else { ask_nvidia_smi(&[]).map(drop) }
}

/// The program, with the environment in which it was found.
#[derive(Clone)]
struct NvidiaSmi {
    program: PathBuf,
    variables: Vec<(OsString, OsString)>,
    has_answered: bool,
}

impl NvidiaSmi {
    fn find() -> Option<Self> {
        let variables = Vec::from_iter(env::vars_os().filter(|(name, _)| name != "LD_PRELOAD"));
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = env::split_paths(&path).chain(FOLDERS.map(PathBuf::from));
        let mut programs = folders.filter_map(|it| std::path::absolute(it.join("nvidia-smi")).ok());
        let program = programs.find(|program| access(program, Access::EXEC_OK).is_ok())?;
        Some(Self { program, variables, has_answered: false })
    }

    fn is_same(&self, other: &Self) -> bool {
        self.program == other.program && self.variables == other.variables
    }

    fn exists(&self) -> bool {
        access(&self.program, Access::EXEC_OK).is_ok()
    }

    fn ask(&self, uuids: &[String]) -> Result<Vec<Gpu>, String> {
        let text = in_helper(|| self.output(uuids)).flatten();
        let text = text.map_err(|error| format!("nvidia-smi failed: {error}"))?;
        let gpus: Vec<_> = text.lines().filter_map(parse).collect();
        if gpus.is_empty() {
            return Err(format!("nvidia-smi said {:?}", text.lines().next().unwrap_or_default()));
        }
        Ok(gpus)
    }

    fn output(&self, uuids: &[String]) -> io::Result<String> {
        let mut file = File::from(memfd_create("nvidia-smi", MemfdFlags::CLOEXEC)?);
        let mut child = Command::new(&self.program)
            .args(["--query-gpu=index,uuid,memory.free,name", "--format=csv,noheader,nounits"])
            .args((!uuids.is_empty()).then(|| format!("--id={}", uuids.join(","))))
            .env_clear()
            .envs(self.variables.iter().cloned())
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file.try_clone()?)
            .spawn()?;
        let deadline = Instant::now() + TIMEOUT;
        // An error means that it has ended, in an application that ignores `SIGCHLD`.
        while let Ok(None) = child.try_wait() {
            if Instant::now() > deadline {
                let _ = child.kill();
                return Err(io::Error::other(format!("it gave no answer in {TIMEOUT:?}")));
            }
            thread::sleep(Duration::from_millis(1));
        }
        file.rewind()?;
        io::read_to_string(file)
    }
}

fn parse(line: &str) -> Option<Gpu> {
    let [index, uuid, mebibytes, name] = line.splitn(4, ", ").collect::<Vec<_>>()[..] else {
        return None;
    };
    let free = mebibytes.parse::<u64>().ok()?.checked_mul(1 << 20)?;
    Some(Gpu { index: index.parse().ok()?, uuid: uuid.into(), name: name.into(), free })
}
