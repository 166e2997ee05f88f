//! How a message goes over the socket: one line of JSON, with the protocol's version.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A process finishes the command by itself once its coordinator has been silent for this long.
pub(crate) const SILENCE: Duration = Duration::from_secs(10);
/// How often a coordinator sends an empty line.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);

/// The protocol version that this build speaks.
pub const VERSION: u32 = 1;

/// A message with its protocol version.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Versioned<T> {
    pub version: u32,
    /// The receiver's [key](crate::access), from a caller that its user namespace does not map.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(flatten)]
    pub body: T,
}

pub(crate) fn encode(body: impl Serialize) -> std::io::Result<Vec<u8>> {
    encode_with_key(body, None)
}

pub(crate) fn encode_with_key(
    body: impl Serialize,
    key: Option<String>,
) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Versioned { version: VERSION, key, body })?;
    line.push(b'\n');
    Ok(line)
}
