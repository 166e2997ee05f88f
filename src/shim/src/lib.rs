//! `libgpuckpt.so`: preloaded into a CUDA program, it lets the program be suspended and resumed.
//!
//! `interpose` catches a driver call and passes it through the `gate`, to the driver or to one of the
//! `hooks`. `agent` takes commands from the socket and from `signals`. The `runtime` starts at `cuInit`.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("gpuckpt needs x86-64 Linux with glibc");

// A module imports only from the groups above its own, and a test keeps it so.
mod base;

mod libcuda;
mod python_path;
mod replica;
mod runtime;
mod settings;

mod signals;

mod callbacks;

mod gate;

mod agent;

mod api;
mod hooks;

mod interpose;

use agent::spare_descriptors;
use base::contained;
use interpose::host_maps;
use signals::{handler_owner, sigaction, triggers};

// glibc takes the loader's lock in this function, and a parked thread may hold that lock. Hidden, the
// weak symbol is null, so std registers thread destructors through a pthread key.
std::arch::global_asm!(".weak __cxa_thread_atexit_impl", ".hidden __cxa_thread_atexit_impl");

/// Runs at load.
#[cfg(not(test))]
#[used]
// SAFETY: the section holds pointers to C functions, which may ignore their arguments.
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

#[cfg_attr(test, expect(dead_code))]
extern "C" fn on_load() {
    contained((), || {
        host_maps::chain();
        sigaction::chain();
        spare_descriptors::chain();
        let settings = settings::get();
        if settings.disable {
            return;
        }
        python_path::extend();
        handler_owner::note_linked_code();
        triggers::watch();
        if settings.is_launcher() || settings.signals_at_load {
            triggers::install();
        }
    });
}
