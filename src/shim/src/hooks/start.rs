//! Starting CUDA, and asking it for its functions.

use super::Ptr;
use crate::{agent::start::start, libcuda};
use gpuckpt_cuda::CuResult;

hooks! {
    fn init["cuInit"](call; flags: u32) {
        call.real()?;
        if let Some(libcuda) = libcuda::get() {
            start(&libcuda.driver);
        }
        Ok(())
    }

    fn get_proc_address["cuGetProcAddress"](call; name: usize, function: Ptr<usize>, version: i32, flags: u64) {
        call.real().and_then(|()| swap_for_stub(function))
    }

    fn get_proc_address_v2["cuGetProcAddress_v2"](
        call; name: usize, function: Ptr<usize>, version: i32, flags: u64, status: usize
    ) {
        call.real().and_then(|()| swap_for_stub(function))
    }
}

/// The driver has chosen the ABI. Its nulls stay nulls.
fn swap_for_stub(function: Ptr<usize>) -> CuResult {
    match (function.get(), libcuda::get()) {
        (Ok(real @ 1..), Some(libcuda)) => function.set(libcuda.stub_for(real)),
        _ => Ok(()),
    }
}
