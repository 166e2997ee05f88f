//! The code that stands in for every function of the driver, whatever its signature.
//!
//! Each function has a [`Slot`] and a stub that loads the slot's address and jumps to [`entry`].
//! The stubs of the functions in `entry_points.txt` are the library's exports. Spare ones serve the
//! functions of a newer driver. At an open gate, those that are [`uncounted`] jump to the driver.

use crate::{
    base::{contained, say},
    gate::{
        self, Barred, Nature,
        per_thread::{PerThread, Record},
        polling,
        slot::Slot,
    },
    hooks,
    libcuda::{self, Libcuda},
    settings,
};
use gpuckpt_cuda::{Code, CuResult};
use std::{
    arch::naked_asm,
    ffi::{CStr, c_int},
    mem::offset_of,
    sync::Once,
    sync::atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

const SPARES: usize = 1024;
const SPARE_STUB_SIZE: usize = 16;

static SLOTS: [Slot; EXPORTS + SPARES] = [const { Slot::new() }; _];

/// Whether a function only waits at a closed gate, and is not counted as in flight.
///
/// PyTorch asks these questions nine times for each launch, and counting them costs an eager model
/// over 0.5% of its time. One that has passed the gate can reach the driver at any point of a
/// suspend or a resume, so each must be among [`polling`]'s harmless functions, and have no hook.
const fn uncounted(name: &str) -> bool {
    matches!(
        name.as_bytes(),
        b"cuCtxGetDevice" | b"cuCtxGetDevice_v2" | b"cuDevicePrimaryCtxGetState"
    )
}

macro_rules! exports {
    ($($slot:literal $name:ident)*) => {
        const EXPORTS: usize = [$($slot),*].len();

        /// The exported names, sorted and each ending in a NUL. The index is the slot's.
        static NAMES: [&str; EXPORTS] = [$(concat!(stringify!($name), "\0")),*];
        static STUBS: [extern "C" fn(); EXPORTS] = [$($name),*];

        $(
            // SAFETY: it takes the name of the driver's function, and leaves every argument in place.
            #[unsafe(no_mangle)]
            #[unsafe(naked)]
            extern "C" fn $name() {
                naked_asm!(
                    ".if {uncounted}",
                    "mov rax, qword ptr [rip + {slots} + {offset} + {short_way}]",
                    "cmp dword ptr [rip + {state}], 0",
                    "jne 2f",
                    "test rax, rax",
                    "jz 2f",
                    "jmp rax",
                    "2:",
                    ".endif",
                    "lea r11, [rip + {slots} + {offset}]",
                    "jmp {entry}",
                    uncounted = const uncounted(stringify!($name)) as u8,
                    short_way = const offset_of!(Slot, short_way),
                    state = sym gate::STATE,
                    slots = sym SLOTS,
                    offset = const $slot * size_of::<Slot>(),
                    entry = sym entry,
                )
            }
        )*
    };
}

include!(concat!(env!("OUT_DIR"), "/exports.rs"));

/// `SPARES` stubs, `SPARE_STUB_SIZE` bytes apart.
// SAFETY: each is the same as a counted export.
#[unsafe(naked)]
extern "C" fn spare_stubs() {
    naked_asm!(
        "2:",
        ".set .Lspare, 0",
        ".rept {spares}",
        "lea r11, [rip + {slots} + ({exports} + .Lspare) * {slot_size}]",
        "jmp {entry}",
        ".set .Lspare, .Lspare + 1",
        ".org 2b + .Lspare * {stub_size}, 0xcc",
        ".endr",
        spares = const SPARES,
        exports = const EXPORTS,
        slots = sym SLOTS,
        slot_size = const size_of::<Slot>(),
        stub_size = const SPARE_STUB_SIZE,
        entry = sym entry,
    )
}

/// The exported names, in the order of their slots.
pub fn exported_names() -> impl Iterator<Item = &'static CStr> {
    NAMES.iter().map(|name| CStr::from_bytes_with_nul(name.as_bytes()).unwrap_or_default())
}

/// The slot of an exported name.
pub fn exported(name: &str) -> Option<usize> {
    NAMES.binary_search_by(|export| export.trim_end_matches('\0').cmp(name)).ok()
}

/// The driver, if the application has loaded it.
pub fn loaded_driver() -> Option<&'static Libcuda> {
    open_driver(libc::RTLD_NOLOAD)
}

/// The driver, if the machine has one.
pub fn load_driver_if_present() -> Option<&'static Libcuda> {
    open_driver(0)
}

/// The driver, for an application that has called one of our exports.
fn load_driver() -> Option<&'static Libcuda> {
    static TOLD: Once = Once::new();
    let libcuda = open_driver(0);
    if libcuda.is_none() {
        TOLD.call_once(|| say(gpuckpt_control::NO_DRIVER));
    }
    libcuda
}

/// Opens the driver, and binds each export to it. Threads that race here store the same values.
fn open_driver(flags: c_int) -> Option<&'static Libcuda> {
    static ARE_BOUND: AtomicBool = AtomicBool::new(false);
    let libcuda = libcuda::open(flags, exported_names().zip((0..).map(stub)), bind_a_spare)?;
    if !ARE_BOUND.load(Acquire) {
        if settings::get().disable {
            gate::deactivate();
        }
        for (slot, real) in libcuda.exported_functions() {
            bind(slot, real);
        }
        ARE_BOUND.store(true, Release);
    }
    Some(libcuda)
}

/// Points a slot that no function has yet at `real`, and returns its stub.
fn bind_a_spare(real: usize) -> Option<usize> {
    static NEXT: AtomicUsize = AtomicUsize::new(EXPORTS);
    let slot = Some(NEXT.fetch_add(1, Relaxed)).filter(|&slot| slot < SLOTS.len())?;
    bind(slot, real);
    Some(stub(slot))
}

/// The address that calls through a slot.
pub fn stub(slot: usize) -> usize {
    match STUBS.get(slot) {
        Some(&export) => export as usize,
        None => spare_stubs as *const () as usize + (slot - EXPORTS) * SPARE_STUB_SIZE,
    }
}

/// Points a slot at the driver's function `real`.
fn bind(slot: usize, real: usize) {
    let name = NAMES.get(slot).map_or("", |name| name.trim_end_matches('\0'));
    let base = name.strip_suffix("_ptsz").or(name.strip_suffix("_ptds"));
    let (hook, gated) = hooks::treatment(base.unwrap_or(name));
    let slot = &SLOTS[slot];
    slot.hook.store(hook, Relaxed);
    slot.gated.store(gated, Relaxed);
    slot.launches.store(hooks::launches(name), Relaxed);
    slot.waits.store(name.starts_with("cuStreamWaitValue"), Relaxed);
    slot.stand_in.store(polling::stand_in(base.unwrap_or(name), real), Relaxed);
    slot.per_thread_stream.store(base.is_some(), Relaxed);
    slot.real.store(real, Release);
    slot.short_way.store(if gated { real } else { 0 }, Release);
}

/// Comes back in `rax` and `rdx`.
#[repr(C)]
struct Route {
    target: usize,
    /// The record whose count must drop after the call.
    entered: Option<&'static Record>,
}

extern "C" fn before_call(slot: &'static Slot) -> Route {
    let mut real = slot.real();
    if real == 0 {
        real = contained(no_driver as *const () as usize, || resolve(slot));
    }
    if !gate::is_active() {
        return Route { target: real, entered: None };
    }
    let stand_in = slot.stand_in.load(Relaxed);
    let nature = Nature {
        launches: slot.launches.load(Relaxed),
        waits: slot.waits.load(Relaxed),
        polls: stand_in != 0,
    };
    let entered = match slot.gated.load(Relaxed).then(|| gate::enter(nature)).transpose() {
        Ok(entered) => entered,
        Err(Barred::Poll) => return Route { target: stand_in, entered: None },
        Err(Barred::Refused) => {
            return Route { target: deinitialized as *const () as usize, entered: None };
        }
    };
    let hook = slot.hook.load(Relaxed);
    let target = if hook != 0 && hooks::prepare(slot) { hook } else { real };
    Route { target, entered }
}

/// The target of a slot that is not bound yet.
#[cold]
fn resolve(slot: &Slot) -> usize {
    match (load_driver(), slot.real()) {
        (None, _) => no_driver as *const () as usize,
        (Some(_), 0) => not_in_this_driver as *const () as usize,
        (Some(_), real) => real,
    }
}

extern "C" fn no_driver() -> CuResult {
    Err(Code::NO_DEVICE)
}

extern "C" fn deinitialized() -> CuResult {
    Err(Code::DEINITIALIZED)
}

extern "C" fn not_in_this_driver() -> CuResult {
    Err(Code::NOT_SUPPORTED)
}

/// Makes the call of the slot in `r11`, inside the gate.
///
/// The short way does what [`before_call`] does for a bound slot, a known thread and an open gate,
/// without saving a register or running a fence. Everything else takes the long way.
///
/// The frame holds, from `rsp` up: a copy of 128 bytes of stack arguments (the driver's widest
/// function has 40), 8 vector registers, 6 integer registers, and the record that was entered.
// SAFETY: it follows the System V ABI, and the target sees the arguments that the caller passed.
// Past a shorter argument list, the copy reads the caller's own frames.
#[unsafe(naked)]
extern "C" fn entry() {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "sub rsp, 320",
        // The short way.
        "mov r10, qword ptr [rip + gpuckpt_per_thread@gottpoff]",
        "mov rax, qword ptr fs:[r10 + {record}]",
        "test rax, rax",
        "jz 6f",
        "cmp qword ptr [r11 + {short_way}], 0",
        "je 6f",
        "inc dword ptr [rax]",
        "cmp dword ptr [rip + {state}], 0",
        "jne 5f",
        "mov [rsp + 304], rax",
        "mov rax, [r11 + {hook}]",
        "test rax, rax",
        "jz 2f",
        "cmp qword ptr fs:[r10 + {hooked}], 0",
        "jne 2f",
        "mov qword ptr fs:[r10 + {hooked}], r11",
        "jmp 3f",
        "2:",
        "mov rax, [r11 + {short_way}]",
        // The call of the target in `rax`. Whole words, which the caller has just stored as such.
        "3:",
        ".irp n, 0,1,2,3,4,5,6,7",
        "movq xmm8, qword ptr [rbp + 16 + 16 * \\n]",
        "movhps xmm8, qword ptr [rbp + 24 + 16 * \\n]",
        "movups [rsp + 16 * \\n], xmm8",
        ".endr",
        "call rax",
        "mov r10, [rsp + 304]",
        "test r10, r10",
        "jz 4f",
        "dec dword ptr [r10]",
        "4:",
        ".cfi_remember_state",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_restore_state",
        "5:",
        "dec dword ptr [rax]",
        // The long way.
        "6:",
        ".irp n, 0,1,2,3,4,5,6,7",
        "movups [rsp + 128 + 16 * \\n], xmm\\n",
        ".endr",
        "mov [rsp + 256], rdi",
        "mov [rsp + 264], rsi",
        "mov [rsp + 272], rdx",
        "mov [rsp + 280], rcx",
        "mov [rsp + 288], r8",
        "mov [rsp + 296], r9",
        "mov rdi, r11",
        "call {before_call}",
        "mov [rsp + 304], rdx",
        ".irp n, 0,1,2,3,4,5,6,7",
        "movups xmm\\n, [rsp + 128 + 16 * \\n]",
        ".endr",
        "mov rdi, [rsp + 256]",
        "mov rsi, [rsp + 264]",
        "mov rdx, [rsp + 272]",
        "mov rcx, [rsp + 280]",
        "mov r8, [rsp + 288]",
        "mov r9, [rsp + 296]",
        "jmp 3b",
        ".cfi_endproc",
        record = const offset_of!(PerThread, record),
        hooked = const offset_of!(PerThread, hooked),
        short_way = const offset_of!(Slot, short_way),
        hook = const offset_of!(Slot, hook),
        state = sym gate::STATE,
        before_call = sym before_call,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_exported_name_finds_its_own_slot() {
        for (slot, name) in NAMES.iter().enumerate() {
            assert_eq!(exported(name.trim_end_matches('\0')), Some(slot), "{name}");
        }
    }

    #[test]
    fn every_hooked_name_is_exported() {
        for name in hooks::hooked_names() {
            assert!(exported(name).is_some(), "{name}");
        }
    }

    #[test]
    fn every_function_that_waits_in_the_engine_has_a_hook() {
        let names = NAMES.iter().map(|name| name.trim_end_matches('\0'));
        for name in names.filter(|name| !name.ends_with("_ptsz")) {
            let waits = hooks::SELF_GATED.iter().any(|start| name.starts_with(start));
            assert!(!waits || hooks::treatment(name).0 != 0, "{name}");
        }
    }

    #[test]
    fn an_uncounted_function_is_harmless_and_has_no_hook() {
        let names = NAMES.iter().map(|name| name.trim_end_matches('\0'));
        let names = Vec::from_iter(names.filter(|name| uncounted(name)));
        assert_eq!(names.len(), 3);
        for name in names {
            let real = 1;
            assert_eq!(polling::stand_in(name, real), real, "{name}");
            assert_eq!(hooks::treatment(name), (0, true), "{name}");
        }
    }
}
