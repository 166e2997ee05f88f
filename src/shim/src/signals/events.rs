//! How signal handlers reach a thread of ours.

use crate::base::signal_name::Signal;
use gpuckpt_protocol::Request;
use parking_lot::Mutex;
use rustix::thread::futex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

/// The latest signal that is not acted on yet, or 0. A later one overrules an earlier one, and a
/// sign of an end overrules them all.
static PENDING: AtomicU32 = AtomicU32::new(0);
/// Stands for the request in `RELAYED_REQUEST`. It is above every signal's number.
const RELAYED: u32 = 1 << 7;
const MAY_END: u32 = 1 << 8;
const ENDS: u32 = 1 << 9;
/// Whether this process has a thread that acts on signals.
pub static HEARD: AtomicBool = AtomicBool::new(false);
/// What the top process of a tree has last passed on, and that process.
static RELAYED_REQUEST: Mutex<Option<(u32, Request)>> = Mutex::new(None);

/// Tells the signals' thread that the process may be ending. A signal handler can call this.
pub fn announce_end(is_certain: bool) {
    leave_note(if is_certain { ENDS } else { MAY_END });
}

/// Queues the request of a signal that process `root` has got, as if it had come here.
pub fn note_relayed(root: u32, request: Request) {
    *RELAYED_REQUEST.lock() = Some((root, request));
    leave_note(RELAYED);
}

pub fn leave_note(note: u32) {
    let _ = PENDING.fetch_update(SeqCst, SeqCst, |old| Some(old & (MAY_END | ENDS) | note));
    let _ = futex::wake(&PENDING, futex::Flags::PRIVATE, 1);
}

/// For a forked child, which has neither the signals' thread nor its work.
pub fn forget_all() {
    HEARD.store(false, SeqCst);
    PENDING.store(0, SeqCst);
}

/// What the signals' thread acts on.
pub enum Event {
    Trigger(Signal),
    Relayed { root: u32, request: Request },
    Ending { is_certain: bool },
}

/// Waits for a signal, or for a sign of an end.
pub fn next_event() -> Event {
    loop {
        match PENDING.swap(0, SeqCst) {
            0 => drop(futex::wait(&PENDING, futex::Flags::PRIVATE, 0, None)),
            note @ MAY_END.. => return Event::Ending { is_certain: note & ENDS != 0 },
            RELAYED => {
                if let Some((root, request)) = RELAYED_REQUEST.lock().take() {
                    return Event::Relayed { root, request };
                }
            }
            number => return Event::Trigger(Signal(number.cast_signed())),
        }
    }
}
