//! Reads from CRIU's images which rights each thread comes back with.

use super::seccomp::Filters;
use crate::criu_images::Images;
use prost::Message;
use std::{collections::BTreeSet, io};

const ZOMBIE: u32 = 2;
const SECCOMP_FILTER: u32 = 2;
const FOR_ALL_THREADS: u32 = libc::SECCOMP_FILTER_FLAG_TSYNC as u32;

#[derive(Message)]
struct ProcessEntry {
    #[prost(uint32, tag = "1")]
    pid: u32,
    #[prost(uint32, repeated, tag = "5")]
    threads: Vec<u32>,
}

#[derive(Message)]
struct CoreEntry {
    #[prost(message, optional, tag = "3")]
    task: Option<TaskEntry>,
    #[prost(message, optional, tag = "5")]
    thread: Option<ThreadEntry>,
}

#[derive(Message)]
struct TaskEntry {
    #[prost(uint32, tag = "1")]
    state: u32,
}

#[derive(Message)]
struct ThreadEntry {
    #[prost(message, optional, tag = "10")]
    credentials: Option<CredentialsEntry>,
    #[prost(uint32, tag = "11")]
    seccomp_mode: u32,
    #[prost(uint32, optional, tag = "12")]
    first_filter: Option<u32>,
}

#[derive(Message)]
struct CredentialsEntry {
    #[prost(uint32, tag = "1")]
    uid: u32,
    #[prost(uint32, tag = "2")]
    gid: u32,
    #[prost(uint32, tag = "3")]
    euid: u32,
    #[prost(uint32, tag = "4")]
    egid: u32,
    #[prost(uint32, tag = "5")]
    suid: u32,
    #[prost(uint32, tag = "6")]
    sgid: u32,
    #[prost(uint32, tag = "7")]
    fsuid: u32,
    #[prost(uint32, tag = "8")]
    fsgid: u32,
    #[prost(uint32, repeated, tag = "9")]
    inheritable: Vec<u32>,
    #[prost(uint32, repeated, tag = "10")]
    permitted: Vec<u32>,
    #[prost(uint32, repeated, tag = "12")]
    bounding: Vec<u32>,
    #[prost(uint32, repeated, tag = "14")]
    groups: Vec<u32>,
    #[prost(uint32, repeated, tag = "19")]
    ambient: Vec<u32>,
    #[prost(string, optional, tag = "15")]
    label: Option<String>,
    #[prost(uint32, tag = "18")]
    no_new_privs: u32,
}

/// The kernel keeps its effective capabilities within its permitted ones.
#[derive(Clone, Default)]
pub struct SavedThread {
    /// The real, effective, saved and file system's one.
    pub users: [u32; 4],
    pub groups: [u32; 4],
    pub other_groups: Vec<u32>,
    pub inheritable: u64,
    pub permitted: u64,
    pub bounding: u64,
    pub ambient: u64,
    pub has_no_new_privs: bool,
    /// The programs of its seccomp filters.
    pub filters: Vec<Vec<u8>>,
    pub label: Option<String>,
}

/// All but the zombies, which never run again.
pub fn read(images: &Images, filters: &Filters) -> io::Result<Vec<SavedThread>> {
    let mut threads = Vec::new();
    let chain = |thread: &ThreadEntry| {
        filters.chain(thread.first_filter.filter(|_| thread.seccomp_mode == SECCOMP_FILTER))
    };
    let core = |id| {
        let entries = images.all::<CoreEntry>(&format!("core-{id}.img"));
        entries.map(|it| it.into_iter().next().unwrap_or_default())
    };
    for process in images.all::<ProcessEntry>("pstree.img")? {
        let CoreEntry { task, thread: leader } = core(process.pid)?;
        if task.is_some_and(|task| task.state == ZOMBIE) {
            continue;
        }
        // Where all threads have the same filters, CRIU saves only the first one's, and marks them.
        let mut shared = chain(&leader.unwrap_or_default());
        shared.retain(|filter| filter.flags & FOR_ALL_THREADS != 0);
        for id in BTreeSet::from_iter(process.threads.into_iter().chain([process.pid])) {
            let thread = core(id)?.thread.unwrap_or_default();
            let own = chain(&thread);
            let it =
                thread.credentials.ok_or(io::Error::other(format!("thread {id} has no user")))?;
            threads.push(SavedThread {
                users: [it.uid, it.euid, it.suid, it.fsuid],
                groups: [it.gid, it.egid, it.sgid, it.fsgid],
                inheritable: bits(&it.inheritable),
                permitted: bits(&it.permitted),
                bounding: bits(&it.bounding),
                ambient: bits(&it.ambient),
                other_groups: it.groups,
                has_no_new_privs: it.no_new_privs != 0,
                filters: own.iter().chain(&shared).map(|it| it.program.clone()).collect(),
                label: it.label,
            });
        }
    }
    Ok(threads)
}

/// CRIU has the low word first.
fn bits(words: &[u32]) -> u64 {
    words.iter().take(2).rev().fold(0, |all, &word| all << 32 | u64::from(word))
}
