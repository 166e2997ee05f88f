//! One group leaves the GPU while another arrives.
//!
//! ```text
//! leaving    drain | copy out                   | unmap                |                      | checkpoint
//! arriving         | restore, fill what is free | fill what comes free | fill the rest | open |
//! ```
//!
//! Nothing is unmapped before every byte is saved, so the copies overlap as far as the room goes. A
//! checkpoint slows another process's restore, so the leaver's contexts go last, unless the arriving group
//! needs their room. After a failure both groups go back.

use crate::{ListGpus, admission::Fit, carry_out, procedure::Procedure};
use gpuckpt_control::Client;
use gpuckpt_protocol::{Barrier, Failure, Reply, Request, State, Status, Step, Suspend};
use std::{
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

/// How long the leaving group unmaps before the arriving one first takes the room. The pause doubles each time.
const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// A group of other processes.
type Others = Procedure<fn(Step) -> Reply>;

/// One of the two groups.
pub struct Side<'a> {
    /// A suspend or a resume.
    pub request: Request,
    /// Its processes, in order.
    pub pids: &'a [u32],
}

/// What a swap has led to.
pub struct Swapped {
    /// The states of the group that has left, and of the one that has arrived.
    pub statuses: [Vec<Status>; 2],
    /// When the arriving group ran again.
    pub arrived_at: Instant,
}

/// Suspends one group and resumes the other. `on_arrival` is called once that runs and no failure can send
/// it back. The leavers then still have to show their images to the keeper.
pub fn swap(
    out: &Side,
    back: &Side,
    list_gpus: ListGpus,
    on_arrival: impl FnOnce(),
) -> Result<Swapped, Failure> {
    let (mut leaving, mut arriving) = (Others::new(list_gpus), Others::new(list_gpus));
    let mut all = [out.pids, back.pids].concat();
    all.sort();
    let join = |&pid: &u32| {
        let (group, side) =
            if out.pids.contains(&pid) { (&mut leaving, out) } else { (&mut arriving, back) };
        group.group.join(&side.request, pid, side.pids, None)
    };
    let joined = all.iter().try_for_each(join);
    let before = Vec::from_iter(back.pids.iter().filter_map(|&pid| Client::new(pid).status().ok()));
    let exchanged = joined.and_then(|()| exchange(&mut leaving, &mut arriving));
    let arrived_at = Instant::now();
    // The arriving group gives the memory and the GPUs' locks back before the leaving one needs them.
    if exchanged.is_err() {
        arriving.undo(Others::leave_the_gpu);
    }
    let arrived = arriving.group.leave(exchanged);
    let result = match &arrived {
        Ok(_) => leaving.leave_the_gpu().map_err(|it| send_away_again(it, &before, list_gpus)),
        Err(failure) => Err(failure.clone()),
    };
    match result {
        Ok(()) => on_arrival(),
        Err(_) => leaving.undo(|this| this.up(&[])),
    }
    let left = leaving.group.leave(result)?;
    Ok(Swapped { statuses: [left, arrived?], arrived_at })
}

/// Ends with the arriving group running, and the other's memory released.
fn exchange(leaving: &mut Others, arriving: &mut Others) -> Result<(), Failure> {
    arriving.admission.lock_gpus(&mut arriving.group, &[], false)?;
    // A failure without a pid, as for lack of host memory, would be taken for the arriving group's.
    let first = leaving.group.first();
    let of_leavers = |failure: Failure| Failure { pid: failure.pid.or(first), ..failure };
    // Until it rests, an application can take any room.
    let scratch =
        leaving.bring_to_rest().map_err(of_leavers)?.iter().map(|needs| needs.scratch_bytes).sum();
    let fit = measure(arriving)?.without(scratch);
    let (unmaps, unmapping) = mpsc::channel();
    thread::scope(|scope| {
        let leaving = &mut *leaving;
        let release = scope.spawn(move || {
            leaving.down_to(Barrier::Detached, false)?;
            let _ = unmaps.send(());
            leaving.down_to(Barrier::Released, false)
        });
        let begun = if fit.has_room_to_restore() {
            begin(arriving, &fit, &release).and_then(|()| follow(arriving, scratch, &unmapping))
        } else {
            Ok(())
        };
        release.join().expect("it does not panic").and(begun)
    })?;
    let mut fit = measure(arriving)?;
    if fit.check().is_err() {
        leaving.leave_the_gpu()?;
        fit = measure(arriving)?;
        fit.check()?;
    }
    arriving.restore(&fit, false)?;
    arriving.up_to_running()
}

/// Comes as far as the room allows while the other group's `release` is under way.
fn begin<T>(
    arriving: &mut Others,
    fit: &Fit,
    release: &thread::ScopedJoinHandle<T>,
) -> Result<(), Failure> {
    arriving.restore(fit, false)?;
    // One upload of everything is quicker than two.
    if release.is_finished() { Ok(()) } else { arriving.restore(fit, true) }
}

/// Has keepers take the room as the other group frees it. `unmapping` gets a message when that group
/// begins to, and closes at its end. The arriving group must be restored.
fn follow(arriving: &mut Others, scratch: u64, unmapping: &Receiver<()>) -> Result<(), Failure> {
    let (_, mut pause) = (unmapping.recv(), FIRST_PAUSE);
    while unmapping.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        let fit = measure(arriving)?.without(scratch);
        arriving.restore(&fit, false)?;
        pause *= 2;
    }
    Ok(())
}

/// Suspends the processes that have arrived as they were `before`, and says how that went.
fn send_away_again(failure: Failure, before: &[Status], list_gpus: ListGpus) -> Failure {
    let away = Vec::from_iter(before.iter().filter(|status| status.state == State::Suspended));
    let Some(first) = away.first() else { return failure };
    let suspend =
        Suspend { keep_context: first.context_kept, wake: first.wakes, ..Suspend::default() };
    let pids = Vec::from_iter(away.iter().map(|status| status.pid));
    let outcome = match carry_out(&Request::Suspend(suspend), &pids, None, list_gpus) {
        Ok(_) => "What had arrived is suspended again".into(),
        Err(again) => format!("What has arrived cannot be suspended again: {again}"),
    };
    Failure { message: format!("{}. {outcome}", failure.message), ..failure }
}

fn measure(arriving: &mut Others) -> Result<Fit, Failure> {
    arriving.admission.measure_gpus(&mut arriving.group, Vec::new())
}
