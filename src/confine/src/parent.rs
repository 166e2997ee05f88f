//! The restored tree's parent, which is what is left of CRIU. It tells `gpuckpt run` how the root has ended.

use crate::{
    RestoreTerms,
    entry::{descriptors, inherited, keep_only},
};
use nix::{
    errno::Errno,
    sys::{
        signal::SigSet,
        wait::{WaitStatus, wait, waitpid},
    },
    unistd::{ForkResult, fork, setsid},
};
use rustix::{
    process::{DumpableBehavior, set_dumpable_behavior},
    thread::CapabilitySet,
};
use std::{
    env,
    ffi::c_int,
    io::{self, PipeWriter, Read, Write},
    os::fd::AsRawFd,
};

/// Lets CRIU go on in a child, which the container adopts and which so outlives the daemon. The process that
/// the daemon waits for exits with 0 once a byte is written to the result.
pub fn fork_off() -> io::Result<PipeWriter> {
    let (mut reader, writer) = io::pipe()?;
    // SAFETY: CRIU has one thread.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        return Ok(setsid().map(|_| writer)?);
    };
    drop(writer);
    if reader.read_exact(&mut [0]).is_ok() {
        exit(0);
    }
    let _ = waitpid(child, None);
    exit(1)
}

/// Returns once the root has ended.
pub fn stay(terms: &RestoreTerms, mut report: &PipeWriter) -> io::Result<()> {
    let open = descriptors()?;
    for descriptor in open.into_iter().filter(|it| ![terms.ending, report.as_raw_fd()].contains(it))
    {
        // SAFETY: CRIU's code never runs again, and the plugin uses no other descriptor from here on.
        unsafe { libc::close(descriptor) };
    }
    env::set_current_dir("/")?;
    let _ = (SigSet::all().thread_block(), nix::sys::prctl::set_name(c"gpuckpt"));
    // It has no seccomp filter, so the container must never be able to debug it.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    keep_only(CapabilitySet::empty())?;
    report.write_all(b"+")?;
    let code = loop {
        match wait() {
            Ok(WaitStatus::Exited(pid, code)) if pid.as_raw() == terms.root => break code as u8,
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid.as_raw() == terms.root => {
                break 128 + signal as u8;
            }
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    };
    Ok(rustix::io::write(inherited(terms.ending), &[code]).map(drop)?)
}

/// Ends the process without CRIU's exit handlers.
pub fn exit(code: c_int) -> ! {
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(code) }
}
