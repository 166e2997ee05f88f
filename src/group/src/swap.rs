//! One group leaves the GPU while another arrives.
//!
//! ```text
//! leaving    drain | copy out, unmap           | checkpoint
//! arriving         | restore, fill what is free | fill the rest | open
//! ```
//!
//! Nothing is unmapped before every byte is saved, so the copies overlap as far as the room goes.
//! No gate opens before both groups have come through, so after a failure both can go back.

use crate::{Survey, procedure::Procedure, room, room::Fit};
use gpuckpt_control::{Failure, Mark, Reply, Request, Status, Step};
use std::{
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

/// A group of other processes.
type Others = Procedure<fn(Step) -> Reply>;

/// One of the two groups.
pub struct Side<'a> {
    /// A suspend or a resume.
    pub request: Request,
    /// Its processes, in order.
    pub pids: &'a [u32],
}

/// Suspends one group and resumes the other, and returns the states of both.
pub fn swap(out: &Side, back: &Side, survey: Survey) -> Result<[Vec<Status>; 2], Failure> {
    let (mut leaving, mut arriving) = (Others::new(survey), Others::new(survey));
    let mut all = [out.pids, back.pids].concat();
    all.sort();
    let join = |&pid: &u32| {
        let (group, side) =
            if out.pids.contains(&pid) { (&mut leaving, out) } else { (&mut arriving, back) };
        group.group.join(&side.request, pid, side.pids, None)
    };
    let result = all.iter().try_for_each(join).and_then(|()| exchange(&mut leaving, &mut arriving));
    if let Err(failure) = result {
        // The one gives the room and the turn back before the other needs them.
        arriving.undo(Others::leave_the_gpu);
        let arrived = arriving.group.leave(Err(failure));
        leaving.undo(|this| this.up(&[]));
        return leaving.group.leave(arrived.map(drop)).map(|_| Default::default());
    }
    let (arrived, left) = (arriving.group.leave(Ok(())), leaving.group.leave(Ok(())));
    Ok([left?, arrived?])
}

fn exchange(leaving: &mut Others, arriving: &mut Others) -> Result<(), Failure> {
    room::claim_gpus(&mut arriving.group, &[], arriving.survey)?;
    // Until it rests, an application can take any room.
    let scratch = leaving.bring_to_rest()?.iter().map(|needs| needs.scratch_bytes).sum();
    let fit = measure(arriving)?.without(scratch);
    let ((released, when_released), (restored, when_restored)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        let leave = scope.spawn(move || {
            leaving.down_to(Mark::Released)?;
            let _ = released.send(());
            // The driver does one process at a time, and the restore is the one that is waited for.
            when_restored.recv().map_or(Ok(()), |()| leaving.leave_the_gpu())
        });
        let arrived = arrive(arriving, fit, when_released, restored);
        leave.join().expect("it does not panic").and(arrived)
    })?;
    // What did not fit beside the contexts that have left by now.
    let fit = measure(arriving)?;
    fit.check()?;
    arriving.restore(&fit, false)?;
    arriving.up_through(&[Mark::Detached, Mark::Copied, Mark::Running])
}

/// Comes as far as the room allows, before and after the other group has `released` its memory.
fn arrive(
    arriving: &mut Others,
    before: Fit,
    released: Receiver<()>,
    restored: Sender<()>,
) -> Result<(), Failure> {
    let begin = |arriving: &mut Others, fit: &Fit| {
        fit.has_room_to_restore().then(|| arriving.restore(fit, false)).transpose()?;
        let _ = restored.send(());
        fit.has_room_to_restore().then(|| arriving.restore(fit, true)).transpose().map(drop)
    };
    if before.has_room_to_restore() {
        begin(arriving, &before)?;
    }
    // If the other group has failed, it says why.
    let Ok(()) = released.recv() else { return Ok(()) };
    let after = measure(arriving)?;
    if !before.has_room_to_restore() {
        return begin(arriving, &after);
    }
    after.check().map_or(Ok(()), |()| arriving.up_through(&[Mark::Detached]))
}

fn measure(arriving: &mut Others) -> Result<Fit, Failure> {
    Fit::measure(&mut arriving.group, Vec::new(), arriving.survey)
}
