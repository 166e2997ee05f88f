//! What every driver call needs to know about its thread.
//!
//! In a shared library each use of `thread_local!` is a call into the loader. This block lies at a
//! fixed offset from the thread pointer instead, as a preloaded library may arrange. It has no
//! destructor, so it still works in the destructors of the application.

use crate::gate::slot::Slot;
use std::{
    arch::{asm, global_asm},
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicU32},
};

/// One thread's place in the gate.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Record {
    /// How many calls the thread is inside. The trampoline finds it at the record's start.
    pub(super) depth: AtomicU32,
    pub(super) taken: AtomicBool,
}

/// All zeros is its first value.
pub struct PerThread {
    /// The thread's place in the gate.
    pub record: Cell<Option<&'static Record>>,
    /// The slot whose hook the thread is in.
    pub hooked: Cell<Option<&'static Slot>>,
}

global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".globl gpuckpt_per_thread",
    ".hidden gpuckpt_per_thread",
    ".balign {align}",
    "gpuckpt_per_thread:",
    ".zero {size}",
    ".popsection",
    align = const align_of::<PerThread>(),
    size = const size_of::<PerThread>(),
);

/// Lends the calling thread's block.
#[inline(always)]
pub fn with<T>(work: impl FnOnce(&PerThread) -> T) -> T {
    let block: *const PerThread;
    // SAFETY: this is the initial-exec sequence of the x86-64 ABI, and it only reads.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:0",
            "add {0}, qword ptr [rip + gpuckpt_per_thread@gottpoff]",
            out(reg) block,
            options(nostack, readonly),
        );
    }
    // SAFETY: the block is valid from zeros, lives as long as the thread, and is lent to no other.
    work(unsafe { &*block })
}
