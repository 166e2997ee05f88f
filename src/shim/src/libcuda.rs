//! The real driver, and the stub that stands for each of its functions.

use crate::base::{next::real_dlsym, say};
use dashmap::DashMap;
use gpuckpt_cuda::{Driver, LIBRARY};
use libloading::os::unix::Library;
use once_cell::race::OnceBox;
use std::ffi::{CStr, c_int, c_void};

/// Threads race to fill this and never wait for each other: one may hold the loader's lock, which
/// the other needs.
static LIBCUDA: OnceBox<Libcuda> = OnceBox::new();

/// Makes a stub for a function that is not among our exports, unless none is left.
type NewStub = fn(usize) -> Option<usize>;

/// The loaded driver. It is never unloaded.
pub struct Libcuda {
    handle: usize,
    pub driver: Driver,
    /// By the function's address, since one name has several ABIs.
    stubs: DashMap<usize, usize>,
    /// The driver's function behind each of our exports, or 0 if this driver lacks it.
    functions: Vec<usize>,
    new_stub: NewStub,
}

/// The driver, which is open by the time that any hook runs.
pub fn get() -> Option<&'static Libcuda> {
    LIBCUDA.get()
}

/// Opens the driver, unless it is open. `exports` has the name and the stub of each of our exports.
pub fn open(
    flags: c_int,
    exports: impl Iterator<Item = (&'static CStr, usize)>,
    new_stub: NewStub,
) -> Option<&'static Libcuda> {
    let open = || {
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { Library::open(Some(LIBRARY), libc::RTLD_LAZY | flags) }?;
        let handle = library.into_raw().expose_provenance();
        Ok::<_, libloading::Error>(Box::new(Libcuda::new(handle, exports, new_stub)))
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
    fn new(
        handle: usize,
        exports: impl Iterator<Item = (&'static CStr, usize)>,
        new_stub: NewStub,
    ) -> Self {
        let stubs = DashMap::with_shard_amount(4);
        let mut functions = Vec::new();
        for (name, stub) in exports {
            let real = symbol(handle, name).expose_provenance();
            functions.push(real);
            if real != 0 {
                stubs.insert(real, stub);
                // Once the driver's symbols are redirected, a lookup there finds the stub.
                stubs.insert(stub, stub);
            }
        }
        // SAFETY: the addresses come from the driver, which is never closed.
        let driver = unsafe { Driver::from_lookup(|name| symbol(handle, name)) };
        Self { handle, driver, stubs, functions, new_stub }
    }

    /// The place among our exports, and the address, of each function that this driver has.
    pub fn exported_functions(&self) -> impl Iterator<Item = (usize, usize)> {
        self.functions.iter().copied().enumerate().filter(|&(_, real)| real != 0)
    }

    /// The address of the driver's own function, or that of its stub once it is redirected for `RTLD_DEEPBIND`.
    pub fn function(&self, name: &CStr) -> Option<usize> {
        Some(symbol(self.handle, name).expose_provenance()).filter(|&address| address != 0)
    }

    /// What the application gets instead of the driver's function `real`.
    pub fn stub_for(&self, real: usize) -> usize {
        *self.stubs.entry(real).or_insert_with(|| {
            (self.new_stub)(real).unwrap_or_else(|| {
                say("this driver has too many new functions to gate; upgrade gpuckpt");
                real
            })
        })
    }
}
