//! Who may control a process: its own user, and root.
//!
//! The socket gives the caller's user. But in a user namespace, every user that the namespace does not
//! map shows as the same overflow id: the machine's root, strangers, and perhaps the process's own user.
//! Such a caller has to show a key. It stands in the name of one of the process's descriptors, which the
//! kernel lets only those read who may debug the process.

use gpuckpt_host::{
    proc_files::{find_number, format_into, open_file, read_into},
    random_id,
};
use rustix::{
    fs::{MemfdFlags, memfd_create, readlinkat_raw},
    process::geteuid,
};
use std::{fs, io, os::fd::OwnedFd};

const KEY_NAME: &str = "gpuckpt-key-";

/// A key's hexadecimal digits.
pub(crate) type Key = [u8; 32];

/// What a caller's user allows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Allowed,
    NeedsTheKey,
    Refused,
}

/// The process's side.
pub(crate) struct Access {
    /// In a user namespace: the overflow id, the key, and the descriptor that shows it.
    unmapped: Option<(u32, String, OwnedFd)>,
}

impl Access {
    /// A process that has threads can no longer change its user namespace.
    pub fn new() -> io::Result<Self> {
        let Some(overflow) = overflow_user() else { return Ok(Self { unmapped: None }) };
        let key = random_id()?;
        let shown = memfd_create(format!("{KEY_NAME}{key}"), MemfdFlags::CLOEXEC)?;
        Ok(Self { unmapped: Some((overflow, key, shown)) })
    }

    pub fn judge(&self, user: u32) -> Verdict {
        match &self.unmapped {
            Some((overflow, ..)) if user == *overflow => Verdict::NeedsTheKey,
            _ if [0, geteuid().as_raw()].contains(&user) => Verdict::Allowed,
            _ => Verdict::Refused,
        }
    }

    /// It takes the same time wherever `shown` differs.
    pub fn is_key(&self, shown: &str) -> bool {
        self.unmapped.as_ref().is_some_and(|(_, key, _)| {
            let differences = key.bytes().zip(shown.bytes()).fold(0, |all, (a, b)| all | (a ^ b));
            key.len() == shown.len() && differences == 0
        })
    }
}

/// The id that stands for every user that the caller's user namespace does not map, if it has one.
pub(crate) fn overflow_user() -> Option<u32> {
    has_user_namespace(format_args!("self")).then(|| {
        let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
        overflow.trim().parse().unwrap_or(65534)
    })
}

/// The id that `user` has outside the caller's user namespace, if that is another.
pub fn outer_user(user: u32) -> Option<u32> {
    // It takes no descriptor, which an application that counts its own would notice.
    const MACHINES_OWN: u64 = 0xEFFF_FFFD;
    rustix::fs::stat("/proc/self/ns/user").ok().filter(|it| it.st_ino != MACHINES_OWN)?;
    fs::read_to_string("/proc/self/uid_map").ok()?.lines().find_map(|line| {
        let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u32>));
        let [inner, outer, count] = numbers[..] else { return None };
        user.checked_sub(inner).filter(|offset| *offset < count).map(|offset| outer + offset)
    })
}

/// The key of process `pid`, if it has one and the caller may read it. This does not allocate.
pub(crate) fn key_of(pid: u32) -> Option<Key> {
    if !has_user_namespace(format_args!("{pid}")) {
        return None;
    }
    let folder = open_file(format_args!("/proc/{pid}/fd"))?;
    find_number(&folder, |number| {
        let (mut name, mut link) = ([0; 16], [0; 64]);
        readlinkat_raw(&folder, format_into(&mut name, format_args!("{number}")), &mut link)
            .ok()?;
        link.strip_prefix(b"/memfd:")?.strip_prefix(KEY_NAME.as_bytes())?.first_chunk().copied()
    })
}

/// Whether some users have no id in its namespace. The machine's own maps all 2^32 - 1 of them.
fn has_user_namespace(process: std::fmt::Arguments) -> bool {
    let mut buffer = [0; 64];
    read_into(&mut buffer, format_args!("/proc/{process}/uid_map"))
        .is_some_and(|map| !map.ends_with(b" 4294967295\n"))
}
