//! The driver listens on a socket that is named after the process's pid and its namespace, also while
//! it is checkpointed. A copy in a new namespace gets one with its own name, since the original or an
//! earlier copy may have the old one.

use crate::links::{Link, links};
use gpuckpt_host::Target;
use rustix::{
    fs::{OFlags, fcntl_getfl, fstat},
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, getsockname, sockopt},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, io, os::fd::OwnedFd};

/// The name goes on with the namespace's inode, a dash and the pid.
const PREFIX: &str = "cuda-uvmfd-";
const BACKLOG: i32 = 128;

/// One such socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct DriverSocket {
    inode: u64,
    /// What follows the namespace in its name.
    suffix: String,
    kind: u32,
    blocks: bool,
    passes_credentials: bool,
}

/// Those of a tree.
pub(crate) fn find(tree: &[Target]) -> Vec<DriverSocket> {
    let mut found = BTreeMap::new();
    for &process in tree {
        let handle =
            Pid::from_raw(process.0.cast_signed()).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let sockets =
            links(process, "fd").filter(|link| link.to.to_string_lossy().starts_with("socket:"));
        let copy = |link: Link| {
            let number = link.path.file_name()?.to_str()?.parse().ok()?;
            pidfd_getfd(handle.as_ref()?.as_ref().ok()?, number, PidfdGetfdFlags::empty()).ok()
        };
        found.extend(
            sockets.filter_map(copy).filter_map(describe).map(|socket| (socket.inode, socket)),
        );
    }
    found.into_values().collect()
}

fn describe(socket: OwnedFd) -> Option<DriverSocket> {
    let address = SocketAddrUnix::try_from(getsockname(&socket).ok()?).ok()?;
    let (_, suffix) =
        str::from_utf8(address.abstract_name()?).ok()?.strip_prefix(PREFIX)?.split_once('-')?;
    sockopt::socket_acceptconn(&socket).ok()?.then_some(DriverSocket {
        inode: fstat(&socket).ok()?.st_ino,
        suffix: suffix.into(),
        kind: sockopt::socket_type(&socket).ok()?.as_raw(),
        blocks: !fcntl_getfl(&socket).ok()?.contains(OFlags::NONBLOCK),
        passes_credentials: sockopt::socket_passcred(&socket).ok()?,
    })
}

impl DriverSocket {
    /// Its like in the calling process's namespace, after CRIU's name for the old one.
    pub fn renew(&self) -> io::Result<(String, OwnedFd)> {
        let namespace = rustix::fs::stat("/proc/self/ns/pid")?.st_ino;
        let flags = if self.blocks { SocketFlags::empty() } else { SocketFlags::NONBLOCK };
        let socket = rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::from_raw(self.kind),
            flags,
            None,
        )?;
        let name = format!("{PREFIX}{namespace}-{}", self.suffix);
        sockopt::set_socket_passcred(&socket, self.passes_credentials)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        rustix::net::listen(&socket, BACKLOG)?;
        Ok((format!("socket:[{}]", self.inode), socket))
    }
}
