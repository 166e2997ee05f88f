//! Moves what the keeper has made into memory of the process's own, before that is shared.

use crate::{Cause, Foreign, Lifecycle, Stage, quiesce::quiesce};
use std::{
    thread,
    time::{Duration, Instant},
};

/// How long the gate first stays closed. Each further attempt is twice as long.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);
/// How long the application runs between two attempts.
const BREATHER: Duration = Duration::from_millis(10);

impl Lifecycle {
    /// Brings the application to rest for the move. The caller must be outside the gate, and should
    /// look again afterwards, since a command may have come first.
    pub fn make_own(&self, wanted: &[Foreign]) -> Result<(), Cause> {
        let (memory, machine) = (self.memory, self.machine.lock());
        if machine.stage != Stage::Running {
            return Ok(());
        }
        let (deadline, mut patience) = (Instant::now() + self.config.timeout, FIRST_PATIENCE);
        let mut closed = None;
        while let Some(what) = quiesce(&mut closed, memory, self.gate, Instant::now() + patience)? {
            if Instant::now() >= deadline {
                return Err(Cause::Restless(what));
            }
            (closed, patience) = (None, patience * 2);
            thread::sleep(BREATHER);
        }
        let mut blocks = memory.blocks();
        blocks.retain(|block| block.is_foreign && wanted.iter().any(|it| it.id == block.id));
        for block in blocks {
            let (id, driver, device) = (block.id, memory.driver, block.device());
            let contexts = memory.contexts.live()?;
            let (context, _) =
                contexts.iter().find(|(_, of)| *of == device).ok_or(Cause::WrongState)?;
            driver.in_context(*context, || block.move_to_new_memory(driver, *context))?;
            memory.note_own(id);
        }
        Ok(())
    }
}
