//! A simulated `libcuda.so.1`, for tests and for the demo on a machine without a GPU.
//!
//! It has two devices. Their memory holds real bytes and comes poisoned, streams run on threads of
//! their own, and a touch of an unmapped range faults the context. `faults` makes any call fail.
//! The same file serves as `libnvidia-ml.so.1`.

/// Exports driver functions, and lists them in the module's `TABLE` for `cuGetProcAddress`.
macro_rules! api {
    ($($(#[$doc:meta])* fn $name:ident($($arg:ident: $ty:ty),*) $body:block)*) => {
        pub const TABLE: &[(&str, *const ())] = &[$((stringify!($name), $name as *const ())),*];

        $(
            $(#[$doc])*
            // SAFETY: nothing else in the library has the name.
            #[unsafe(no_mangle)]
            extern "C" fn $name($($arg: $ty),*) -> gpuckpt_cuda::CuResult {
                crate::faults::intercept(stringify!($name))?;
                crate::checkpoint::admit(stringify!($name))?;
                let _published = crate::Publishes(stringify!($name));
                $body
            }
        )*
    };
}

mod cards;
mod checkpoint;
mod codec;
mod context;
mod copy;
mod faults;
mod host;
mod kernel;
mod lookup;
mod memory;
mod pipes;
mod pointer;
mod pool;
mod presence;
mod queue;
mod sharing;
mod stream;
mod vmm;
mod world;

use gpuckpt_cuda::{Code, CuResult};
use std::{
    ffi::{CStr, c_char},
    num::NonZeroU32,
};

/// After a call of that name, tells other processes what this one uses, if that may have changed.
struct Publishes(&'static str);

impl Drop for Publishes {
    fn drop(&mut self) {
        let changes = [
            "Alloc",
            "Create",
            "CtxDestroy",
            "CtxReset",
            "CtxRetain",
            "Export",
            "Free",
            "Import",
            "MemHandle",
            "Release",
            "SetLimit",
            "Unmap",
        ];
        if changes.iter().any(|part| self.0.contains(part)) && !self.0.contains("Event") {
            cards::publish();
        }
    }
}

/// An output parameter.
type Out<'a, T> = Option<&'a mut T>;

fn put<T>(out: Out<T>, value: T) -> CuResult {
    *out.ok_or(Code::INVALID_VALUE)? = value;
    Ok(())
}

fn ensure(condition: bool, code: Code) -> CuResult {
    if condition { Ok(()) } else { Err(code) }
}

/// An error that `Code` has no name for.
const fn code(number: u32) -> Code {
    Code(NonZeroU32::new(number).unwrap())
}

/// A C string argument. Only C callers make one.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn read(self) -> String {
        // SAFETY: the API has callers pass a C string.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned()
    }
}

/// A host address or an array argument. Only C callers make one.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Host(usize);

impl Host {
    fn slice<'a, T>(self, len: usize) -> &'a [T] {
        // SAFETY: the API has callers pass `len` elements, and keep them until the work is done.
        unsafe { std::slice::from_raw_parts(self.0 as *const T, len) }
    }

    fn slice_mut<'a, T>(self, len: usize) -> &'a mut [T] {
        // SAFETY: as above, and they leave an output alone until then.
        unsafe { std::slice::from_raw_parts_mut(self.0 as *mut T, len) }
    }

    fn write_text(self, len: i32, text: &str) -> CuResult {
        ensure(len as usize > text.len(), Code::INVALID_VALUE)?;
        self.slice_mut(text.len() + 1).copy_from_slice(format!("{text}\0").as_bytes());
        Ok(())
    }

    fn read<T: Copy>(self) -> T {
        self.slice(1)[0]
    }
}
