//! Catches the calls of a library that is loaded with `RTLD_DEEPBIND`.
//!
//! Such a library prefers its own dependencies to the preloaded library: it binds to the driver's
//! functions, and to the C library's own `dlsym`. Both ways lead through the driver's table of dynamic
//! symbols. So before the first such library is loaded, each entry there is pointed at our stub. That also
//! covers the library's constructors, its dependencies, and whatever it loads itself.

use crate::{
    base::{contained, loaded_objects, next::Next, say},
    gate,
    interpose::trampoline,
    libcuda::Libcuda,
    settings,
};
use libc::{Elf64_Sym, c_char, c_int, c_void};
use parking_lot::Mutex;
use rustix::mm::{MprotectFlags, mprotect};
use std::{
    io,
    mem::MaybeUninit,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

/// Has `dladdr1` give the symbol's entry.
const RTLD_DL_SYMENT: c_int = 1;
const PAGE: usize = 4096;

static NEXT_DLOPEN: Next = Next::new(c"dlopen");

/// `dlopen` searches its caller's `RUNPATH`, and finds that by the return address. So the real one is
/// jumped to and not called.
// SAFETY: it keeps the System V ABI, and restores both arguments before the jump.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
#[unsafe(naked)]
unsafe extern "C" fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    std::arch::naked_asm!(
        "push rdi",
        "push rsi",
        "push rax",
        "mov edi, esi",
        "call {prepare}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        prepare = sym prepare,
    )
}

/// Returns the real `dlopen`.
extern "C" fn prepare(flags: c_int) -> *mut c_void {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if flags & libc::RTLD_DEEPBIND != 0 && !IS_DONE.load(SeqCst) {
        contained((), || {
            if settings::get().disable {
                return;
            }
            // The library may be what first loads the driver, or load it later behind our back.
            let Some(libcuda) = trampoline::load_driver_if_present().filter(|_| gate::is_active())
            else {
                return;
            };
            if let Err(error) = redirect_symbols(libcuda) {
                say(format_args!(
                    "cannot catch the CUDA calls of a library with RTLD_DEEPBIND: {error}; \
                     do not suspend this process"
                ));
            }
            IS_DONE.store(true, SeqCst);
        });
    }
    NEXT_DLOPEN.get()
}

/// Threads may do this side by side, and never wait for each other while they need the loader's lock.
fn redirect_symbols(libcuda: &Libcuda) -> io::Result<()> {
    let segments = loaded_objects::segments();
    for name in trampoline::exported_names() {
        let Some(real) = libcuda.function(name) else { continue };
        let stub = libcuda.stub_for(real);
        // Several names can share one function.
        while let Some((entry, base)) = entry_of(real).filter(|_| stub != real) {
            let segment = segments.iter().find(|segment| segment.range.contains(&entry.addr()));
            let protection = segment.ok_or(io::ErrorKind::NotFound)?.protection;
            set_value(entry, stub.wrapping_sub(base) as u64, protection)?;
        }
    }
    Ok(())
}

/// An entry in its library's symbol table that has exactly this address, and that library's base.
fn entry_of(address: usize) -> Option<(*mut Elf64_Sym, usize)> {
    let (mut info, mut entry) = (MaybeUninit::<libc::Dl_info>::zeroed(), std::ptr::null_mut());
    // SAFETY: the address is only compared, and both outputs are writable.
    unsafe {
        libc::dladdr1(address as *const c_void, info.as_mut_ptr(), &mut entry, RTLD_DL_SYMENT)
    };
    // SAFETY: the structure is all pointers, which are null unless the call has set them.
    let info = unsafe { info.assume_init() };
    (info.dli_saddr.addr() == address && !entry.is_null())
        .then(|| (entry.cast(), info.dli_fbase.addr()))
}

/// The loader adds the library's base to the value, and the sum wraps round.
fn set_value(entry: *mut Elf64_Sym, value: u64, protection: MprotectFlags) -> io::Result<()> {
    static WRITING: Mutex<()> = Mutex::new(());
    let field = entry.wrapping_byte_add(std::mem::offset_of!(Elf64_Sym, st_value)).cast::<u64>();
    let page = field.map_addr(|address| address & !(PAGE - 1)).cast();
    let _writing = WRITING.lock();
    // SAFETY: the page is a private mapping of the driver's file, and keeps all the rights that it has.
    unsafe { mprotect(page, PAGE, protection | MprotectFlags::WRITE) }?;
    // SAFETY: the field is aligned and now writable. A lookup that races with this finds the function or
    // its stub.
    unsafe { AtomicU64::from_ptr(field) }.store(value, SeqCst);
    // SAFETY: these are the rights that the page had.
    Ok(unsafe { mprotect(page, PAGE, protection) }?)
}
