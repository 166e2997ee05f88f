//! Gives a copy that was started from a snapshot its own variables and random state.

use crate::base::next::real_dlsym;
use gpuckpt_protocol::Replica;
use parking_lot::Mutex;
use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
};

/// What the process has been told, until it runs again.
static PENDING: Mutex<Option<Replica>> = Mutex::new(None);

unsafe extern "C" {
    static environ: AtomicPtr<*const c_char>;
}

/// Sets the variables for C at once, and keeps the rest for [`take`].
pub fn note(replica: Replica) {
    let entries =
        replica.env.iter().flat_map(|(name, value)| CString::new(format!("{name}={value}")));
    let mut all = Vec::from_iter(entries.map(|entry| entry.into_raw().cast_const()));
    if !all.is_empty() {
        let is_replaced = |entry: &CStr| {
            let name = entry.to_bytes().split(|&byte| byte == b'=').next().unwrap_or_default();
            str::from_utf8(name).is_ok_and(|name| replica.env.contains_key(name))
        };
        // SAFETY: the C library defines it as a pointer, which an atomic one has the layout of.
        let variables = unsafe { &environ };
        let mut next = variables.load(Ordering::Acquire);
        // SAFETY: it is null, or an array of C strings that a null ends.
        while let Some(&entry) = unsafe { next.as_ref() }.filter(|entry| !entry.is_null()) {
            // SAFETY: likewise.
            all.extend((!is_replaced(unsafe { CStr::from_ptr(entry) })).then_some(entry));
            next = next.wrapping_add(1);
        }
        all.push(ptr::null());
        // `setenv` could free the array under a thread that is in `getenv`, so the old one stays for good.
        variables.store(all.leak().as_mut_ptr(), Ordering::Release);
    }
    *PENDING.lock() = Some(replica);
}

/// `Some` once, in a copy that now runs for the first time.
pub fn take() -> Option<Replica> {
    PENDING.lock().take()
}

/// Python has its own table of the variables, and its generators. This waits for the GIL.
pub fn tell_python(replica: &Replica) {
    type IsInitialized = extern "C" fn() -> c_int;
    type Ensure = extern "C" fn() -> c_int;
    type Run = extern "C" fn(*const c_char, *mut c_void) -> c_int;
    type Release = extern "C" fn(c_int);

    let names = [
        c"Py_IsInitialized",
        c"PyGILState_Ensure",
        c"PyRun_SimpleStringFlags",
        c"PyGILState_Release",
    ];
    // SAFETY: the pseudo-handle is valid.
    let found = names.map(|name| unsafe { real_dlsym(libc::RTLD_DEFAULT, name) });
    // SAFETY: each is null, or has had this signature in every Python 3.
    let found: (Option<IsInitialized>, Option<Ensure>, Option<Run>, Option<Release>) = unsafe {
        use std::mem::transmute as cast;
        (
            cast::<*mut c_void, Option<IsInitialized>>(found[0]),
            cast::<*mut c_void, Option<Ensure>>(found[1]),
            cast::<*mut c_void, Option<Run>>(found[2]),
            cast::<*mut c_void, Option<Release>>(found[3]),
        )
    };
    let (Some(is_initialized), Some(ensure), Some(run), Some(release)) = found else { return };
    // In hexadecimal, the user's text cannot become code.
    let hex = |text: &str| String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")));
    let told = hex(&serde_json::to_string(replica).unwrap_or_default());
    let program = hex(&format!("{}\napply(bytes.fromhex('{told}'))\n", include_str!("replica.py")));
    let line = CString::new(format!("exec(bytes.fromhex('{program}'), {{}})")).unwrap_or_default();
    if is_initialized() != 0 {
        let state = ensure();
        run(line.as_ptr(), ptr::null_mut());
        release(state);
    }
}
