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
                    let $call = super::Call { slot, function: real, real: || real($($arg),*) };
                    $body
                })
            }
        )*
    };
}

mod capabilities;
mod checkpoint;
mod context;
mod copy;
mod handles;
mod interop;
mod memory;
mod pointers;
mod pools;
mod start;

use crate::{
    base::{contained, ptr::Ptr},
    gate::{per_thread, slot::Slot},
    runtime,
};
use gpuckpt_cuda::{Address, Code, CuResult, Stream};
use gpuckpt_engine::Memory;

const TABLES: &[&[(&[&str], *const ())]] = &[
    capabilities::HOOKS,
    checkpoint::HOOKS,
    context::HOOKS,
    copy::HOOKS,
    handles::HOOKS,
    interop::HOOKS,
    memory::HOOKS,
    pointers::HOOKS,
    pools::HOOKS,
    start::HOOKS,
];

/// The starts of the names that do not pass the gate. They touch no GPU, and a program that has
/// suspended itself needs them to come back.
const UNGATED: &[&str] = &["cuCheckpoint", "cuDriverGetVersion", "cuGetError", "cuGetProcAddress"];

/// The starts of the names whose hooks wait in the engine instead of at the gate, and there also
/// keep the gate from closing.
pub const SELF_GATED: &[&str] = &[
    "cuCtxDestroy",
    "cuCtxDetach",
    "cuDevicePrimaryCtxRelease",
    "cuDevicePrimaryCtxReset",
    "cuStreamBeginCapture",
    "cuStreamBeginRecapture",
];

/// The starts of the names that give the GPU work which another process's work may wait for.
const LAUNCHING: &[&str] = &[
    "cuGraphLaunch",
    "cuLaunch",
    "cuMemcpy",
    "cuMemset",
    "cuStreamBatchMemOp",
    "cuStreamWaitValue",
    "cuStreamWriteValue",
];

/// Whether a function may give the GPU work, as one whose name is not known may.
pub fn launches(name: &str) -> bool {
    name.is_empty() || LAUNCHING.iter().any(|start| name.starts_with(start))
}

#[cfg(test)]
pub fn hooked_names() -> impl Iterator<Item = &'static str> {
    TABLES.iter().copied().flatten().flat_map(|(names, _)| *names).copied()
}

/// A function's hook, or 0, and whether it passes the gate.
pub fn treatment(name: &str) -> (usize, bool) {
    let hook = TABLES.iter().copied().flatten().find(|(names, _)| names.contains(&name));
    (
        hook.map_or(0, |(_, hook)| hook.expose_provenance()),
        !UNGATED.iter().chain(SELF_GATED).any(|start| name.starts_with(start)),
    )
}

/// Tells the hook that is about to run which function it stands for. Returns false inside another
/// hook, where the caller is a profiler's callback and the engine may be locked.
#[inline]
pub fn prepare(slot: &'static Slot) -> bool {
    per_thread::with(|own| own.hooked.get().is_none() && own.hooked.replace(Some(slot)).is_none())
}

#[inline]
fn run(hook: impl FnOnce(&'static Slot) -> CuResult) -> CuResult {
    per_thread::with(|own| {
        let result = contained(Err(Code::UNKNOWN), || hook(own.hooked.get().ok_or(Code::UNKNOWN)?));
        own.hooked.set(None);
        result
    })
}

/// One call of the application.
struct Call<F, R> {
    slot: &'static Slot,
    /// The driver's function, for a call with other arguments.
    function: R,
    real: F,
}

impl<F: Fn() -> CuResult, R> Call<F, R> {
    fn real(&self) -> CuResult {
        (self.real)()
    }

    /// Makes the driver's call, and reads its output.
    fn output<T: Copy>(&self, output: Ptr<T>) -> Result<T, Code> {
        self.real().and_then(|()| output.get())
    }

    /// Hands the call to the engine, or to the driver if CUDA has not started.
    fn with_memory(&self, serve: impl FnOnce(&Memory) -> CuResult) -> CuResult {
        runtime::get().map_or_else(|| self.real(), |runtime| serve(runtime.memory))
    }

    /// Makes the driver's call, and tells the engine if it succeeds.
    fn then(&self, note: impl FnOnce(&Memory)) -> CuResult {
        self.with_memory(|memory| self.real().map(|()| note(memory)))
    }

    /// For a call that outputs an address. `serve` gets the driver's way to one.
    fn allocating(
        &self,
        address: Ptr<Address>,
        serve: impl FnOnce(&Memory, &dyn Fn() -> Result<Address, Code>) -> Result<Address, Code>,
    ) -> CuResult {
        if address.is_null() {
            return self.real();
        }
        self.with_memory(|memory| address.set(serve(memory, &|| self.output(address))?))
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
