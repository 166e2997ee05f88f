//! Passes a signal from a server's top process on to a descendant that uses CUDA, which then carries
//! the command out on the whole tree.
//!
//! The top process may be any program, and a thread of ours would break `setuid`, `unshare` and `setns`
//! in it. So this runs on behalf of its signal handler, and neither allocates nor takes a lock.

use crate::{VERSION, access::key_of};
use gpuckpt_host::proc_files::{find_number, format_into, open_file, parse, read_into};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net::{
    AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType, connect, send, socket_with,
};
use std::{fmt::Display, os::fd::OwnedFd};

/// Deeper than any real tree. Pids that are reused during a walk could otherwise make a loop.
const MAX_DEPTH: usize = 256;

/// Has `request`, which is JSON, carried out on the descendants of `root`. Returns whether one listens.
pub fn relay(root: u32, request: &str) -> bool {
    // A process that is not dumpable hides its link even from its helper.
    let Some(own_namespace) = namespace(root).or_else(|| namespace("self")) else { return false };
    // A descendant in the same pid namespace reaches all others, and only one of root's those of several
    // users. One in a nested namespace reaches only those beside it, so each of them is told.
    let passes = [(false, true), (false, false), (true, false)];
    passes.into_iter().any(|(is_nested, wants_root)| {
        let Some(processes) = open_file(format_args!("/proc")) else { return false };
        let mut is_passed_on = false;
        find_number(&processes, |pid| {
            if descends_from(pid, root) {
                let theirs = namespace(pid).unwrap_or(own_namespace);
                let socket =
                    ((theirs != own_namespace) == is_nested).then(|| dial(pid, theirs, wants_root));
                if let Some(socket) = socket.flatten() {
                    is_passed_on |= tell(&socket, pid, if is_nested { 1 } else { root }, request);
                }
            }
            (is_passed_on && !is_nested).then_some(())
        });
        is_passed_on
    })
}

fn namespace(pid: impl Display) -> Option<u64> {
    let mut path = [0; 64];
    let path = format_into(&mut path, format_args!("/proc/{pid}/ns/pid"));
    rustix::fs::stat(path).ok().map(|file| file.st_ino)
}

fn descends_from(pid: u32, root: u32) -> bool {
    let parent = |pid: &u32| {
        let mut buffer = [0; 256];
        let stat = read_into(&mut buffer, format_args!("/proc/{pid}/stat"))?;
        parse(stat.rsplit(|&byte| byte == b')').next()?.split(|&byte| byte == b' ').nth(2)?)
    };
    std::iter::successors(parent(&pid), parent).take(MAX_DEPTH).any(|above| above == root)
}

/// The pid that a process has for itself.
fn own_pid(pid: u32) -> Option<u32> {
    let mut buffer = [0; 16 << 10];
    let status = read_into(&mut buffer, format_args!("/proc/{pid}/status"))?;
    let line = status.split(|&byte| byte == b'\n').find(|line| line.starts_with(b"NSpid:"))?;
    parse(line.rsplit(|&byte| byte == b'\t').next()?)
}

/// Connects to process `pid`, if it listens. With `wants_root`, it must also be root's.
fn dial(pid: u32, namespace: u64, wants_root: bool) -> Option<OwnedFd> {
    let (mut buffer, flags) = ([0; 64], SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let own_pid = own_pid(pid).unwrap_or(pid);
    let name = format_into(&mut buffer, format_args!("gpuckpt/{namespace}/{own_pid}"));
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    connect(&socket, &SocketAddrUnix::new_abstract_name(name).ok()?).ok()?;
    // Anyone can bind an abstract name. After `unshare`, the helper is in the descendant's namespace.
    let expected = if rustix::process::getppid().is_none() { own_pid } else { pid };
    let listener = getsockopt(&socket, PeerCredentials).ok()?;
    (listener.pid().cast_unsigned() == expected && (!wants_root || listener.uid() == 0))
        .then_some(socket)
}

/// Sends the request to process `pid`, and does not wait for an answer.
fn tell(socket: &OwnedFd, pid: u32, root: u32, request: &str) -> bool {
    let key = key_of(pid);
    let key = key.as_ref().and_then(|key| str::from_utf8(key).ok()).unwrap_or_default();
    let line = format_args!(
        "{{\"version\":{VERSION},\"key\":\"{key}\",\"command\":\"signal\",\"root\":{root},\"request\":{request}}}\n"
    );
    send(socket, format_into(&mut [0; 1024], line), SendFlags::NOSIGNAL).is_ok()
}
