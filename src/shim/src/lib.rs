//! `libgpuckpt.so`: preloaded into a CUDA program, it lets the program be suspended and resumed.
//!
//! `interpose` catches a driver call and passes it through the gate, to the driver or to one of the
//! `hooks`. `agent` takes commands from the socket and from signals. `runtime` starts at `cuInit`.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("gpuckpt needs x86-64 Linux with glibc");

mod agent;
mod api;
mod hooks;
mod interpose;
mod ptr;
mod runtime;
mod settings;

use agent::{handler_owner, sigaction, spare_descriptors, triggers};
use interpose::host_maps;
use std::panic::{AssertUnwindSafe, catch_unwind};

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
        handler_owner::note_linked_code();
        triggers::watch();
        if settings.is_launcher() || settings.signals_at_load {
            triggers::install();
        }
    });
}

/// Keeps a panic from crossing into the application, which gets `fallback` instead.
fn contained<T>(fallback: T, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(fallback)
}

/// Prints one line for the user, whatever the log level.
fn say(line: impl std::fmt::Display) {
    let _ = rustix::io::write(rustix::stdio::stderr(), format!("gpuckpt: {line}\n").as_bytes());
}
