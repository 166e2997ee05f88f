//! Where a command asks for GPU memory and host memory, before it takes any.
//!
//! The members say what they need, and hold what is granted as locks in the runtime folder. So a grant
//! ends with the command, or with the process.

mod gpu;
mod host;
mod refusals;

pub(crate) use gpu::Fit;
pub(crate) use refusals::timeout;

use crate::{
    ListGpus,
    group::{Group, Takes},
};
use gpuckpt_protocol::{Failure, Needs};

/// Grants a group its memory, or refuses it.
#[derive(Clone, Copy)]
pub(crate) struct Admission {
    /// Lists the GPUs with their free memory, for members that have no context to ask.
    pub list_gpus: ListGpus,
}

impl Admission {
    /// Refuses a suspend that no image, however small, would make fit. The applications still run.
    pub fn check_host(self, group: &mut Group<impl Takes>) -> Result<Vec<Needs>, Failure> {
        // One member's callbacks may have marked memory in another that had answered already.
        match host::check_early(group) {
            Err(failure) if failure.is_for_lack_of_room() => host::check_early(group),
            early => early,
        }
    }

    /// Reserves the host memory of members that are at rest. `early` is what [`Self::check_host`] has found.
    pub fn reserve_host(
        self,
        group: &mut Group<impl Takes>,
        early: &[Needs],
    ) -> Result<Vec<Needs>, Failure> {
        host::reserve(group, early)
    }

    /// Keeps other resumes off the members' GPUs, and returns the device map that the driver wants.
    pub fn lock_gpus(
        self,
        group: &mut Group<impl Takes>,
        requested_map: &[[String; 2]],
        is_retry: bool,
    ) -> Result<Vec<[String; 2]>, Failure> {
        gpu::claim(group, requested_map, self.list_gpus, is_retry)
    }

    /// Holds what the members need against what is free on the GPUs that they have locked.
    pub fn measure_gpus(
        self,
        group: &mut Group<impl Takes>,
        device_map: Vec<[String; 2]>,
    ) -> Result<Fit, Failure> {
        Fit::measure(group, device_map, self.list_gpus)
    }
}
