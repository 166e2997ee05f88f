//! The `dlsym` hook. The other two routes to a driver function are the exports in `trampoline`,
//! and `cuGetProcAddress` in `hooks`.

use crate::{
    base::{
        contained,
        next::{next_dlsym, real_dlsym},
    },
    gate,
    interpose::trampoline,
};
use std::ffi::{CStr, c_char, c_void};

/// Comes back in `rax` and `rdx`.
#[repr(C)]
struct Answer {
    address: usize,
    /// Non-zero if the answer is instead that of the function at this address.
    jump_to: usize,
}

/// `dlsym` finds its caller by the return address, so the real one is jumped to and not called.
// SAFETY: it keeps the System V ABI, and restores both arguments before the jump.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!(
        "push rdi",
        "push rsi",
        "push rax",
        "call {answer}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "test rdx, rdx",
        "jz 2f",
        "jmp rdx",
        "2:",
        "ret",
        answer = sym answer,
    )
}

unsafe extern "C" fn answer(handle: *mut c_void, name: *const c_char) -> Answer {
    // SAFETY: `dlsym` takes a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    let name = name.filter(|name| matches!(name.to_bytes(), [b'c', b'u', b'A'..=b'Z', ..]));
    // SAFETY: the handle is what the application gave to `dlsym`.
    match name.and_then(|name| contained(None, || unsafe { driver_function(handle, name) })) {
        Some(address) => Answer { address, jump_to: 0 },
        None => Answer { address: 0, jump_to: next_dlsym() },
    }
}

/// The answer for a name like the driver's, or `None` if the lookup is somebody else's.
///
/// # Safety
/// `handle` must be valid for `dlsym`.
unsafe fn driver_function(handle: *mut c_void, name: &CStr) -> Option<usize> {
    // SAFETY: it is called with the caller's handle or a pseudo-handle.
    let find = |handle| unsafe { real_dlsym(handle, name) }.expose_provenance();
    let by_scope = handle == libc::RTLD_DEFAULT || handle == libc::RTLD_NEXT;
    let found = find(if by_scope { libc::RTLD_DEFAULT } else { handle });
    let is_our_export =
        trampoline::exported(name.to_str().ok()?).map(trampoline::stub) == Some(found);
    match trampoline::loaded_driver().and_then(|libcuda| Some((libcuda, libcuda.function(name)?))) {
        // The caller's own scope may hold a driver that the global one lacks.
        Some((libcuda, real)) if is_our_export || found == real || (by_scope && found == 0) => {
            Some(if gate::is_active() { libcuda.stub_for(real) } else { real })
        }
        // Our export must not pass for a driver that is not there.
        None if is_our_export => Some(find(libc::RTLD_NEXT)),
        _ => None,
    }
}
