//! An upload on a thread of its own, and its way to the process in batches.

use super::{HeldImage, gpu::KeeperGpu, upload::Upload};
use crate::{
    line::Line,
    messages::{Reply, Request},
};
use gpuckpt_control::wire::MAX_DESCRIPTORS;
use gpuckpt_cuda::retry_once;
use gpuckpt_transfer::{Traffic, UploadRequest};
use std::{
    os::fd::AsFd,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// The longest that a batch is waited for before an empty one goes.
const TICK: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_micros(200);
/// The driver makes no memory during parts of a restore. So the process starts that only once one
/// block in this many is made, which keeps the link busy meanwhile.
const HEAD_START: usize = 8;

/// Dropping it stops the copies, and lets go of the memory.
pub(super) struct Job {
    upload: Arc<Upload>,
    /// `None` once it has been waited for.
    worker: Option<JoinHandle<Result<Traffic, String>>>,
}

impl Job {
    pub fn start(
        keeper_gpu: &'static KeeperGpu,
        request: UploadRequest,
        source: HeldImage,
    ) -> Result<Self, String> {
        let failed = |error: &dyn std::fmt::Display| format!("the keeper's upload failed: {error}");
        let upload = Arc::new(Upload::new(keeper_gpu, request).map_err(|error| failed(&error))?);
        let running = upload.clone();
        let run = move || {
            let result = running.run(&source.image, &source.index).map_err(|error| failed(&error));
            if let Err(why) = &result {
                tracing::warn!("{why}");
                if let Err(error) = retry_once(|| keeper_gpu.check()) {
                    tracing::error!("the keeper ends, since its context has: {error}");
                    std::process::exit(1);
                }
            }
            result
        };
        let worker = thread::Builder::new().spawn(run).map_err(|error| failed(&error))?;
        Ok(Self { upload, worker: Some(worker) })
    }

    pub fn request(&self) -> &UploadRequest {
        &self.upload.request
    }

    /// Waits until it has taken all of its memory, or has failed.
    pub fn await_blocks(&self) {
        while !self.has_ended() && self.upload.made() < self.request().blocks.len() {
            thread::sleep(POLL);
        }
    }

    /// Sends a batch each time that the process asks. The first is empty.
    pub fn deliver(mut self, line: &Line) -> Result<(), String> {
        let (upload, mut sent) = (self.upload.clone(), 0);
        let count = upload.request.blocks.len();
        let batch = |blocks, done| Reply::Batch {
            gpu: upload.request.gpu.clone(),
            blocks,
            copied: upload.copied(),
            done,
        };
        self.wait(|| upload.made() >= count.div_ceil(HEAD_START));
        line.send(&batch(0, None), &[])?;
        while sent < count || self.worker.is_some() {
            let (Request::Next, _) = line.receive()? else {
                return Err("an upload is under way".into());
            };
            self.wait(|| upload.made() > sent);
            let has_ended = self.has_ended();
            let end = upload.made().min(sent + MAX_DESCRIPTORS);
            let descriptors = upload.export(sent..end).map_err(|error| error.to_string())?;
            let done = (has_ended && end == upload.made()).then(|| self.join()).transpose()?;
            line.send(
                &batch(end - sent, done),
                &Vec::from_iter(descriptors.iter().map(AsFd::as_fd)),
            )?;
            sent = end;
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.worker.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn wait(&self, is_ready: impl Fn() -> bool) {
        let start = Instant::now();
        while !is_ready() && !self.has_ended() && start.elapsed() < TICK {
            thread::sleep(POLL);
        }
    }

    fn join(&mut self) -> Result<Traffic, String> {
        let joined = self.worker.take().and_then(|worker| worker.join().ok());
        joined.unwrap_or_else(|| Err("the keeper panicked, which is a bug".into()))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.upload.cancel();
        let _ = self.join();
    }
}
