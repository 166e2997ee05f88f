//! Runs work in a short-lived process that the application does not notice.
//!
//! The helper is made as by `vfork`: it shares the caller's memory, and the calling thread sleeps until
//! it has ended. It never calls `exec` and has no exit signal, so it raises no `SIGCHLD` and no ordinary
//! `wait` returns it. Its own children are hidden with it. It has a descriptor table of its own, so it
//! works while the application's is full.

use rustix::{
    io::retry_on_intr,
    mm::{MapFlags, ProtFlags, mmap_anonymous, munmap},
    process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, waitpid},
};
use std::{
    ffi::{c_int, c_void},
    io,
    mem::MaybeUninit,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::null_mut,
};

const STACK: usize = 1 << 20;

/// Runs `work` with every signal blocked, and with only the standard streams open. It must not use or
/// return any other descriptor. A signal handler can call this if `work` is async-signal-safe.
pub fn in_helper<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    let (mut work, mut result) = (Some(work), None);
    let mut job = || result = work.take().map(|work| work());
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
    // SAFETY: it is a new mapping, at an address of the kernel's choice.
    let stack = unsafe { mmap_anonymous(null_mut(), STACK, access, flags) }?;
    let ended = with_signals_blocked(|| clone_and_wait(stack.wrapping_byte_add(STACK), &mut job));
    // SAFETY: the helper, which alone has used the stack, has ended.
    let _ = unsafe { munmap(stack, STACK) };
    ended?;
    result.ok_or(io::ErrorKind::Interrupted.into())
}

fn clone_and_wait(stack_top: *mut c_void, mut job: &mut dyn FnMut()) -> io::Result<()> {
    let flags = libc::CLONE_VM | libc::CLONE_VFORK;
    // SAFETY: the stack is unused. The helper takes over this thread's locals and `job`, and the thread
    // does not run until the helper has ended.
    let pid = unsafe { libc::clone(run, stack_top, flags, (&raw mut job).cast()) };
    let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
    let without_signal = WaitOptions::from_bits_retain(libc::__WCLONE.cast_unsigned());
    let _ = retry_on_intr(|| waitpid(Some(pid), without_signal));
    Ok(())
}

extern "C" fn run(job: *mut c_void) -> c_int {
    // It would otherwise keep the memory of a process that has been killed.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    // SAFETY: the descriptors are the helper's own copies, which `job` does not use.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    // SAFETY: this is the pointer that `clone_and_wait` has passed, whose thread sleeps.
    let job = unsafe { &mut *job.cast::<&mut dyn FnMut()>() };
    catch_unwind(AssertUnwindSafe(job)).is_err().into()
}

/// Runs `work` with every signal blocked. Threads and processes that it starts inherit that.
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    let [mut all, mut before] = [MaybeUninit::<libc::sigset_t>::zeroed(); 2];
    // SAFETY: both sets are writable, and the first call fills the one that the second reads.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: the set has been filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut()) };
    result
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{os::fd::AsRawFd, path::Path};

    #[test]
    fn the_work_runs_in_another_process_without_the_callers_descriptors() {
        let file = tempfile::tempfile().unwrap();
        let link = format!("/proc/self/fd/{}", file.as_raw_fd());
        let (pid, is_open) = in_helper(|| (std::process::id(), Path::new(&link).exists())).unwrap();
        assert!(pid != std::process::id() && !is_open && Path::new(&link).exists());
        assert!(!Path::new(&format!("/proc/{pid}")).exists(), "it is no zombie");
    }
}
