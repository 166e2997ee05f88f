//! The application's contexts, and the captures that are open in them.

use crate::memory::sync_lock::{Section, SyncLock};
use gpuckpt_cuda::{CallError, Context, CuResult, Device, Driver, Stream};
use parking_lot::Mutex;
use std::collections::BTreeMap;

/// A stream, told apart from other threads' where the handle is the per-thread one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamKey(Stream, i32);

impl From<Stream> for StreamKey {
    fn from(stream: Stream) -> Self {
        let thread = || rustix::thread::gettid().as_raw_nonzero().get();
        Self(stream, if stream == Stream::PER_THREAD { thread() } else { 0 })
    }
}

pub(crate) struct Contexts {
    driver: &'static Driver,
    /// Those from `cuCtxCreate`. The driver is asked for the primary ones, since the CUDA runtime
    /// retains them through a private interface.
    created: Mutex<BTreeMap<Context, Device>>,
    captures: Mutex<BTreeMap<StreamKey, (Option<Context>, Section)>>,
    pub sync_lock: SyncLock,
}

impl Contexts {
    pub fn new(driver: &'static Driver) -> Self {
        Self {
            driver,
            created: Mutex::default(),
            captures: Mutex::default(),
            sync_lock: SyncLock::default(),
        }
    }

    pub fn created(&self, context: Context, device: Device) {
        self.created.lock().insert(context, device);
    }

    pub fn ended(&self, context: Context) {
        self.created.lock().remove(&context);
        self.captures.lock().retain(|_, (owner, _)| *owner != Some(context));
    }

    /// How many contexts from `cuCtxCreate` are on `device`. This makes no driver call.
    pub fn created_on(&self, device: Device) -> usize {
        self.created.lock().values().filter(|of| **of == device).count()
    }

    /// Whether the end of `context` will be seen. That is not so for a green context.
    pub fn is_followed(&self, context: Context, device: Device) -> bool {
        self.created.lock().contains_key(&context)
            || self.driver.active_primary(device) == Ok(Some(context))
    }

    /// Every context that exists, the primary ones first.
    pub fn live(&self) -> Result<Vec<(Context, Device)>, CallError> {
        let mut live = Vec::new();
        for device in self.driver.devices()? {
            live.extend(self.driver.active_primary(device)?.map(|context| (context, device)));
        }
        live.extend(self.created.lock().iter().map(|(&context, &device)| (context, device)));
        Ok(live)
    }

    /// Runs `begin`. The gate cannot close from before it starts until the capture has ended.
    pub fn begin_capture(&self, stream: Stream, begin: impl FnOnce() -> CuResult) -> CuResult {
        let section = self.sync_lock.section()?;
        begin()?;
        let context = self.driver.current().ok().map(|(context, _)| context);
        self.captures.lock().insert(stream.into(), (context, section));
        Ok(())
    }

    /// Runs `end`, which may close the capture on `stream`. `is_over` says whether it did.
    pub fn end_capture(
        &self,
        stream: Stream,
        end: impl FnOnce() -> CuResult,
        is_over: impl FnOnce(CuResult) -> bool,
    ) -> CuResult {
        // Taken out first, since another thread may reuse the handle as soon as `end` has run.
        let capture = self.captures.lock().remove(&stream.into());
        let result = end();
        if let Some(capture) = capture.filter(|_| !is_over(result)) {
            self.captures.lock().insert(stream.into(), capture);
        }
        result
    }
}
