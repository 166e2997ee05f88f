//! What the process asks of the daemon, if it shares its GPUs.

use crate::{
    agent::waiting::WAITS_FOR_ROOM,
    callbacks::{self, WAITING_ALLOCATIONS},
    gate, settings,
};
use gpuckpt_control::{
    Link,
    daemon::{Channel, has_been_started},
};
use gpuckpt_cuda::{Code, Uuid};
use gpuckpt_engine::RoomMaker;
use gpuckpt_protocol::daemon::{Call, Notice};
use std::{
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

/// How often a daemon that has ended is tried again.
const RETRY: Duration = Duration::from_millis(100);

/// The connection through which the daemon knows the process.
pub static LINK: LazyLock<Link> = LazyLock::new(|| {
    Link::new(settings::get().runtime_dir.clone(), settings::get().registration())
});
/// Whether a wait for a daemon has been in vain. Later calls do not wait again until one has answered.
static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

/// Waits for the answer, for as long as the daemon lives. `None` without one.
pub fn ask(call: &Call) -> Option<Notice> {
    if LINK.is_paused() {
        return None;
    }
    let channel = Channel::dial(&settings::get().runtime_dir).ok()?;
    let notice = channel.send(call, None).and_then(|()| channel.notice()).ok()?;
    HAS_GIVEN_UP.store(false, Relaxed);
    Some(notice)
}

/// The same, but it waits for a daemon that is being restarted. A whole cycle can pass meanwhile.
pub fn insist(call: &Call) -> Result<Option<Notice>, Code> {
    let settings = settings::get();
    let wait = || {
        let mut missed_since = None;
        loop {
            let asked_at = Instant::now();
            if let Some(notice) = ask(call) {
                return Some(notice);
            }
            // A daemon that had the call for a while is one that has just ended.
            if LINK.is_paused() || asked_at.elapsed() > RETRY {
                missed_since = None;
            }
            let missed_for = missed_since.get_or_insert_with(Instant::now).elapsed();
            if HAS_GIVEN_UP.load(Relaxed)
                || missed_for >= settings.engine.timeout
                || !has_been_started(&settings.runtime_dir)
            {
                if !HAS_GIVEN_UP.swap(true, Relaxed) {
                    tracing::warn!(
                        "GPUCKPT_SHARE needs a daemon, and none answers in {:?}; start `gpuckpt daemon`",
                        settings.runtime_dir
                    );
                }
                return None;
            }
            thread::sleep(RETRY);
        }
    };
    if gate::is_inside() { gate::outside(|| Ok(wait())) } else { Ok(wait()) }
}

/// Has the daemon move other processes.
pub struct ByTheDaemon;

impl RoomMaker for ByTheDaemon {
    fn make_room(&self, gpu: Uuid, bytes: u64, failures: u32) -> Result<bool, Code> {
        let (call, _waiting) =
            (Call::Room { gpu: gpu.to_string(), bytes, failures }, WAITS_FOR_ROOM.add());
        // Before its first try an allocation may well fit, so it does not wait for a daemon to come, nor
        // for one that is waiting for a callback.
        if failures == 0
            && (callbacks::is_one_running() || Channel::dial(&settings::get().runtime_dir).is_err())
        {
            return Ok(true);
        }
        let _allocation = WAITING_ALLOCATIONS.add();
        let notice = insist(&call)?;
        if let Some(Notice::Refused(why)) = &notice {
            tracing::info!("the daemon makes no room: {why}");
        }
        Ok(matches!(notice, Some(Notice::Granted(()))))
    }

    fn free_without_others(&self, gpu: Uuid) -> Result<Option<u64>, Code> {
        let notice = insist(&Call::Free { gpu: gpu.to_string() })?;
        Ok(if let Some(Notice::Free(bytes)) = notice { Some(bytes) } else { None })
    }
}
