//! Holds the rights that CRIU would give a snapshot's threads against those of the caller.

use super::{
    kernel,
    saved_threads::{self, SavedThread},
    seccomp::Filters,
};
use crate::criu_images::Images;
use criu_confine::Credentials;
use gpuckpt_host::Target;
use gpuckpt_protocol::{ErrorKind, Failure};
use std::{fs, io};

const SECCOMP_FILTER: &str = "2";

/// What a process may do.
pub struct Rights {
    pub credentials: Credentials,
    inheritable: u64,
    ambient: u64,
    has_no_new_privs: bool,
    /// The programs of its seccomp filters.
    pub filters: Vec<Vec<u8>>,
    /// Its AppArmor profile or its SELinux context.
    label: Option<String>,
}

impl Rights {
    pub fn of(process: Target) -> io::Result<Self> {
        let unreadable = |what: &str| io::Error::other(format!("its {what} makes no sense"));
        let field = |key: &str| process.status_field(key).ok_or_else(|| unreadable(key));
        let bits = |key| u64::from_str_radix(&field(key)?, 16).map_err(|_| unreadable(key));
        let only_id = |key| {
            let mut ids =
                Vec::from_iter(field(key)?.split_whitespace().flat_map(str::parse::<u32>));
            ids.dedup();
            let [id] = ids[..] else { return Err(io::Error::other("it is a setuid program")) };
            Ok(id)
        };
        let read = |file| fs::read_to_string(process.path(file));
        // The columns have fixed widths, and "unlimited" is no number.
        let hard_limit = |line: &str| {
            let word = line.get(47..).and_then(|rest| rest.split_whitespace().next());
            word.and_then(|it| it.parse().ok()).unwrap_or(u64::MAX)
        };
        let (user, ambient) = (only_id("Uid:")?, bits("CapAmb:")?);
        // A program with file capabilities could have been started on the caller's socket.
        let permitted = bits("CapPrm:")? & if user == 0 { u64::MAX } else { ambient };
        let label = read("attr/current").unwrap_or_default();
        let label = label.split([' ', '\n', '\0']).next();
        Ok(Self {
            credentials: Credentials {
                user,
                group: only_id("Gid:")?,
                groups: process.groups(),
                permitted,
                bounding: bits("CapBnd:")?,
                limits: read("limits")?.lines().skip(1).map(hard_limit).collect(),
                oom_score_adj: read("oom_score_adj")?.trim().parse().map_err(io::Error::other)?,
            },
            inheritable: bits("CapInh:")?,
            ambient,
            has_no_new_privs: field("NoNewPrivs:")? != "0",
            filters: match process.status_field("Seccomp:").as_deref() {
                Some(SECCOMP_FILTER) => kernel::seccomp_filters(process)?,
                _ => Vec::new(),
            },
            label: label.filter(|it| !["", "unconfined", "kernel"].contains(it)).map(String::from),
        })
    }

    /// Fails with [`ErrorKind::InvalidValue`] if the tree in the `images` would have any right beyond these.
    pub fn must_cover(&self, images: &Images, filters: &Filters) -> Result<(), Failure> {
        let threads =
            saved_threads::read(images, filters).map_err(crate::cannot("read", "criu"))?;
        let excess = match images.has_namespaces() {
            true => Some("namespaces of its own"),
            false => threads.iter().find_map(|thread| self.excess(thread)),
        };
        excess.map_or(Ok(()), |what| {
            let why = format!("the server has {what}, and would have more rights than `gpuckpt run` has in this container");
            Err(Failure::with_kind(why, ErrorKind::InvalidValue))
        })
    }

    fn excess(&self, thread: &SavedThread) -> Option<&'static str> {
        let Credentials { user, group, groups, permitted, bounding, .. } = &self.credentials;
        let capabilities = [
            (thread.permitted, *permitted),
            (thread.bounding, *bounding),
            (thread.inheritable, self.inheritable | permitted),
            (thread.ambient, self.ambient | permitted),
        ];
        let excesses = [
            (thread.users != [*user; 4], "another user"),
            (thread.groups != [*group; 4] || thread.other_groups != *groups, "other groups"),
            (capabilities.iter().any(|(its, own)| its & !own != 0), "other capabilities"),
            (self.has_no_new_privs && !thread.has_no_new_privs, "no no_new_privs flag"),
            (
                !self.filters.iter().all(|it| thread.filters.contains(it)),
                "a thread without a seccomp filter",
            ),
            (
                self.label.is_some() && thread.label != self.label,
                "another AppArmor or SELinux label",
            ),
        ];
        excesses.into_iter().find_map(|(applies, what)| applies.then_some(what))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_may_have_fewer_rights_than_the_caller_and_no_other() {
        let credentials = Credentials {
            user: 1000,
            group: 100,
            groups: vec![44],
            permitted: 0b01,
            bounding: 0b11,
            limits: Vec::new(),
            oom_score_adj: 0,
        };
        let (filters, label) = (vec![vec![1]], Some("default".to_owned()));
        let thread = SavedThread {
            users: [1000; 4],
            groups: [100; 4],
            other_groups: vec![44],
            has_no_new_privs: true,
            filters: vec![vec![2], vec![1]],
            label: label.clone(),
            ..SavedThread::default()
        };
        let rights = Rights {
            credentials,
            inheritable: 0,
            ambient: 0,
            has_no_new_privs: true,
            filters,
            label,
        };
        assert_eq!(rights.excess(&thread), None);
        let changes: [(fn(&mut SavedThread), _); 11] = [
            (|it| it.users[2] = 0, "another user"),
            (|it| it.groups[3] = 0, "other groups"),
            (|it| it.other_groups.clear(), "other groups"),
            (|it| it.permitted = 0b10, "other capabilities"),
            (|it| it.bounding = 0b100, "other capabilities"),
            (|it| it.inheritable = 0b10, "other capabilities"),
            (|it| it.ambient = 0b10, "other capabilities"),
            (|it| it.has_no_new_privs = false, "no no_new_privs flag"),
            (|it| it.filters.truncate(1), "a thread without a seccomp filter"),
            (|it| it.label = None, "another AppArmor or SELinux label"),
            (|it| it.label = Some("lax".into()), "another AppArmor or SELinux label"),
        ];
        for (change, excess) in changes {
            let mut changed = thread.clone();
            change(&mut changed);
            assert_eq!(rights.excess(&changed), Some(excess));
        }
    }
}
