//! Brings back a suspended process that is ending, since its handlers may need the GPU.

use crate::{
    agent::{commands, daemon, report, spare_descriptors::Lease, waiting::WAITS_FOR_ROOM},
    gate,
    runtime::{self, Runtime},
    settings,
};
use gpuckpt_protocol::{
    Request, State,
    daemon::{Call, Notice},
};

/// Resumes the process. If that fails and the end `is_certain`, its driver calls fail from now on.
pub fn make_way(is_certain: bool) {
    let shares = settings::get().sharing().is_some();
    // A gate that was closed only for tidying has opened by itself.
    if let Some(runtime) = runtime::get()
        && runtime.lifecycle.status().state != State::Running
        && !(if shares { resume_in_turn(runtime) } else { resume() })
        && is_certain
        && report::current(runtime).state == State::Suspended
    {
        tracing::warn!("the process is ending, so its CUDA calls now fail as deinitialised");
        gate::refuse();
        runtime.memory.refuse_waiting_calls();
    }
}

fn resume() -> bool {
    // It must not give up on a suspend that is under way.
    commands::on_itself(&Request::resume(Some(u64::MAX))).is_ok()
}

/// Has the daemon make room. Without a daemon, it waits for a restart only if there is no room.
fn resume_in_turn(runtime: &Runtime) -> bool {
    let (_descriptors, _waiting) = (Lease::new(), WAITS_FOR_ROOM.add());
    match daemon::ask(&Call::WakeToEnd) {
        Some(Notice::Granted(())) => true,
        Some(_) => resume(),
        None => {
            let insist = || daemon::insist(&Call::WakeToEnd);
            // No daemon resumes a process that was suspended by hand.
            resume()
                || (report::current(runtime).wakes
                    && matches!(insist(), Ok(Some(Notice::Granted(())))))
        }
    }
}
