//! The state that commands change, one at a time.

use crate::{
    Cause, Memory,
    block::Block,
    lifecycle::{driver_lock::TrialLock, quiesce::Closed, shrink::Shrunk},
    saved::{footprint::Footprint, saved_memory::SavedMemory},
};
use gpuckpt_cuda::{CallError, Context, Span, retry_once, unmap_for_good};
use gpuckpt_protocol::Stage;

/// What changes as the lifecycle is walked.
#[derive(Default)]
pub(crate) struct Machine {
    pub stage: Stage,
    pub closed: Option<Closed>,
    pub saved: SavedMemory,
    pub shrunk: Shrunk,
    pub trial_lock: TrialLock,
    /// Measured while the driver could still be asked.
    pub footprint: Footprint,
    /// Whether the driver's restore failed, and has not succeeded since.
    pub harmed: bool,
    /// While there is one, the gate stays closed although the stage is `Running`.
    pub unfinished_move: Option<Move>,
    /// How often tidying has started.
    pub tidyings: u64,
}

/// A block whose bytes are in `copy`, and perhaps nowhere else.
pub(crate) struct Move {
    pub block: Block,
    pub copy: Span,
    pub context: Context,
}

impl Move {
    /// Puts the copy behind the block's addresses. After a failure it can be called again.
    fn map(&mut self, memory: &Memory) -> Result<(), CallError> {
        let (driver, copy) = (memory.driver, self.copy);
        memory.settle_leftovers()?;
        driver.in_context(self.context, || {
            self.block.release(driver)?;
            self.block.restore_from(driver, || driver.retain(copy.address))
        })
    }
}

impl Machine {
    /// Completes the move that is under way, if one is. The gate must be closed.
    pub fn complete_move(&mut self, memory: &Memory) -> Result<(), CallError> {
        if let Some(under_way) = &mut self.unfinished_move {
            retry_once(|| under_way.map(memory))?;
        }
        if let Some(Move { block, copy, .. }) = self.unfinished_move.take() {
            memory.note_own(block.id);
            // What fails here stays with the driver's leftovers.
            let _ = (unmap_for_good(memory.driver, copy), block.close_window(memory.driver));
        }
        Ok(())
    }

    /// Completes a move that has failed halfway, and then opens the gate.
    pub fn recover(&mut self, memory: &Memory) -> Result<(), Cause> {
        if self.unfinished_move.is_some() {
            self.complete_move(memory).map_err(Cause::HalfMoved)?;
            self.closed = None;
        }
        Ok(())
    }
}
