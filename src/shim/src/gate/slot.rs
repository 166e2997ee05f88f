//! What the trampoline and the hooks know of each driver function.

use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Acquire, Relaxed},
};

/// Where one function's calls go.
pub struct Slot {
    /// The driver's function, or 0 until it is known.
    pub real: AtomicUsize,
    /// Our function that is called instead, or 0.
    pub hook: AtomicUsize,
    pub gated: AtomicBool,
    /// The same as `real` for a gated function, once all the rest is set. Otherwise 0.
    pub short_way: AtomicUsize,
    pub launches: AtomicBool,
    pub waits: AtomicBool,
    /// What answers while the process waits to be woken, or 0 if the call needs the GPU.
    pub stand_in: AtomicUsize,
    pub per_thread_stream: AtomicBool,
}

impl Slot {
    pub const fn new() -> Self {
        Self {
            real: AtomicUsize::new(0),
            hook: AtomicUsize::new(0),
            gated: AtomicBool::new(false),
            short_way: AtomicUsize::new(0),
            launches: AtomicBool::new(false),
            waits: AtomicBool::new(false),
            stand_in: AtomicUsize::new(0),
            per_thread_stream: AtomicBool::new(false),
        }
    }

    /// The driver's function.
    pub fn real(&self) -> usize {
        self.real.load(Acquire)
    }

    /// Whether the null stream means the per-thread one in this variant of the function.
    pub fn has_per_thread_stream(&self) -> bool {
        self.per_thread_stream.load(Relaxed)
    }
}
