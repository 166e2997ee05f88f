//! Moves what the keeper has made into memory of the process's own, before that is shared.
//!
//! No call swaps the memory behind an address in one step. If the driver fails between the old memory
//! and the new, the copy is kept and the gate stays closed until it can be mapped.

use crate::{
    Cause, Foreign, Lifecycle,
    background::in_background,
    block::Block,
    lifecycle::{
        machine::Move,
        quiesce::{Closed, quiesce},
    },
};
use gpuckpt_protocol::Stage;
use std::{
    thread,
    time::{Duration, Instant},
};

/// How long the gate first stays closed. Each further attempt is twice as long.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);
/// How long the application gets to come to rest after each call that a stalled drain lets through.
const STEP: Duration = Duration::from_millis(2);
/// How long the application runs between two attempts.
const PAUSE: Duration = Duration::from_millis(10);
/// How often a move that has failed halfway is tried again.
const RETRY: Duration = Duration::from_millis(100);

impl Lifecycle {
    /// Brings the application to rest for the move. The caller must be outside the gate, and should
    /// look again afterwards, since a command may have come first. After a failure the gate may be closed.
    pub fn make_own(&'static self, wanted: &[Foreign]) -> Result<(), Cause> {
        let memory = self.memory;
        // On a shared GPU the wait for room can take a whole cycle, so it comes before the lock.
        if let Some(largest) = wanted.iter().max_by_key(|it| it.size)
            && let Some(device) = largest.prop.location.device()
        {
            memory.taking_room(device, largest.size, || Ok(())).or(Err(Cause::WrongState))?;
        }
        let mut machine = self.machine.lock();
        if machine.stage != Stage::Running {
            return Ok(());
        }
        machine.recover(memory)?;
        let closed = self.bring_to_rest()?;
        let mut blocks = memory.blocks();
        blocks.retain(|block| block.is_foreign && wanted.iter().any(|it| it.id == block.id));
        let moved = blocks.into_iter().try_for_each(|block| {
            // Only a process that is ending is refused the wait for room.
            let gpu = memory.driver.uuid(block.device())?;
            let allocation = memory.restores.wait_for(gpu).or(Err(Cause::WrongState))?;
            machine.unfinished_move = Some(self.copy(block)?);
            drop(allocation);
            machine.complete_move(memory).map_err(Cause::HalfMoved)
        });
        if machine.unfinished_move.is_some() {
            machine.closed = closed;
            self.set_last_error(moved.as_ref().err().map(ToString::to_string));
            in_background(move || {
                while self.machine.lock().recover(memory).is_err() {
                    thread::sleep(RETRY);
                }
            });
        } else {
            let _ = memory.settle_leftovers();
        }
        moved
    }

    fn bring_to_rest(&self) -> Result<Option<Closed>, Cause> {
        let (deadline, mut patience) = (Instant::now() + self.config.timeout, FIRST_PATIENCE);
        loop {
            let mut closed = None;
            let mut stalled =
                quiesce(&mut closed, self.memory, self.gate, Instant::now() + patience)?;
            let give_up = Instant::now() + FIRST_PATIENCE;
            while let Some(stuck) =
                closed.as_mut().filter(|_| stalled.is_some() && Instant::now() < give_up)
            {
                stuck.nudge(STEP);
                stalled = quiesce(&mut closed, self.memory, self.gate, Instant::now() + STEP)?;
            }
            match stalled {
                None => return Ok(closed),
                Some(what) if Instant::now() >= deadline => return Err(Cause::Restless(what)),
                Some(_) => drop(closed),
            }
            patience *= 2;
            thread::sleep(PAUSE);
        }
    }

    /// After a failure the block is as it was.
    fn copy(&self, mut block: Block) -> Result<Move, Cause> {
        let (memory, device) = (self.memory, block.device());
        let (driver, contexts) = (memory.driver, memory.contexts.live()?);
        let &(context, _) =
            contexts.iter().find(|(_, of)| *of == device).ok_or(Cause::WrongState)?;
        let copied = driver.in_context(context, || {
            block.open_window(driver)?;
            block.copy_to_new_memory(driver, context)
        });
        match copied {
            Ok(copy) => Ok(Move { block, copy, context }),
            Err(error) => {
                let _ = block.close_window(driver);
                Err(error.into())
            }
        }
    }
}
