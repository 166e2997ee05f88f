//! Makes the contexts smaller for the driver's checkpoint, or to make room beside them.
//!
//! Half of an empty context is the stacks of all the threads that the GPU could run. No kernel is
//! running, so they hold nothing, and the driver itself resizes them whenever a launch needs more.

use crate::Memory;
use gpuckpt_cuda::{CallError, Context, Driver};

/// The stack sizes to put back.
#[derive(Default)]
pub(crate) struct Shrunk(Vec<(Context, usize)>);

impl Shrunk {
    /// A context that refuses stays as it is.
    pub fn shrink(&mut self, memory: &Memory) {
        let driver = memory.driver;
        for (context, _) in memory.contexts.live().unwrap_or_default() {
            if !self.0.iter().any(|&(shrunk, _)| shrunk == context)
                && let Ok(size) = driver.stack_size(context)
            {
                // A call that reports a failure may have changed the size all the same.
                self.0.push((context, size));
                let _ = driver.set_stack_size(context, 0);
            }
        }
    }

    /// A context that has its size already cannot fail. After a failure it can be called again.
    pub fn grow(&mut self, driver: &Driver) -> Result<(), CallError> {
        while let Some(&(context, size)) = self.0.last() {
            if let Err(error) = driver.set_stack_size(context, size)
                && driver.stack_size(context) != Ok(size)
            {
                return Err(error);
            }
            self.0.pop();
        }
        Ok(())
    }
}
