//! The kernels as each GPU can load them.

use gpuckpt_cuda::{CallError, Device, Driver};
use std::{borrow::Cow, ffi::CStr};

const PTX: &CStr = match CStr::from_bytes_with_nul(
    concat!(include_str!("../kernels/compiled/kernels.ptx"), "\0").as_bytes(),
) {
    Ok(text) => text,
    Err(_) => panic!("the PTX holds a NUL"),
};

/// The kernels' machine code for one GPU.
#[derive(Clone)]
pub struct Compiled(pub(crate) Cow<'static, [u8]>);

impl Compiled {
    /// The code for `device`, or `None` if that is older than compute capability 7.5.
    ///
    /// For a GPU that is newer than the embedded machine code, the driver compiles the PTX. That
    /// takes a second, and the loader's lock.
    pub fn for_device(driver: &Driver, device: Device) -> Result<Option<Self>, CallError> {
        let forced = std::env::var_os("CUDA_FORCE_PTX_JIT").is_some_and(|value| value == "1");
        let code: &[u8] = match (driver.compute_capability(device)?, forced) {
            ((..7, _) | (7, ..5), _) => return Ok(None),
            ((7, _), false) => include_bytes!("../kernels/compiled/sm_75.cubin"),
            ((8, _), false) => include_bytes!("../kernels/compiled/sm_80.cubin"),
            ((9, _), false) => include_bytes!("../kernels/compiled/sm_90.cubin"),
            ((10, 0 | 3), false) => include_bytes!("../kernels/compiled/sm_100.cubin"),
            ((12, _), false) => include_bytes!("../kernels/compiled/sm_120.cubin"),
            _ => return driver.compile(device, PTX).map(|code| Some(Self(code.into()))),
        };
        Ok(Some(Self(code.into())))
    }
}
