//! Finds the functions that this library's exports hide.

use std::{
    ffi::{CStr, c_char, c_void},
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed},
};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The address of the C library's `dlsym`. It does not allocate, since allocators call `dlsym`.
pub fn next_dlsym() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    if NEXT.load(Relaxed) == 0 {
        // SAFETY: the strings are valid. Every glibc for x86-64 has this version.
        let next =
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) };
        NEXT.store(next.expose_provenance(), Relaxed);
    }
    NEXT.load(Relaxed)
}

/// `dlsym` without the hook. The pseudo-handles are relative to this library.
///
/// # Safety
/// `handle` must be valid for `dlsym`.
pub unsafe fn real_dlsym(handle: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the address is that of `dlsym`, and the caller vouches for the handle.
    unsafe {
        std::mem::transmute::<usize, Option<Dlsym>>(next_dlsym())
            .map_or(std::ptr::null_mut(), |f| f(handle, name.as_ptr()))
    }
}

/// A function that one of ours hides. Another library's constructor may need it before ours has run.
pub struct Next(&'static CStr, AtomicPtr<c_void>);

impl Next {
    pub const fn new(name: &'static CStr) -> Self {
        Self(name, AtomicPtr::new(std::ptr::null_mut()))
    }

    /// Its address. The first call takes the loader's lock.
    pub fn get(&self) -> *mut c_void {
        if self.1.load(Relaxed).is_null() {
            // SAFETY: the pseudo-handle is valid.
            self.1.store(unsafe { real_dlsym(libc::RTLD_NEXT, self.0) }, Relaxed);
        }
        self.1.load(Relaxed)
    }
}
