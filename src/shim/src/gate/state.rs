//! The word that says whether the gate is open, and which calls may pass if it is not.

use rustix::thread::{MembarrierCommand, futex, membarrier};
use std::{
    sync::atomic::{
        AtomicBool, AtomicU32,
        Ordering::{Relaxed, SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

pub(super) const CLOSED: u32 = 1;
/// Keeps calls off the trampoline's short way.
pub(super) const LONG_WAY: u32 = 2;
/// Lets calls through the closed gate. The first that launches work clears it.
pub(super) const ADMITTING: u32 = 4;
/// Turns calls away from the closed gate.
pub(super) const REFUSING: u32 = 8;
/// The first call that launches work clears it.
pub(super) const WATCHING: u32 = 16;
/// Lets calls that only poll go round the closed gate.
pub(super) const ANSWERING_POLLS: u32 = 32;
/// Keeps the calls that make a stream wait for a value parked, although others are admitted.
pub(super) const HOLDING_WAITS: u32 = 64;

pub static STATE: AtomicU32 = AtomicU32::new(LONG_WAY);
/// Set if the library is disabled, and in a child that was forked after `cuInit`, where all of our
/// state is the parent's.
static INACTIVE: AtomicBool = AtomicBool::new(false);

/// Whether calls are gated and hooked in this process.
#[inline]
pub fn is_active() -> bool {
    !INACTIVE.load(Relaxed)
}

/// Sends every call straight to the driver from now on.
pub fn deactivate() {
    INACTIVE.store(true, Relaxed);
    forbid_short_way();
}

/// Lets calls take the trampoline's short way, if the kernel can stand in for their fences.
pub fn allow_short_way() {
    if membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok() {
        STATE.fetch_and(!LONG_WAY, SeqCst);
    }
}

/// Undoes [`allow_short_way`].
pub fn forbid_short_way() {
    STATE.fetch_or(LONG_WAY, SeqCst);
}

pub fn is_closed() -> bool {
    STATE.load(SeqCst) & CLOSED != 0
}

/// Turns away the calls that wait and those that come, until the gate opens.
pub fn refuse() {
    let _ = STATE
        .fetch_update(SeqCst, SeqCst, |state| (state & CLOSED != 0).then_some(state | REFUSING));
    wake_all();
}

/// Has the calls that only poll go round the gate, or wait at it again, until it opens.
pub fn answer_polls(is_on: bool) {
    let change = |state| if is_on { state | ANSWERING_POLLS } else { state & !ANSWERING_POLLS };
    let _ =
        STATE.fetch_update(SeqCst, SeqCst, |state| (state & CLOSED != 0).then(|| change(state)));
    wake_all();
}

/// Whether work was launched, or the gate has opened, since the last look. Until the next launch,
/// calls take the long way.
pub fn look_for_work() -> bool {
    STATE.fetch_or(WATCHING, SeqCst) & WATCHING == 0
}

/// Returns false if the gate refuses calls, or is still closed after `timeout`.
pub fn wait_until_open(timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    while STATE.load(SeqCst) & (CLOSED | REFUSING) == CLOSED && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    !is_closed()
}

pub(super) fn wake_all() {
    let _ = futex::wake(&STATE, futex::Flags::PRIVATE, i32::MAX as u32);
}
