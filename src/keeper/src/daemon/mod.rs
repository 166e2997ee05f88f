//! `gpuckpt keeper`: one thread for each connection.

mod gpu;
mod gpus;
mod held;
mod job;
mod staged;
mod upload;

use crate::{
    ImageStatus, KeeperEndpoint, Status,
    line::Line,
    messages::{Reply, Request},
};
use gpu::PinnedImage;
use gpuckpt_host::memory_limits;
use gpuckpt_image::{ImageId, Index};
use gpuckpt_protocol::units::Bytes;
use gpuckpt_transfer::UploadRequest;
use gpus::Gpus;
use held::Held;
use job::Job;
use parking_lot::Mutex;
use staged::Staged;
use std::{
    convert::Infallible,
    os::fd::OwnedFd,
    sync::Arc,
    thread::{self, ThreadId},
    time::Duration,
};

/// A process is silent for as long as the driver restores it.
const PATIENCE: Duration = Duration::from_secs(60);

/// What an upload is filled from.
#[derive(Clone)]
struct HeldImage {
    id: ImageId,
    image: Arc<PinnedImage>,
    index: Arc<Index>,
}

impl HeldImage {
    fn status(&self) -> ImageStatus {
        let bytes = self.index.image_bytes() as u64;
        let pinned_bytes = bytes.min(self.image.pinned_bytes() as u64);
        ImageStatus { pid: None, file: None, bytes, pinned_bytes }
    }
}

struct Daemon {
    user: u32,
    gpus: Gpus,
    held: Held,
    staged: Staged,
    /// The uploads that wait for a claim, each with the thread of the connection that asked for it.
    prepared: Mutex<Vec<(ThreadId, Job)>>,
}

/// Runs the keeper at `place`, and returns only if it cannot start. Staged images may take `budget`
/// bytes, or else half of the memory.
pub fn serve(place: &KeeperEndpoint, budget: Option<u64>) -> Result<Infallible, String> {
    let (listener, _lock) = place.listen()?;
    let half = || memory_limits().iter().map(|room| room.limit / 2).min().unwrap_or(0);
    let daemon = &*Box::leak(Box::new(Daemon {
        user: place.user,
        gpus: Gpus::open(&place.folder)?,
        held: Held::default(),
        staged: Staged::new(budget.unwrap_or_else(half), place.folder.clone()),
        prepared: Mutex::default(),
    }));
    tracing::info!(
        "listening on {:?}, with {} for staged images",
        place.socket(),
        Bytes(daemon.staged.budget)
    );
    loop {
        let accepted = listener.accept().and_then(|(stream, _)| {
            thread::Builder::new().spawn(|| daemon.converse(&Line::new(stream, "the caller")))
        });
        if let Err(error) = accepted {
            tracing::warn!("cannot take a connection: {error}");
            thread::sleep(Duration::from_millis(100));
        }
    }
}

impl Daemon {
    fn converse(&'static self, line: &Line) {
        let Some(peer) = line.credentials().filter(|peer| [0, self.user].contains(&peer.uid()))
        else {
            return;
        };
        line.set_patience(Some(PATIENCE));
        let answered = line.receive().and_then(|(request, descriptors)| {
            self.answer(request, descriptors, peer.pid().cast_unsigned(), line)
        });
        if let Err(why) = answered {
            tracing::debug!("process {}: {why}", peer.pid());
            let _ = line.send(&Reply::Error(why), &[]);
        }
    }

    fn answer(
        &'static self,
        request: Request,
        mut descriptors: Vec<OwnedFd>,
        pid: u32,
        line: &Line,
    ) -> Result<(), String> {
        // The room that a caller has counted on was only its own while it waited.
        if line.is_given_up() {
            return Ok(());
        }
        match request {
            Request::Hold(hold) => {
                let (keeper_gpu, file) = (self.gpus.find(&hold.gpu)?, descriptors.pop());
                let source =
                    self.held.insert(keeper_gpu, hold, file.ok_or("no memory came")?, pid)?;
                line.send(&Reply::Done, &[])?;
                self.held.pin(&source);
                return Ok(());
            }
            Request::Free(gpu) => {
                let free =
                    self.gpus.find(&gpu).ok().and_then(|keeper_gpu| keeper_gpu.free_bytes().ok());
                return line.send(&Reply::Free(free), &[]);
            }
            Request::Order(upload_request) => return self.start(upload_request)?.deliver(line),
            Request::Claim(upload_request) => return self.claim(&upload_request)?.deliver(line),
            Request::Prepare { order: upload_request, leave_bytes } => {
                return self.prepare(upload_request, leave_bytes, line);
            }
            Request::Next => return Err("no upload is under way".into()),
            Request::Stage(files) => self
                .staged
                .insert(files.into_iter().map(|(file, gpu)| (file, self.gpus.near(&gpu))))?,
            Request::Unstage(path) => self.staged.remove(&path)?,
            Request::Status => {}
        }
        let images = self.held.status().into_iter().chain(self.staged.status()).collect();
        let (pid, budget_bytes) = (std::process::id(), self.staged.budget);
        line.send(
            &Reply::Status(Status { pid, gpus: self.gpus.status(), budget_bytes, images }),
            &[],
        )
    }

    fn start(&'static self, upload_request: UploadRequest) -> Result<Job, String> {
        let source =
            self.held.find(upload_request.image).or_else(|| self.staged.find(upload_request.image));
        let source = source.ok_or(
            "the keeper does not hold the image; repeat the suspend, or for a file use `gpuckpt keeper stage`",
        )?;
        Job::start(self.gpus.find(&upload_request.gpu)?, upload_request, source)
    }

    fn prepare(
        &'static self,
        upload_request: UploadRequest,
        leave_bytes: u64,
        line: &Line,
    ) -> Result<(), String> {
        let (keeper_gpu, own) = (self.gpus.find(&upload_request.gpu)?, thread::current().id());
        let job = self.gpus.under_lock(keeper_gpu.gpu, Duration::ZERO, || {
            let free = keeper_gpu.free_bytes().map_err(|error| error.to_string())?;
            if upload_request.bytes().saturating_add(leave_bytes) > free {
                return Err(format!("only {} are free", Bytes(free)));
            }
            self.start(upload_request).inspect(Job::await_blocks)
        })?;
        self.prepared.lock().push((own, job));
        if line.send(&Reply::Done, &[]).is_ok() {
            line.set_patience(None);
            line.discard_the_rest();
        }
        drop(self.take_prepared(|(thread, _)| *thread == own));
        Ok(())
    }

    fn claim(&self, wanted: &UploadRequest) -> Result<Job, String> {
        let fits = |upload_request: &UploadRequest| {
            (upload_request.image, &upload_request.blocks) == (wanted.image, &wanted.blocks)
        };
        self.take_prepared(|(_, job)| fits(job.request()))
            .ok_or("no such upload is prepared".into())
    }

    fn take_prepared(&self, is_meant: impl Fn(&(ThreadId, Job)) -> bool) -> Option<Job> {
        let mut prepared = self.prepared.lock();
        prepared.iter().position(is_meant).map(|place| prepared.remove(place).1)
    }
}
