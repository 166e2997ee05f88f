//! Has the application's allocations wait while another process is resumed onto their GPU.

use crate::{gate, settings};
use gpuckpt_cuda::{Code, Uuid};
use gpuckpt_engine::Restores;
use gpuckpt_host::locks::{self, Allocation, Restore, Waited};
use parking_lot::Mutex;
use std::{any::Any, time::Instant};

/// The resumes that a wait has given up on, with their GPUs. Later allocations do not wait for them again.
static GIVEN_UP: Mutex<Vec<(Uuid, Restore)>> = Mutex::new(Vec::new());

/// The GPUs' lock files.
pub struct LockFiles;

impl Restores for LockFiles {
    fn wait_for(&self, gpu: Uuid) -> Result<Box<dyn Any>, Code> {
        let (settings, uuid, start) = (settings::get(), gpu.to_string(), Instant::now());
        let begin = || Allocation::begin(&settings.runtime_dir, &uuid);
        loop {
            match begin() {
                Ok(Ok(allocation)) => {
                    GIVEN_UP.lock().retain(|(of, _)| *of != gpu);
                    return Ok(Box::new(allocation));
                }
                Ok(Err(restore)) if !GIVEN_UP.lock().contains(&(gpu, restore)) => {}
                // Without the folder nothing has been suspended. A resume warns of one that is unusable.
                _ => return Ok(Box::new(())),
            }
            let (left, mut latest) =
                (settings.engine.timeout.saturating_sub(start.elapsed()), None);
            let mut wait = || {
                locks::wait(left, false, || {
                    latest = begin()?.err();
                    Ok(latest.map(|restore| restore.holder))
                })
            };
            // The resume may be half of a swap, whose other half has to drain this process.
            let waited = if gate::is_inside() { gate::outside(|| Ok(wait()))? } else { wait() };
            if let Ok(Waited::Held(holder) | Waited::PassedOver(holder)) = waited {
                tracing::warn!(
                    "an allocation on {uuid} goes ahead, after {:.1?} of waiting for the resume of {holder}",
                    start.elapsed()
                );
                GIVEN_UP.lock().extend(latest.map(|restore| (gpu, restore)));
                return Ok(Box::new(()));
            }
        }
    }
}
