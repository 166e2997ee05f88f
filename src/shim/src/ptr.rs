//! The pointers that C callers pass.

use gpuckpt_cuda::{Code, CuResult};

/// A pointer argument. Only C callers make one, and each API has them pass null or a
/// pointer that is valid for the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ptr<T>(pub *mut T);

impl<T: Copy> Ptr<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Reads an input, or an output that the driver has written.
    pub fn get(self) -> Result<T, Code> {
        self.nth(0)
    }

    /// Reads from an array that the call says is longer than `index`.
    pub fn nth(self, index: usize) -> Result<T, Code> {
        // SAFETY: see the type.
        (!self.is_null())
            .then(|| unsafe { self.0.add(index).read_unaligned() })
            .ok_or(Code::INVALID_VALUE)
    }

    /// Reads an array that the call says has `count` elements.
    pub fn all(self, count: usize) -> Result<Vec<T>, Code> {
        (0..count).map(|index| self.nth(index)).collect()
    }

    /// For an argument whose type another argument gives.
    pub fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// Writes an output.
    pub fn set(self, value: T) -> CuResult {
        // SAFETY: see the type.
        (!self.is_null())
            .then(|| unsafe { self.0.write_unaligned(value) })
            .ok_or(Code::INVALID_VALUE)
    }
}
