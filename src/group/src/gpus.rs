//! The machine's GPUs, as NVML sees them.

use rustix::fs::{MemfdFlags, memfd_create};
use std::{
    fmt,
    fs::File,
    io::{self, Seek},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Servers are often started with a `PATH` that has only their own tools.
const PROGRAMS: [&str; 3] =
    ["nvidia-smi", "/usr/bin/nvidia-smi", "/usr/local/nvidia/bin/nvidia-smi"];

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
pub type Survey = fn(&[String]) -> Result<Vec<Gpu>, String>;

/// A [`Survey`] for a suspended process, in which starting NVML waits for the resume.
pub fn ask_nvidia_smi(uuids: &[String]) -> Result<Vec<Gpu>, String> {
    let attempts = PROGRAMS.iter().map(|program| output(program, uuids));
    let mut found = attempts.filter(|result| {
        !result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    });
    let text =
        found.next().ok_or("the process finds no nvidia-smi (`gpuckpt resume` needs none)")?;
    let text = text.map_err(|error| format!("nvidia-smi failed: {error}"))?;
    let gpus: Vec<_> = text.lines().filter_map(parse).collect();
    if gpus.is_empty() {
        return Err(format!("nvidia-smi said {:?}", text.lines().next().unwrap_or_default()));
    }
    Ok(gpus)
}

fn output(program: &str, uuids: &[String]) -> io::Result<String> {
    // The end of a pipe would not come while a child that the application has just forked lives.
    let mut file = File::from(memfd_create("nvidia-smi", MemfdFlags::CLOEXEC)?);
    let mut child = Command::new(program)
        .args(["--query-gpu=index,uuid,memory.free,name", "--format=csv,noheader,nounits"])
        .args((!uuids.is_empty()).then(|| format!("--id={}", uuids.join(","))))
        .env_remove("LD_PRELOAD")
        .stdin(Stdio::null())
        .stdout(file.try_clone()?)
        .stderr(file.try_clone()?)
        .spawn()?;
    let deadline = Instant::now() + TIMEOUT;
    // An error means that it has ended, and that the application has waited for it.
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

fn parse(line: &str) -> Option<Gpu> {
    let [index, uuid, mebibytes, name] = line.splitn(4, ", ").collect::<Vec<_>>()[..] else {
        return None;
    };
    let free = mebibytes.parse::<u64>().ok()?.checked_mul(1 << 20)?;
    Some(Gpu { index: index.parse().ok()?, uuid: uuid.into(), name: name.into(), free })
}
