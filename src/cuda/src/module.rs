//! Kernels of our own, and the device memory that they work in.

use crate::{
    Address, CallError, Context, Device, DeviceAttribute, Driver, Function, Stream, api::output,
    retry_once,
};
use std::{ffi::CStr, ptr::null};

const JIT_INPUT_PTX: u32 = 1;

/// Loaded machine code. Its context must outlive it.
pub struct Module {
    driver: &'static Driver,
    context: Context,
    handle: usize,
}

impl Module {
    /// Loads `code` in the current context, which is `context`.
    ///
    /// # Safety
    /// `code` must be a whole cubin, since the driver takes its length from its header.
    pub unsafe fn load(
        driver: &'static Driver,
        context: Context,
        code: &[u8],
    ) -> Result<Self, CallError> {
        // SAFETY: the caller vouches for the code, of which the driver keeps a copy.
        let handle = output(|handle| unsafe { driver.cuModuleLoadData(handle, code.as_ptr()) })?;
        Ok(Self { driver, context, handle })
    }

    /// One of its kernels.
    pub fn function(&self, name: &CStr) -> Result<Function, CallError> {
        // SAFETY: the name is a C string.
        output(|found| unsafe {
            self.driver.cuModuleGetFunction(found, self.handle, name.as_ptr())
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let driver = self.driver;
        give_back(driver, self.context, || driver.cuModuleUnload(self.handle));
    }
}

/// Device memory that the application does not know of. Its context must outlive it.
pub struct Scratch {
    driver: &'static Driver,
    context: Context,
    address: Address,
}

impl Scratch {
    /// Allocates it in the current context, which is `context`.
    pub fn new(driver: &'static Driver, context: Context, len: usize) -> Result<Self, CallError> {
        Ok(Self { driver, context, address: driver.allocate(len)? })
    }

    /// The address of the byte at `offset`.
    pub fn at(&self, offset: usize) -> Address {
        self.address + offset as u64
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let driver = self.driver;
        give_back(driver, self.context, || driver.cuMemFree_v2(self.address));
    }
}

fn give_back(driver: &Driver, context: Context, call: impl Fn() -> Result<(), CallError>) {
    let _ = retry_once(|| driver.in_context(context, &call));
}

impl Driver {
    /// A device's major and minor version.
    pub fn compute_capability(&self, device: Device) -> Result<(i32, i32), CallError> {
        Ok((
            self.attribute(device, DeviceAttribute::COMPUTE_CAPABILITY_MAJOR)?,
            self.attribute(device, DeviceAttribute::COMPUTE_CAPABILITY_MINOR)?,
        ))
    }

    /// Compiles PTX into a cubin, in a context of its own, since the application may end its own.
    pub fn compile(&self, device: Device, ptx: &CStr) -> Result<Vec<u8>, CallError> {
        let context = output(|context| self.cuCtxCreate_v2(context, 0, device))?;
        let compiled = self.link(ptx);
        retry_once(|| self.cuCtxDestroy_v2(context)).and(compiled)
    }

    fn link(&self, ptx: &CStr) -> Result<Vec<u8>, CallError> {
        // SAFETY: there are no options.
        let link = output(|link| unsafe { self.cuLinkCreate_v2(0, null(), null(), link) })?;
        let (text, len) = (ptx.as_ptr(), ptx.to_bytes_with_nul().len());
        // SAFETY: the pointer and the length describe the text, which the driver only reads.
        let added = unsafe {
            self.cuLinkAddData_v2(link, JIT_INPUT_PTX, text, len, null(), 0, null(), null())
        };
        let (mut code, mut len) = (null(), 0);
        let compiled = added.and_then(|()| self.cuLinkComplete(link, &mut code, &mut len));
        // SAFETY: the driver has given these bytes, and keeps them until the link is destroyed.
        let compiled = compiled.map(|()| unsafe { std::slice::from_raw_parts(code, len) }.to_vec());
        let _ = retry_once(|| self.cuLinkDestroy(link));
        compiled
    }

    /// Queues a kernel of one parameter.
    ///
    /// # Safety
    /// The parameter must be a `T`, and the kernel must not write to host memory that Rust owns.
    pub unsafe fn launch<T>(
        &self,
        kernel: Function,
        blocks: u32,
        threads: u32,
        stream: Stream,
        parameter: &T,
    ) -> Result<(), CallError> {
        let all = [std::ptr::from_ref(parameter).cast()];
        // SAFETY: the caller vouches for the kernel, and the driver copies the parameter at once.
        unsafe {
            self.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, all.as_ptr(), 0)
        }
    }
}
