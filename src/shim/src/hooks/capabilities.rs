//! Hides multicast and fabric support under `GPUCKPT_HIDE_MULTICAST`.
//!
//! A suspend must refuse both. NCCL, PyTorch and the engines each test for them, by an attribute or
//! by a trial allocation, and have a way without.

use super::Ptr;
use crate::settings;
use gpuckpt_cuda::{Code, CuResult, Device, DeviceAttribute, HANDLE_TYPE_FABRIC};

hooks! {
    fn attribute["cuDeviceGetAttribute"](call; value: Ptr<u32>, attribute: DeviceAttribute, device: Device) {
        call.real()?;
        match attribute {
            _ if !settings::get().hide_multicast => Ok(()),
            DeviceAttribute::MULTICAST_SUPPORTED | DeviceAttribute::HANDLE_TYPE_FABRIC_SUPPORTED => value.set(0),
            DeviceAttribute::MEMPOOL_SUPPORTED_HANDLE_TYPES => value.set(value.get()? & !HANDLE_TYPE_FABRIC),
            _ => Ok(()),
        }
    }

    fn multicast_granularity["cuMulticastGetGranularity"](call; size: usize, prop: usize, option: u32) {
        check_multicast().and_then(|()| call.real())
    }
}

/// Fails as a GPU without multicast does.
pub(super) fn check_multicast() -> CuResult {
    if settings::get().hide_multicast { Err(Code::NOT_SUPPORTED) } else { Ok(()) }
}

/// Fails as a GPU without fabric handles does, if `handle_types` asks for one.
pub(super) fn check_handle_types(handle_types: u32) -> CuResult {
    if handle_types & HANDLE_TYPE_FABRIC == 0 { Ok(()) } else { check_multicast() }
}
