//! Random names.

use rustix::rand::{GetRandomFlags, getrandom};
use std::io;

/// 128 random bits, in hexadecimal.
pub fn random_id() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
