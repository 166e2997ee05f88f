//! What processes and the command ask of a keeper.

use crate::{
    Booking, KeeperEndpoint, Status,
    line::Line,
    messages::{Hold, Reply, Request},
};
use gpuckpt_image::{Index, SharedBuffer};
use gpuckpt_transfer::{BlockBatch, Delivery, Keeper, UploadRequest};
use std::{
    borrow::Cow,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// How long an upload may wait behind others, or hang.
const STALL: Duration = Duration::from_secs(20);
const WRONG_REPLY: &str = "the keeper's reply is of the wrong kind";

/// An upload that waits for its process to claim it. Unless it has, dropping this ends it.
pub struct Prepared {
    _line: Line,
}

impl KeeperEndpoint {
    /// What the keeper holds.
    pub fn status(&self) -> Result<Status, String> {
        status(self.ask(&Request::Status, &[])?)
    }

    /// Has it hold image files, each near the GPU that comes with it. That takes as long as the disk,
    /// unless the keeper stops answering.
    pub fn stage(&self, files: Vec<(PathBuf, String)>) -> Result<Status, String> {
        self.status()?;
        let line = self.ask(&Request::Stage(files), &[])?;
        while !line.has_news_within(Duration::from_secs(1)) {
            self.status()?;
        }
        status(line)
    }

    /// Has it drop the staged files at or below `path`.
    pub fn unstage(&self, path: &Path) -> Result<Status, String> {
        let line = self.ask(&Request::Unstage(path.into()), &[])?;
        line.set_patience(Some(STALL));
        status(line)
    }

    /// Has it start the upload of a staged image, if that leaves `leave_bytes` free on the GPU.
    pub fn prepare(
        &self,
        upload_request: UploadRequest,
        leave_bytes: u64,
    ) -> Result<Prepared, String> {
        let line = self.ask(&Request::Prepare { order: upload_request, leave_bytes }, &[])?;
        answer(&line).map(|_| Prepared { _line: line })
    }

    fn ask(&self, request: &Request, descriptors: &[BorrowedFd]) -> Result<Line, String> {
        let line = self.connect()?;
        line.send(request, descriptors).map(|()| line)
    }

    fn start(&self, request: &Request) -> Result<Box<dyn Delivery>, String> {
        let line = self.ask(request, &[])?;
        let (Reply::Batch { gpu, blocks: 0, .. }, _) = answer(&line)? else {
            return Err(WRONG_REPLY.into());
        };
        line.send(&Request::Next, &[])?;
        Ok(Box::new(Arrival { line, gpu, copied: 0, since: None }))
    }
}

impl Keeper for KeeperEndpoint {
    fn hold(
        &self,
        upload_request: &UploadRequest,
        image: &SharedBuffer,
        index: &Index,
    ) -> Result<(), String> {
        let (gpu, generation, index) =
            (upload_request.gpu.clone(), image.generation(), Cow::Borrowed(index));
        let request = Request::Hold(Hold { image: upload_request.image, gpu, generation, index });
        answer(&self.ask(&request, &[image.as_fd()])?).map(drop)
    }

    fn book(
        &self,
        upload_request: &UploadRequest,
        file: &Path,
        restore_bytes: u64,
    ) -> Result<(), String> {
        Booking { place: self.clone(), order: upload_request.clone(), restore_bytes }.write(file)
    }

    fn free_bytes(&self, gpu: &str) -> Result<Option<u64>, String> {
        let (reply, _) = answer(&self.ask(&Request::Free(gpu.into()), &[])?)?;
        if let Reply::Free(bytes) = reply { Ok(bytes) } else { Err(WRONG_REPLY.into()) }
    }

    fn claim(&self, upload_request: &UploadRequest) -> Result<Box<dyn Delivery>, String> {
        self.start(&Request::Claim(upload_request.clone()))
    }

    fn request(&self, upload_request: &UploadRequest) -> Result<Box<dyn Delivery>, String> {
        self.start(&Request::Order(upload_request.clone()))
    }
}

/// The next batch is always asked for, so that the keeper exports while the process imports.
struct Arrival {
    line: Line,
    gpu: String,
    copied: u64,
    /// When the keeper last got on.
    since: Option<Instant>,
}

impl Arrival {
    fn receive(&mut self) -> Result<BlockBatch, String> {
        // A keeper that has failed to answer is not waited for again.
        let reply = answer(&self.line)
            .inspect_err(|_| self.line.set_patience(Some(Duration::from_secs(1))));
        let (Reply::Batch { blocks, copied, done, .. }, descriptors) = reply? else {
            return Err(WRONG_REPLY.into());
        };
        if descriptors.len() != blocks {
            return Err("the process has too few descriptors left; raise `ulimit -n`".into());
        }
        Ok(BlockBatch { descriptors, copied, done })
    }
}

impl Delivery for Arrival {
    fn gpu(&self) -> &str {
        &self.gpu
    }

    fn next(&mut self) -> Result<BlockBatch, String> {
        let batch = self.receive()?;
        if batch.done.is_some() {
            return Ok(batch);
        }
        if !batch.descriptors.is_empty() || batch.copied > self.copied {
            (self.copied, self.since) = (batch.copied, None);
        }
        if self.since.get_or_insert_with(Instant::now).elapsed() > STALL {
            return Err(format!("the keeper has made no progress for {STALL:?}"));
        }
        self.line.send(&Request::Next, &[]).map(|()| batch)
    }

    fn end(self: Box<Self>) -> bool {
        self.line.finish()
    }
}

fn answer(line: &Line) -> Result<(Reply, Vec<OwnedFd>), String> {
    match line.receive()? {
        (Reply::Error(why), _) => Err(why),
        answer => Ok(answer),
    }
}

fn status(line: Line) -> Result<Status, String> {
    if let Reply::Status(status) = answer(&line)?.0 { Ok(status) } else { Err(WRONG_REPLY.into()) }
}
