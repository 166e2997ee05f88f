//! Looks at device memory in tiles, and codes those that hold floating-point numbers.
//!
//! [`Kernels`] does that on the GPU. [`reference`] does the same on the CPU, and defines the result.

mod abi;
mod compiled;
mod kernels;
pub mod reference;

pub use abi::*;
pub use compiled::Compiled;
pub use kernels::Kernels;
