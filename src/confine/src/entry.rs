//! Moves CRIU into the container, and takes away the rights that its work does not need.

use crate::{Credentials, RestoreTerms, Terms, set_attributes};
use nix::{
    errno::Errno,
    sched::{CloneFlags, setns},
    unistd::{Gid, Uid, setgroups, setresgid, setresuid},
};
use rustix::{
    fs::{PROC_SUPER_MAGIC, statfs},
    process::{DumpableBehavior, Pid, chroot, fchdir, set_dumpable_behavior},
    thread::{
        CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
        set_capabilities, set_keep_capabilities,
    },
};
use std::{
    env,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::fs::MetadataExt,
    },
    ptr,
};

/// What CRIU has beyond the container's own. None of these passes over a file's permissions, or changes a user.
const CRIUS_OWN: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::SYS_PTRACE)
    .union(CapabilitySet::CHECKPOINT_RESTORE)
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::SYS_TIME)
    .union(CapabilitySet::SYS_RESOURCE);

/// The inode of `/proc` itself.
const PROC_ROOT: u64 = 1;

pub fn inherited(descriptor: RawFd) -> OwnedFd {
    // SAFETY: the daemon has passed each descriptor of the terms for the plugin alone, which takes each once.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}

pub fn enter(terms: &Terms) -> io::Result<()> {
    for &procs in &terms.cgroups {
        rustix::io::write(inherited(procs), b"0")?;
    }
    // CRIU's program and libraries stay within reach through /proc. These mounts are its own copies.
    set_attributes(libc::AT_FDCWD, c"/", libc::MOUNT_ATTR_RDONLY)?;
    for &namespace in &terms.namespaces {
        setns(inherited(namespace), CloneFlags::empty())?;
    }
    fchdir(inherited(terms.root))?;
    chroot(".")?;
    fchdir(inherited(terms.work))?;
    replace_own_proc()?;
    // CRIU runs `ip`, `tar` and `sh` for some trees, and must not find the container's.
    // SAFETY: CRIU has one thread.
    unsafe { env::set_var("PATH", "/proc/self/cwd/none") };
    Ok(())
}

/// CRIU's open descriptors.
pub fn descriptors() -> io::Result<Vec<RawFd>> {
    let open = fs::read_dir("/proc/self/fd")?.flatten();
    Ok(open.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect())
}

/// CRIU keeps folders of its first `/proc` open, in which `/proc/sys` is writable. They become the container's.
fn replace_own_proc() -> io::Result<()> {
    for descriptor in descriptors()? {
        let link = format!("/proc/self/fd/{descriptor}");
        let is_of_proc = statfs(&link).is_ok_and(|it| it.f_type == PROC_SUPER_MAGIC);
        if let Some(folder) = fs::metadata(&link).ok().filter(|it| is_of_proc && it.is_dir()) {
            let new = File::open(if folder.ino() == PROC_ROOT { "/proc" } else { "/proc/self" })?;
            // SAFETY: the descriptor stays open and CRIU's, and stands for the same folder.
            Errno::result(unsafe { libc::dup3(new.as_raw_fd(), descriptor, libc::O_CLOEXEC) })?;
        }
    }
    Ok(())
}

/// Has the container's later threads get ids above the tree's, which are free in a next container too.
pub fn skip_ids(terms: &RestoreTerms) {
    let _ = rustix::io::write(inherited(terms.last_pid_file), terms.last_id.to_string().as_bytes());
}

/// Files are opened as the effective user. A restore would go back to root unless root stays its `real_user`.
pub fn take_on(credentials: &Credentials, real_user: u32) -> io::Result<()> {
    let Credentials { user, group, groups, permitted, bounding, oom_score_adj, .. } = credentials;
    let (user, group) = (Uid::from_raw(*user), Gid::from_raw(*group));
    fs::write("/proc/self/oom_score_adj", oom_score_adj.to_string())?;
    let own = capabilities(None)?.permitted;
    for capability in (0..64).map(|bit| 1 << bit).filter(|bit| bounding & bit == 0) {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(capability)) {
            // The kernel has no capability with that number.
            Ok(()) | Err(rustix::io::Errno::INVAL) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    setgroups(&Vec::from_iter(groups.iter().copied().map(Gid::from_raw)))?;
    setresgid(group, group, group)?;
    set_users(Uid::from_raw(real_user), user)?;
    keep_only((CapabilitySet::from_bits_retain(*permitted) | CRIUS_OWN) & own)?;
    // CRIU needs its own files in /proc. Its capabilities keep the container from debugging it.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Keeps the permitted capabilities.
pub fn set_users(real: Uid, effective: Uid) -> io::Result<()> {
    set_keep_capabilities(true)?;
    setresuid(real, effective, real)?;
    Ok(set_keep_capabilities(false)?)
}

pub fn keep_only(kept: CapabilitySet) -> io::Result<()> {
    let inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?)
}

/// Replaces what a restored process has brought from its old container.
pub fn limit(pid: Pid, credentials: &Credentials) {
    let pid = pid.as_raw_pid();
    for (resource, &most) in (0..).zip(&credentials.limits) {
        let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call only writes to `old`.
        if unsafe { libc::prlimit(pid, resource, ptr::null(), &raw mut old) } == 0 {
            let new =
                libc::rlimit { rlim_cur: old.rlim_cur.min(most), rlim_max: old.rlim_max.min(most) };
            // SAFETY: the call only reads `new`.
            unsafe { libc::prlimit(pid, resource, &raw const new, ptr::null_mut()) };
        }
    }
    let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), credentials.oom_score_adj.to_string());
}
