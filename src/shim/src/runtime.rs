//! The driver and the engine of a process that has started CUDA.

use gpuckpt_cuda::Driver;
use gpuckpt_engine::{Lifecycle, Memory};
use std::sync::OnceLock;

pub struct Runtime {
    pub driver: &'static Driver,
    pub memory: &'static Memory,
    pub lifecycle: Lifecycle,
}

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// The runtime, once CUDA has started.
#[inline]
pub fn get() -> Option<&'static Runtime> {
    RUNTIME.get()
}

/// Makes the runtime, and returns it to the first caller only. Other callers wait for `make`.
pub fn create(make: impl FnOnce() -> Runtime) -> Option<&'static Runtime> {
    let mut is_first = false;
    let runtime = RUNTIME.get_or_init(|| {
        is_first = true;
        make()
    });
    is_first.then_some(runtime)
}
