//! The checks that need no driver.

use super::{Finding, Level};
use crate::{installation, keeper};
use gpuckpt_host::{cores, memory_limits};
use gpuckpt_protocol::{HostRoom, units::Bytes};
use gpuckpt_transfer::RING_CORES;
use rustix::process::{Resource, getrlimit};
use std::{fs, path::Path};

const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
/// The usual default, which has been enough wherever the driver pins at all.
const USUAL_LOCK_LIMIT: u64 = 8 << 20;

/// `gpu_bytes` is the memory of the largest GPU.
pub fn examine(gpu_bytes: u64) -> Vec<Finding> {
    let library = installation::library().map(|path| path.display().to_string());
    let criu =
        gpuckpt_snapshot::check_criu().map(|path| format!("{} can take snapshots", path.display()));
    let place = keeper::own_endpoint();
    let keeper =
        place.clone().and_then(|place| place.status()).map(|it| format!("process {}", it.pid));
    let mut findings = vec![
        Finding::of("library", library, Level::Problem),
        huge_pages(&fs::read_to_string(HUGE_PAGES).unwrap_or_default()),
        usable_cores(cores()),
        lock_limit(getrlimit(Resource::Memlock).current),
    ];
    findings.extend(memory(&memory_limits(), gpu_bytes));
    findings.extend([
        Finding::of(
            "runtime folder",
            place.and_then(|place| runtime_folder(&place.folder)),
            Level::Warning,
        ),
        Finding::of("keeper", keeper, Level::Note),
        Finding::of("CRIU", criu, Level::Note),
    ]);
    findings
}

fn huge_pages(setting: &str) -> Finding {
    let chosen = setting.split(['[', ']']).nth(1).unwrap_or("not in this kernel");
    Finding::ok("huge pages", chosen).unless(
        !["always", "madvise"].contains(&chosen),
        Level::Warning,
        format!(
            "a first suspend is slower without them; on the host, run `echo madvise > {HUGE_PAGES}`"
        ),
    )
}

fn usable_cores(count: usize) -> Finding {
    Finding::ok("cores", format!("{count} usable, by affinity and cgroup quota")).unless(
        count < RING_CORES,
        Level::Warning,
        format!(
            "give the process {RING_CORES} or more (`docker run --cpus`), or resume with the keeper"
        ),
    )
}

fn lock_limit(limit: Option<u64>) -> Finding {
    let found = limit.map_or("unlimited".into(), |bytes| Bytes(bytes).to_string());
    Finding::ok("lock limit", found).unless(
        limit.is_some_and(|bytes| bytes < USUAL_LOCK_LIMIT),
        Level::Note,
        "if pinning fails, run `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`",
    )
}

/// The machine's memory, and the tightest limit of a cgroup.
fn memory(rooms: &[HostRoom], gpu_bytes: u64) -> Vec<Finding> {
    let machine = rooms.iter().find(|room| room.cgroup.is_none());
    let binds = |room: &&HostRoom| {
        room.cgroup.is_some() && machine.is_none_or(|all| room.limit < all.limit)
    };
    let cgroup = rooms.iter().filter(binds).min_by_key(|room| room.available);
    let finding = |check, room: Option<&HostRoom>, remedy| match room {
        Some(room) => Finding::ok(
            check,
            format!("{} available of {}", Bytes(room.available), Bytes(room.limit)),
        )
        .unless(
            room.available < gpu_bytes,
            Level::Warning,
            format!(
                "a full GPU's image takes up to {}; {remedy}, or suspend with --to",
                Bytes(gpu_bytes)
            ),
        ),
        None => Finding::ok(check, "none found"),
    };
    vec![
        finding("host memory", machine, "free host memory"),
        finding("cgroup limit", cgroup, "raise the container's memory limit"),
    ]
}

fn runtime_folder(folder: &Path) -> Result<String, String> {
    let _ = gpuckpt_host::locks::make_runtime_folder(folder);
    tempfile::tempfile_in(folder).map(|_| folder.display().to_string()).map_err(|error| {
        format!("cannot write to {folder:?}: {error}; set GPUCKPT_RUNTIME_DIR to a folder that all can write to")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shortfall_gets_a_fix_and_nothing_else_does() {
        let room = |cgroup, gibibytes: u64| HostRoom {
            cgroup,
            limit: gibibytes << 31,
            available: gibibytes << 30,
        };
        let in_cgroup =
            |limit| memory(&[room(None, 100), room(Some(1), limit)], 80 << 30).remove(1);
        for (finding, fix) in [
            (huge_pages("always [madvise] never\n"), None),
            (huge_pages("always madvise [never]\n"), Some("echo madvise")),
            (huge_pages(""), Some("echo madvise")),
            (usable_cores(6), None),
            (usable_cores(5), Some("6 or more")),
            (lock_limit(None), None),
            (lock_limit(Some(64 << 10)), Some("ulimit -l")),
            (in_cgroup(90), None),
            (in_cgroup(79), Some("up to 80.00 GiB; raise")),
            (memory(&[room(None, 10)], 80 << 30).remove(0), Some("free host memory")),
        ] {
            assert_eq!(finding.level == Level::Ok, fix.is_none(), "{}", finding.found);
            assert!(finding.fix.unwrap_or_default().contains(fix.unwrap_or_default()), "{fix:?}");
        }
    }
}
