//! The pointers that C callers pass.

use gpuckpt_cuda::{Code, CuResult};

/// A pointer argument: null, or valid for the call. Each C API demands that of its callers, and safe Rust
/// cannot make one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

impl<T: Copy> Ptr<T> {
    /// For a pointer that has not come as an argument.
    ///
    /// # Safety
    /// It must be null, or valid for all that the result is used for.
    pub unsafe fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    pub fn as_raw(self) -> *mut T {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Reads an input, or an output that the driver has written.
    pub fn get(self) -> Result<T, Code> {
        // SAFETY: see the type.
        unsafe { self.nth(0) }
    }

    /// Reads one element of an array.
    ///
    /// # Safety
    /// The call must say that the array is longer than `index`.
    pub unsafe fn nth(self, index: usize) -> Result<T, Code> {
        if self.is_null() {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: the pointer is valid, and the caller vouches for the index.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    /// Reads a whole array.
    ///
    /// # Safety
    /// The call must say that the array has `count` elements.
    pub unsafe fn all(self, count: usize) -> Result<Vec<T>, Code> {
        // SAFETY: each index is below `count`.
        (0..count).map(|index| unsafe { self.nth(index) }).collect()
    }

    /// For an argument whose type another argument gives.
    ///
    /// # Safety
    /// That type must be `U`.
    pub unsafe fn cast<U>(self) -> Ptr<U> {
        Ptr(self.0.cast())
    }

    /// Writes an output.
    pub fn set(self, value: T) -> CuResult {
        if self.is_null() {
            return Err(Code::INVALID_VALUE);
        }
        // SAFETY: see the type.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}
