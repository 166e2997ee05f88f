//! The kernel's calls for namespaces, mounts and seccomp that no library wraps.

#![expect(unsafe_code, reason = "neither rustix nor nix has these")]

use gpuckpt_host::Target;
use nix::{
    errno::Errno,
    sys::{
        ptrace,
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use rustix::{
    fs::CWD,
    mount::{MountFlags, OpenTreeFlags, mount, open_tree},
};
use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::Path,
    process::Command,
    ptr,
};

const GET_FILTER: libc::c_uint = 0x420C;
/// The size of one BPF instruction.
const INSTRUCTION: usize = 8;

nix::ioctl_none!(get_user_namespace, 0xB7, 0x01);

/// The user namespace whose root decides over a `namespace`.
pub fn owner_of(namespace: &File) -> io::Result<File> {
    // SAFETY: the call takes no argument, and returns a new descriptor.
    Ok(unsafe { File::from_raw_fd(get_user_namespace(namespace.as_raw_fd())?) })
}

/// A folder as a mount that is in no namespace, so that `..` leads nowhere from it.
pub fn detach(folder: &Path, is_writable: bool) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE;
    let (tree, inert) =
        (open_tree(CWD, folder, flags)?, libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV);
    let attributes = inert | if is_writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    criu_confine::set_attributes(tree.as_raw_fd(), c"", attributes).map(|()| tree)
}

/// Gives the command a `/proc` of the pid namespace that it starts in.
pub fn with_own_proc(command: &mut Command) {
    let mount_it = || Ok(mount(c"proc", c"/proc", c"proc", MountFlags::empty(), None)?);
    // SAFETY: it makes one system call, and does not allocate.
    unsafe { command.pre_exec(mount_it) };
}

/// The programs of a process's seccomp filters. It is stopped for a moment.
pub fn seccomp_filters(process: Target) -> io::Result<Vec<Vec<u8>>> {
    let pid = Pid::from_raw(process.0.cast_signed());
    let read = |index: usize, to: *mut u8| {
        // SAFETY: `to` is null, or has room for as many instructions as the kernel has said.
        Errno::result(unsafe { libc::ptrace(GET_FILTER, pid.as_raw(), index, to) })
    };
    let filter = |index| {
        let mut program = vec![0; read(index, ptr::null_mut())? as usize * INSTRUCTION];
        read(index, program.as_mut_ptr()).map(|_| program)
    };
    ptrace::seize(pid, ptrace::Options::empty())?;
    ptrace::interrupt(pid)?;
    let signal = match waitpid(pid, Some(WaitPidFlag::__WALL))? {
        WaitStatus::Stopped(_, signal) => Some(signal),
        _ => None,
    };
    let filters = (0..).map(filter).take_while(|it| *it != Err(Errno::ENOENT));
    let filters: Result<Vec<_>, _> = filters.collect();
    ptrace::detach(pid, signal)?;
    Ok(filters?)
}
