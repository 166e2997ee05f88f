//! The driver functions that need more than the gate. A hook converts, and calls the engine.

/// Defines hooks, and the module's `HOOKS` table.
///
/// `fn name["cuA", "cuB"](call; arguments) { .. }` stands in for those functions and for their
/// per-thread-stream variants. In the body, `call.real()` makes the driver's call as it came.
macro_rules! hooks {
    ($(
        $(#[$doc:meta])*
        fn $name:ident[$($export:literal),+]($call:ident; $($arg:ident: $ty:ty),*) $body:block
    )*) => {
        pub const HOOKS: &[(&[&str], *const ())] = &[$((&[$($export),+], $name as *const ())),*];

        $(
            $(#[$doc])*
            extern "C" fn $name($($arg: $ty),*) -> gpuckpt_cuda::CuResult {
                super::run(|slot| {
                    type Real = extern "C" fn($($ty),*) -> gpuckpt_cuda::CuResult;
                    // SAFETY: the slot is bound to a function that this hook lists, and which has
                    // the hook's signature.
                    let real = unsafe { std::mem::transmute::<usize, Real>(slot.real()) };
                    let $call = super::Call { slot, real: || real($($arg),*) };
                    $body
                })
            }
        )*
    };
}

mod checkpoint;
mod context;
mod copy;
mod memory;
mod start;

use crate::{contained, runtime, trampoline::Slot};
use gpuckpt_cuda::{Code, CuResult, Stream};
use gpuckpt_engine::Memory;
use std::cell::Cell;

const TABLES: &[&[(&[&str], *const ())]] =
    &[checkpoint::HOOKS, context::HOOKS, copy::HOOKS, memory::HOOKS, start::HOOKS];

/// The starts of the names that do not pass the gate.
const UNGATED: &[&str] = &[
    // These touch no GPU, and a program that has suspended itself needs them to come back.
    "cuCheckpoint",
    "cuDriverGetVersion",
    "cuGetError",
    "cuGetProcAddress",
    // These wait in the engine instead, where they also keep the gate from closing.
    "cuCtxDestroy",
    "cuCtxDetach",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuStreamBeginCapture",
    "cuStreamBeginRecapture",
];

/// A function's hook, or 0, and whether it passes the gate.
pub fn treatment(name: &str) -> (usize, bool) {
    let hook = TABLES.iter().copied().flatten().find(|(names, _)| names.contains(&name));
    (
        hook.map_or(0, |(_, hook)| hook.expose_provenance()),
        !UNGATED.iter().any(|start| name.starts_with(start)),
    )
}

thread_local! {
    /// The slot whose hook this thread is in.
    static CURRENT: Cell<Option<&'static Slot>> = const { Cell::new(None) };
}

/// Tells the hook that is about to run which function it stands for. Returns false inside another
/// hook, where the caller is a profiler's callback and the engine may be locked.
#[inline]
pub fn prepare(slot: &'static Slot) -> bool {
    CURRENT.with(|current| current.get().is_none() && current.replace(Some(slot)).is_none())
}

#[inline]
fn run(hook: impl FnOnce(&'static Slot) -> CuResult) -> CuResult {
    CURRENT.with(|current| {
        let result = contained(Err(Code::UNKNOWN), || hook(current.get().ok_or(Code::UNKNOWN)?));
        current.set(None);
        result
    })
}

/// One call of the application.
struct Call<F> {
    slot: &'static Slot,
    real: F,
}

impl<F: Fn() -> CuResult> Call<F> {
    fn real(&self) -> CuResult {
        (self.real)()
    }

    /// Hands the call to the engine, or to the driver if CUDA has not started.
    fn with_memory(&self, serve: impl FnOnce(&Memory) -> CuResult) -> CuResult {
        runtime::get().map_or_else(|| self.real(), |runtime| serve(runtime.memory))
    }

    /// The stream that the application means, in a form that every variant reads alike.
    fn stream(&self, stream: Stream) -> Stream {
        match stream {
            Stream::NULL if self.slot.has_per_thread_stream() => Stream::PER_THREAD,
            Stream::NULL => Stream::LEGACY,
            stream => stream,
        }
    }
}

/// A pointer argument. Only C callers make one, and the driver's API has them pass null or a
/// pointer that is valid for the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Ptr<T>(*mut T);

impl<T: Copy> Ptr<T> {
    fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Reads an input, or an output that the driver has written.
    fn get(self) -> Result<T, Code> {
        self.nth(0)
    }

    /// Reads from an array that the call says is longer than `index`.
    fn nth(self, index: usize) -> Result<T, Code> {
        // SAFETY: see the type.
        (!self.is_null())
            .then(|| unsafe { self.0.add(index).read_unaligned() })
            .ok_or(Code::INVALID_VALUE)
    }

    /// Writes an output.
    fn set(self, value: T) -> CuResult {
        // SAFETY: see the type.
        (!self.is_null())
            .then(|| unsafe { self.0.write_unaligned(value) })
            .ok_or(Code::INVALID_VALUE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_hooked_name_is_exported() {
        for name in TABLES.iter().copied().flatten().flat_map(|(names, _)| *names) {
            assert!(crate::trampoline::exported(name).is_some(), "{name}");
        }
    }

    #[test]
    fn every_function_that_waits_in_the_engine_has_a_hook() {
        let names = crate::trampoline::NAMES.iter().map(|name| name.trim_end_matches('\0'));
        for name in names.filter(|name| !name.ends_with("_ptsz")) {
            let waits = UNGATED[4..].iter().any(|start| name.starts_with(start));
            assert!(!waits || treatment(name).0 != 0, "{name}");
        }
    }
}
