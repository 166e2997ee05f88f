//! One process, reached through gpuckpt where that answers, and otherwise through the driver.

use crate::arguments::{Action, Arguments};
use gpuckpt_control::{Client, ClientError, NO_DRIVER};
use gpuckpt_cuda::{CallError, Code, Driver, ProcessState, Uuid};
use gpuckpt_host::Target;
use gpuckpt_protocol::{Failure, Request, Status};
use std::{fmt, time::Duration};

/// The driver's words for a failure, and gpuckpt's if it has more to say.
pub struct Error(String, Option<String>);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0)?;
        self.1.as_ref().map_or(Ok(()), |more| write!(f, " (gpuckpt: {more})"))
    }
}

pub struct Process {
    driver: Driver,
    target: Target,
}

impl Process {
    pub fn new(pid: u32) -> Result<Self, String> {
        Ok(Self { driver: Driver::load().or(Err(NO_DRIVER))?, target: Target(pid).process() })
    }

    pub fn restore_thread(&self) -> Option<i32> {
        self.driver.process(self.target.0).restore_thread().ok()
    }

    /// The driver's state, unless gpuckpt holds a process that the driver sees as running.
    pub fn state(&self) -> Result<ProcessState, Error> {
        let state =
            self.driver.process(self.target.0).state().map_err(|error| self.by_driver(error))?;
        let ours = if state == ProcessState::RUNNING { self.status()? } else { None };
        Ok(ours.map_or(state, |status| ProcessState(status.cuda_state)))
    }

    pub fn act(&self, action: Action, arguments: &Arguments) -> Result<(), Error> {
        let Arguments { timeout_ms, device_map, .. } = arguments;
        let process = self.driver.process(self.target.0);
        // One that the driver has locked while gpuckpt sees it running was locked past gpuckpt.
        let is_ours = |status: Status| {
            status.cuda_state != ProcessState::RUNNING.0
                || process.state() == Ok(ProcessState::RUNNING)
        };
        let status = match self.status() {
            // What the driver has locked, it can finish.
            Err(_) if process.state().is_ok_and(|state| state != ProcessState::RUNNING) => None,
            status => status?,
        };
        if !status.is_some_and(is_ours) {
            let done = match action {
                Action::Lock => process.lock(timeout_ms.map(|ms| Duration::from_millis(ms.into()))),
                Action::Checkpoint => process.checkpoint(),
                Action::Restore => process.restore(&Uuid::pairs(device_map).unwrap_or_default()),
                Action::Unlock => process.unlock(),
            };
            return done.map_err(|error| self.by_driver(error));
        }
        let request = match action {
            Action::Lock => Request::Lock {
                timeout_ms: Some(timeout_ms.unwrap_or(u32::MAX).into()),
                hand_over: true,
            },
            Action::Checkpoint => Request::Checkpoint,
            Action::Restore => Request::Restore { device_map: device_map.clone() },
            Action::Unlock => Request::Unlock,
        };
        Client::across_namespaces(self.target.0)
            .command(&request)
            .map(drop)
            .map_err(|error| self.by_gpuckpt(error))
    }

    /// `None` if gpuckpt is not in the process, or CRIU holds its threads. One that it serves and that
    /// cannot be reached is an error, since the driver loses a process that holds imported memory.
    fn status(&self) -> Result<Option<Status>, Error> {
        if self.target.is_frozen() {
            return Ok(None);
        }
        match Client::across_namespaces(self.target.0).status() {
            Ok(status) => Ok(Some(status)),
            Err(error) if self.target.is_served() => Err(self.by_gpuckpt(error)),
            Err(_) => Ok(None),
        }
    }

    fn by_driver(&self, error: CallError) -> Error {
        Error(self.driver.describe(error.code), None)
    }

    fn by_gpuckpt(&self, error: ClientError) -> Error {
        let failure: Failure = error.into();
        let code = failure.cuda_error().map_or(Code::OPERATING_SYSTEM, Code);
        let message = failure.message;
        Error(self.driver.describe(code), Some(message))
    }
}
