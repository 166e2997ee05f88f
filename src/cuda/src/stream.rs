//! A stream for copies of our own.

use crate::{CallError, Code, Driver, Stream, api::output, retry_once};

const NON_BLOCKING: u32 = 1;

/// A stream in the current context. Dropping it waits for its work.
pub(crate) struct OwnStream<'a> {
    driver: &'a Driver,
    pub handle: Stream,
}

impl<'a> OwnStream<'a> {
    /// A GPU that has no room for another stream gets the legacy one.
    pub fn new(driver: &'a Driver) -> Result<Self, CallError> {
        let handle = match output(|stream| driver.cuStreamCreate(stream, NON_BLOCKING)) {
            Err(error) if error.code == Code::OUT_OF_MEMORY => Stream::LEGACY,
            created => created?,
        };
        Ok(Self { driver, handle })
    }

    pub fn finish(&self) -> Result<(), CallError> {
        self.driver.cuStreamSynchronize(self.handle)
    }
}

impl Drop for OwnStream<'_> {
    fn drop(&mut self) {
        // The driver notes a failure, and the memory that the stream uses then stays.
        let _ = self.driver.finish(self.handle);
        if self.handle != Stream::LEGACY {
            let _ = retry_once(|| self.driver.cuStreamDestroy_v2(self.handle));
        }
    }
}
