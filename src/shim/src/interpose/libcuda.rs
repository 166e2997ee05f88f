//! The real driver, and the stub that stands for each of its functions.

use crate::{
    interpose::{lookup::real_dlsym, trampoline},
    runtime, say, settings,
};
use dashmap::DashMap;
use gpuckpt_cuda::{Driver, LIBRARY};
use libloading::os::unix::Library;
use once_cell::race::OnceBox;
use std::{
    ffi::{CStr, c_int, c_void},
    sync::Once,
};

/// Threads race to fill this and never wait for each other: one may hold the loader's lock, which
/// the other needs.
static LIBCUDA: OnceBox<Libcuda> = OnceBox::new();

/// The loaded driver. It is never unloaded.
pub struct Libcuda {
    handle: usize,
    pub driver: Driver,
    /// By the function's address, since one name has several ABIs.
    stubs: DashMap<usize, usize>,
}

/// The driver, if the application has loaded it.
pub fn loaded() -> Option<&'static Libcuda> {
    open(libc::RTLD_NOLOAD)
}

/// The driver, for an application that called one of our exports.
pub fn load() -> Option<&'static Libcuda> {
    static TOLD: Once = Once::new();
    let libcuda = open(0);
    if libcuda.is_none() {
        TOLD.call_once(|| say(gpuckpt_control::NO_DRIVER));
    }
    libcuda
}

/// The driver, if the machine has one.
pub fn load_if_present() -> Option<&'static Libcuda> {
    open(0)
}

fn open(flags: c_int) -> Option<&'static Libcuda> {
    let open = || {
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { Library::open(Some(LIBRARY), libc::RTLD_LAZY | flags) }?;
        Ok::<_, libloading::Error>(Box::new(Libcuda::new(library.into_raw().expose_provenance())))
    };
    LIBCUDA.get_or_try_init(open).ok()
}

/// Looks a name up in the library `handle`, and leaves no `dlerror` behind.
fn symbol(handle: usize, name: &CStr) -> *mut c_void {
    // SAFETY: the handle is the driver's, which is never closed.
    let address = unsafe { real_dlsym(std::ptr::with_exposed_provenance_mut(handle), name) };
    // SAFETY: it only clears this thread's error.
    unsafe { libc::dlerror() };
    address
}

impl Libcuda {
    fn new(handle: usize) -> Self {
        if settings::get().disable {
            runtime::deactivate();
        }
        let stubs = DashMap::with_shard_amount(4);
        for (slot, name) in trampoline::NAMES.iter().enumerate() {
            let name = CStr::from_bytes_with_nul(name.as_bytes()).unwrap_or_default();
            let real = symbol(handle, name).expose_provenance();
            // A thread that has won the race may have redirected the symbol already.
            if real != 0 && real != trampoline::stub(slot) {
                trampoline::bind(slot, real);
                stubs.insert(real, trampoline::stub(slot));
                stubs.insert(trampoline::stub(slot), trampoline::stub(slot));
            }
        }
        // SAFETY: the addresses come from the driver, which is never closed.
        let driver = unsafe { Driver::from_lookup(|name| symbol(handle, name)) };
        Self { handle, driver, stubs }
    }

    /// The address of the driver's own function, or once [redirected](crate::interpose::deepbind) that of its stub.
    pub fn function(&self, name: &CStr) -> Option<usize> {
        Some(symbol(self.handle, name).expose_provenance()).filter(|&address| address != 0)
    }

    /// What the application gets instead of the driver's function `real`.
    pub fn stub_for(&self, real: usize) -> usize {
        *self.stubs.entry(real).or_insert_with(|| match trampoline::take_spare() {
            Some(slot) => {
                trampoline::bind(slot, real);
                trampoline::stub(slot)
            }
            None => {
                say("this driver has too many new functions to gate; upgrade gpuckpt");
                real
            }
        })
    }
}
