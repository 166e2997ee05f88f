//! Fills the restored processes' anonymous memory from many threads. CRIU would read it with one.
//!
//! With `--lazy-pages`, CRIU leaves those pages out, and sends each process's userfaultfd to a socket. It goes
//! on with threads and files meanwhile. Its `post-restore` script then waits until every page is there, so no
//! instruction of the server runs before that, and a filler that dies fails the restore.

use crate::{
    criu_images::{Images, LazyPages},
    userfaults,
};
use gpuckpt_control::wire;
use gpuckpt_image::{share_out, side_by_side};
use gpuckpt_protocol::Failure;
use nix::errno::Errno;
use rustix::net::{Shutdown, shutdown};
use std::{
    collections::BTreeMap,
    env,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            fs::FileExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

/// CRIU looks for it in its working folder.
const CRIUS_SOCKET: &str = "lazy-pages.socket";
/// The socket in that folder on which CRIU waits for the fill.
pub(crate) const FILLED: &str = "filled";
/// How a failure of the fill starts, after which CRIU may do it alone.
pub(crate) const FILL_FAILED: &str = "cannot fill the server's memory";
/// Tells the script where to wait.
const SCRIPTS_SOCKET: &str = "CRTOOLS_GPUCKPT_FILLED";
/// It stays in the core's cache between the read and the copy.
const PIECE: u64 = 512 << 10;
const BYTES_PER_THREAD: u64 = 16 << 20;
/// CRIU lets forked processes share their equal pages again, and a fill does not.
const MAX_FORKED_BYTES: u64 = 256 << 20;
const RETRY: Duration = Duration::from_millis(1);

pub(crate) struct Filler {
    processes: Vec<LazyPages>,
    from_criu: UnixListener,
    from_script: UnixListener,
    has_criu_ended: AtomicBool,
}

impl Filler {
    /// Has CRIU's `restore` leave the pages to the result, unless CRIU had better read them itself.
    /// Something in CRIU must then wait for a byte from the socket [`FILLED`], before the tree runs.
    pub fn new(restore: &mut Command, images: &Images, work: &Path) -> io::Result<Option<Self>> {
        let processes = images.lazy_pages()?;
        if !userfaults::is_available() || forked_bytes(&processes) > MAX_FORKED_BYTES {
            return Ok(None);
        }
        // The folder's path may be too long for an address.
        let folder = File::open(work)?;
        let listen =
            |name| UnixListener::bind(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()));
        let (from_criu, from_script) = (listen(CRIUS_SOCKET)?, listen(FILLED)?);
        restore.arg("--lazy-pages");
        Ok(Some(Self { processes, from_criu, from_script, has_criu_ended: false.into() }))
    }

    /// Has CRIU run this program as the script that waits.
    pub fn add_script(restore: &mut Command, work: &Path) {
        restore.arg("--action-script").arg(crate::this_program());
        restore.env(SCRIPTS_SOCKET, work.join(FILLED));
    }

    /// Runs `criu`, while any `filler` fills the memory.
    pub fn run_beside(
        filler: Option<Self>,
        criu: impl FnOnce() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let Some(filler) = filler else { return criu() };
        let (restored, filled) = filler.beside(criu);
        filled.map_err(fill_failed).and(restored)
    }

    /// Returns what `criu` does, and how the fill has gone.
    fn beside<T>(&self, criu: impl FnOnce() -> T) -> (T, io::Result<()>) {
        thread::scope(|scope| {
            let filler = scope.spawn(|| {
                let filled = self
                    .from_criu
                    .accept()
                    .and_then(|(stream, _)| self.fill_all(&stream).map(|()| stream));
                let is_crius_failure = |error: &io::Error| {
                    self.has_criu_ended.load(Relaxed)
                        || error.kind() == io::ErrorKind::UnexpectedEof
                        || error.raw_os_error() == Some(Errno::ESRCH as i32)
                };
                let answer = if filled.is_ok() { "+" } else { "" };
                let filled = filled
                    .map(Some)
                    .or_else(|it| if is_crius_failure(&it) { Ok(None) } else { Err(it) });
                let _ = self
                    .from_script
                    .accept()
                    .map(|(mut script, _)| script.write_all(answer.as_bytes()));
                // CRIU writes to its connection once more, after the script.
                filled
            });
            let result = criu();
            self.has_criu_ended.store(true, Relaxed);
            let _ = [&self.from_criu, &self.from_script].map(|it| shutdown(it, Shutdown::Both));
            (result, filler.join().expect("it does not panic").map(drop))
        })
    }

    fn fill_all(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut jobs = Vec::new();
        while jobs.len() < self.processes.len() {
            let mut pid = [0; 4];
            stream.read_exact(&mut pid)?;
            // A zombie's is negative, and comes without a descriptor.
            let Ok(pid) = u32::try_from(i32::from_ne_bytes(pid)) else { continue };
            let process = self.processes.iter().find(|it| it.pid == pid);
            let mut descriptors = Vec::new();
            wire::receive(stream, &mut Vec::new(), &mut descriptors)?;
            let faults = descriptors.pop().ok_or(io::ErrorKind::UnexpectedEof)?;
            jobs.push((process.ok_or(io::Error::other("CRIU names an unknown process"))?, faults));
        }
        side_by_side(jobs, |(process, faults)| self.fill(process, &faults))
    }

    /// Closing `faults` afterwards gives the process zeros for the pages that it never had.
    fn fill(&self, process: &LazyPages, faults: &OwnedFd) -> io::Result<()> {
        let bytes: u64 =
            process.runs.iter().map(|run| run.addresses.end - run.addresses.start).sum();
        let threads = gpuckpt_host::cores().min(1 + (bytes / BYTES_PER_THREAD) as usize);
        let pieces = process.runs.iter().flat_map(|run| {
            let piece = move |at: u64| {
                (at, run.offset + (at - run.addresses.start), PIECE.min(run.addresses.end - at))
            };
            run.addresses.clone().step_by(PIECE as usize).map(piece)
        });
        let file = File::open(&process.file)?;
        share_out(threads, pieces, |pieces| {
            let mut buffer = vec![0; PIECE as usize];
            for (address, offset, len) in pieces {
                let (bytes, mut done) = (&mut buffer[..len as usize], 0);
                file.read_exact_at(bytes, offset)?;
                while done < bytes.len() {
                    match userfaults::copy(faults, address + done as u64, &bytes[done..]) {
                        Ok(copied) => done += copied,
                        // CRIU has yet to put the mapping in its place.
                        Err(Errno::ENOENT | Errno::EAGAIN)
                            if !self.has_criu_ended.load(Relaxed) =>
                        {
                            thread::sleep(RETRY)
                        }
                        Err(errno) => return Err(errno.into()),
                    }
                }
            }
            Ok(())
        })
    }
}

pub(crate) fn fill_failed(error: io::Error) -> Failure {
    Failure::refusal(format!("{FILL_FAILED}: {error}"))
}

/// The bytes in mappings that an earlier process has at the very same addresses, as a forked one does.
fn forked_bytes(processes: &[LazyPages]) -> u64 {
    let mut owners = BTreeMap::new();
    let runs = processes.iter().flat_map(|it| it.runs.iter().map(|run| (it.pid, run)));
    let forked = runs.filter(|(pid, run)| owners.entry(run.mapping).or_insert(*pid) != pid);
    forked.map(|(_, run)| run.addresses.end - run.addresses.start).sum()
}

/// Does the script's work, if that is what this process has been started for.
pub(crate) fn as_action_script() -> Option<io::Result<()>> {
    let (socket, action) = (env::var_os(SCRIPTS_SOCKET)?, env::var_os("CRTOOLS_SCRIPT_ACTION")?);
    let wait = || UnixStream::connect(socket)?.read_exact(&mut [0]);
    Some(if action == "post-restore" { wait() } else { Ok(()) })
}
