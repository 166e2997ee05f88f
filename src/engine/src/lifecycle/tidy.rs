//! What is left to do after a resume, while the application runs: unpin the image, then keep it or
//! give it back.
//!
//! Unpinning waits for all work on the GPU and holds the application's calls meanwhile, so it would
//! hang on a kernel that waits for a later call. Each piece therefore gets a short drain of its own.

use crate::{
    Cause, DRIVER_IMAGE, KeepImage, Lifecycle,
    background::in_background,
    lifecycle::{machine::Machine, quiesce::quiesce},
};
use gpuckpt_cuda::ProcessState;
use gpuckpt_host::memory_limits;
use gpuckpt_protocol::Stage;
use std::{
    thread,
    time::{Duration, Instant},
};

/// `auto` keeps an image only if this share of each memory limit is still available beside it.
const SPARE_SHARE: u64 = 4;
/// How long a drain may take, at first and at most.
const PATIENCE: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];
/// The application runs this many times as long as it was held.
const PAUSE_FACTOR: u32 = 3;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const MANY_STALLS: u32 = 8;

impl Machine {
    /// Whether no later command has taken the tidying of this number over.
    fn awaits(&self, number: u64) -> bool {
        self.tidyings == number && self.stage <= Stage::Locked
    }
}

impl Lifecycle {
    /// Starts the tidying, once the device holds the memory.
    pub(crate) fn tidy(&'static self, machine: &mut Machine) {
        let has_room = || {
            let rooms = memory_limits();
            !rooms.is_empty() && rooms.iter().all(|room| room.available >= room.limit / SPARE_SHARE)
        };
        let auto = self.config.keep_image == KeepImage::Auto;
        let keep = self.config.keep_image == KeepImage::Always || (auto && has_room());
        DRIVER_IMAGE.tidy(keep, auto);
        machine.tidyings += 1;
        let number = machine.tidyings;
        if !keep && !machine.saved.is_pinned() {
            return machine.saved.give_back();
        }
        in_background(move || {
            if let Err(error) = self.unpin(number) {
                tracing::warn!("the image stays pinned until the next suspend: {error}");
            }
            let mut machine = self.machine.lock();
            if !machine.awaits(number) || machine.saved.is_pinned() {
                return;
            }
            if !keep {
                machine.saved.give_back();
                self.progress.update(|now| now.image_bytes = 0);
            } else if auto {
                machine.saved.make_reclaimable();
            }
        });
    }

    /// Waits for the piece that is being unpinned, and starts no more. The driver ends with the
    /// process, and must not be called then.
    pub fn stop_tidying(&self) {
        *self.may_unpin.lock() = false;
    }

    fn unpin(&self, number: u64) -> Result<(), Cause> {
        let (mut patience, mut stalls) = (PATIENCE[0], 0);
        loop {
            let (mut machine, may_unpin) = (self.machine.lock(), self.may_unpin.lock());
            if !*may_unpin || !machine.awaits(number) || !machine.saved.is_pinned() {
                return Ok(());
            }
            let (start, mut closed) = (Instant::now(), None);
            // Under an outside caller's lock, every other call would wait.
            let state = self.memory.driver.own_process().state();
            let is_at_rest = machine.unfinished_move.is_none()
                && state.ok().is_none_or(|state| state == ProcessState::RUNNING)
                && (machine.stage == Stage::Locked
                    || quiesce(&mut closed, self.memory, self.gate, start + patience)?.is_none());
            if is_at_rest {
                // A drain that took long should be worth its while.
                machine.saved.unpin(self.memory, Some(Instant::now() + start.elapsed()))?;
                stalls = 0;
            } else {
                (patience, stalls) = ((patience * 2).min(PATIENCE[1]), stalls + 1);
                if stalls == MANY_STALLS {
                    tracing::warn!("the image stays pinned until the GPU comes to rest");
                }
            }
            drop((closed, may_unpin, machine));
            thread::sleep(
                (start.elapsed() * (PAUSE_FACTOR << stalls.min(MANY_STALLS))).min(LONGEST_PAUSE),
            );
        }
    }
}
