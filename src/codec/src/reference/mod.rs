//! The kernels on the CPU. The GPU's results must equal these, byte for byte.

mod code;
mod digest;
mod survey;

pub use code::{FORMATS, Format, decode, encode};
pub use digest::digest;
pub use survey::survey;

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word))
}
