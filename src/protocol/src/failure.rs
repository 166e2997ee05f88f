//! Why a request failed.

use serde::{Deserialize, Serialize};
use std::num::NonZeroU32;

/// The kinds of failure that a caller can act on. On the socket each is its `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "u32", into = "u32")]
pub enum ErrorKind {
    /// An argument is wrong.
    InvalidValue,
    /// The host or a GPU has too little free memory.
    NoRoom,
    /// A wait has reached its limit, or another process is in the way. A later try may succeed.
    NotReady,
    /// The process or the machine has something that gpuckpt cannot handle.
    NotSupported,
    /// Any other `CUresult`. Make it with `from`, which knows the codes that have a kind.
    Other(u32),
}

impl From<ErrorKind> for u32 {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidValue => 1,
            ErrorKind::NoRoom => 2,
            ErrorKind::NotReady => 600,
            ErrorKind::NotSupported => 801,
            ErrorKind::Other(code) => code,
        }
    }
}

impl From<u32> for ErrorKind {
    fn from(code: u32) -> Self {
        let named = [Self::InvalidValue, Self::NoRoom, Self::NotReady, Self::NotSupported];
        named.into_iter().find(|&kind| u32::from(kind) == code).unwrap_or(Self::Other(code))
    }
}

/// A failed request.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}{message}", pid.map(|pid| format!("process {pid}: ")).unwrap_or_default())]
pub struct Failure {
    /// One line for a person.
    pub message: String,
    /// Whether the process may be beyond recovery.
    pub harmed: bool,
    /// What kind of failure it is, where the driver's checkpoint API has a code for that.
    #[serde(rename = "cuda_error")]
    pub kind: Option<ErrorKind>,
    /// The process that the failure is about, where a controller knows of one.
    pub pid: Option<u32>,
    /// How much of the message is its cause, if the rest says where the processes are left.
    #[serde(skip)]
    pub cause_len: Option<usize>,
}

impl Failure {
    /// A request that was turned down before anything happened.
    pub fn refusal(message: impl Into<String>) -> Self {
        Self { message: message.into(), harmed: false, kind: None, pid: None, cause_len: None }
    }

    /// A failure for which the driver's API has a code.
    pub fn with_kind(message: impl Into<String>, kind: ErrorKind) -> Self {
        Self { kind: Some(kind), ..Self::refusal(message) }
    }

    /// Whether the command may succeed once there is more room.
    pub fn is_for_lack_of_room(&self) -> bool {
        !self.harmed && self.kind == Some(ErrorKind::NoRoom)
    }

    /// The `CUresult` that the driver's checkpoint API would give, if any.
    pub fn cuda_error(&self) -> Option<NonZeroU32> {
        NonZeroU32::new(self.kind?.into())
    }

    /// The exit code of a command that fails so.
    pub fn exit_code(&self) -> u8 {
        if self.harmed { 3 } else { 1 }
    }

    /// The message, without where the processes are left.
    pub fn cause(&self) -> &str {
        self.cause_len.and_then(|len| self.message.get(..len)).unwrap_or(&self.message)
    }

    /// The same failure, as that of process `pid`.
    pub fn of(self, pid: u32) -> Self {
        Self { pid: Some(pid), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::{ErrorKind::*, *};
    use serde_json::json;

    #[test]
    fn a_kind_is_its_cuda_error_on_the_socket() {
        let kinds = [
            (1, InvalidValue),
            (2, NoRoom),
            (600, NotReady),
            (801, NotSupported),
            (304, Other(304)),
        ];
        for (code, kind) in kinds {
            let line = json!({"message": "m", "harmed": false, "cuda_error": code, "pid": null});
            assert_eq!(serde_json::to_value(Failure::with_kind("m", kind)).unwrap(), line);
            assert_eq!(serde_json::from_value::<Failure>(line).unwrap().kind, Some(kind));
        }
    }

    #[test]
    fn a_failure_without_a_code_has_no_kind() {
        let line = json!({"message": "m", "harmed": false});
        assert_eq!(serde_json::from_value::<Failure>(line).unwrap().kind, None);
    }
}
