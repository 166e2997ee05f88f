//! Comes before each call that shares memory, since the driver will not share what the keeper made.

use crate::{gate, runtime};
use gpuckpt_cuda::{Code, CuResult, MemHandle, Span};
use gpuckpt_engine::{Foreign, Memory};

/// A cycle that comes between the move and the call can bring the keeper's memory back.
const TRIES: usize = 8;

/// Makes sure that the memory in `span` is the process's own.
pub fn of_range(span: Span) -> CuResult {
    make_own(|memory| memory.foreign_in(span))
}

/// The same for that behind a handle.
pub fn of_handle(handle: MemHandle) -> CuResult {
    make_own(|memory| memory.foreign_behind(handle).into_iter().collect())
}

fn make_own(find: impl Fn(&Memory) -> Vec<Foreign>) -> CuResult {
    let Some(runtime) = runtime::get() else { return Ok(()) };
    for _ in 0..TRIES {
        let wanted = find(runtime.memory);
        if wanted.is_empty() {
            return Ok(());
        }
        gate::outside(|| {
            runtime.lifecycle.make_own(&wanted).map_err(|cause| {
                tracing::warn!(
                    "memory from the keeper must be copied before it is shared, but {cause}"
                );
                cause.code()
            })
        })?;
    }
    Err(Code::NOT_READY)
}
