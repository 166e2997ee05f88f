//! Copies. They tell which ranges the host uploads to: layout information, never a source of data.
//!
//! Where one hook serves a synchronous function too, that function ignores the stream.

use super::Ptr;
use crate::runtime;
use gpuckpt_cuda::{Address, Code, CuResult, MemoryType, Span, Stream};

/// Of a strided copy, at most this many rows are noted.
const MAX_ROWS: usize = 2048;

hooks! {
    fn host_to_device["cuMemcpyHtoD_v2", "cuMemcpyHtoDAsync_v2"](
        call; to: Address, from: usize, len: usize, stream: usize
    ) {
        call.real().map(|()| record(to, len, None))
    }

    fn unified["cuMemcpy"](call; to: Address, from: Address, len: usize) {
        let copied = call.real().map(|()| record(to, len, Some(from)));
        copied.or_else(|code| between_devices(code, to, from, len, call.stream(Stream::NULL)))
    }

    fn unified_async["cuMemcpyAsync"](call; to: Address, from: Address, len: usize, stream: Stream) {
        let copied = call.real().map(|()| record(to, len, Some(from)));
        copied.or_else(|code| between_devices(code, to, from, len, call.stream(stream)))
    }

    fn with_attributes["cuMemcpyWithAttributesAsync"](
        call; to: Address, from: Address, len: usize, attributes: usize, stream: usize
    ) {
        call.real().map(|()| record(to, len, Some(from)))
    }

    fn device_to_device["cuMemcpyDtoD_v2"](call; to: Address, from: Address, len: usize) {
        call.real().or_else(|code| between_devices(code, to, from, len, call.stream(Stream::NULL)))
    }

    fn device_to_device_async["cuMemcpyDtoDAsync_v2"](call; to: Address, from: Address, len: usize, stream: Stream) {
        call.real().or_else(|code| between_devices(code, to, from, len, call.stream(stream)))
    }

    fn batch["cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2"](
        call; to: Ptr<Address>, from: Ptr<Address>, len: Ptr<usize>, count: usize,
        a: usize, b: usize, c: usize, d: usize, e: usize
    ) {
        call.real()?;
        for index in 0..count {
            // SAFETY: each of the three arrays has `count` elements.
            let (to, len, from) = unsafe { (to.nth(index)?, len.nth(index)?, from.nth(index)?) };
            record(to, len, Some(from));
        }
        Ok(())
    }

    fn plane["cuMemcpy2D_v2", "cuMemcpy2DUnaligned_v2", "cuMemcpy2DAsync_v2"](
        call; copy: Ptr<Copy2d>, stream: usize
    ) {
        call.real()?;
        let Copy2d { from, to, width, height } = copy.get()?;
        record_block(from.into(), to.into(), [width, height, 1])
    }

    fn volume["cuMemcpy3D_v2", "cuMemcpy3DAsync_v2"](call; copy: Ptr<Copy3d>, stream: usize) {
        call.real()?;
        let Copy3d { from, to, extent } = copy.get()?;
        record_block(from, to, extent)
    }
}

/// `CUDA_MEMCPY2D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Copy2d {
    from: Side2d,
    to: Side2d,
    width: usize,
    height: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Side2d {
    origin: [usize; 2],
    place: Place,
    pitch: usize,
}

/// `CUDA_MEMCPY3D`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Copy3d {
    from: Side3d,
    to: Side3d,
    extent: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Side3d {
    origin: [usize; 3],
    level: usize,
    place: Place,
    reserved: usize,
    pitch: usize,
    height: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Place {
    kind: MemoryType,
    host: usize,
    address: Address,
    array: usize,
}

impl From<Side2d> for Side3d {
    fn from(Side2d { origin: [x, y], place, pitch }: Side2d) -> Self {
        Self { origin: [x, y, 0], level: 0, place, reserved: 0, pitch, height: 0 }
    }
}

#[inline]
fn record(address: Address, len: usize, unified_source: Option<Address>) {
    if let Some(runtime) = runtime::get() {
        runtime.memory.record_upload(Span { address, len }, unified_source);
    }
}

/// The second try for a copy that the driver has refused with `code`.
#[cold]
fn between_devices(code: Code, to: Address, from: Address, len: usize, stream: Stream) -> CuResult {
    let runtime = runtime::get().filter(|_| code == Code::INVALID_VALUE);
    runtime
        .and_then(|runtime| runtime.memory.copy_between_devices(to, from, len, stream))
        .unwrap_or(Err(code))
}

fn record_block(from: Side3d, to: Side3d, [width, height, depth]: [usize; 3]) -> CuResult {
    let is_upload = match (from.place.kind, to.place.kind) {
        (MemoryType::HOST, MemoryType::DEVICE | MemoryType::UNIFIED) => true,
        (MemoryType::UNIFIED, MemoryType::DEVICE | MemoryType::UNIFIED) => runtime::get()
            .is_some_and(|runtime| !runtime.driver.is_device_memory(from.place.address)),
        _ => false,
    };
    if is_upload {
        let [x, y, z] = to.origin;
        let (len, rows) = if width == to.pitch { (width * height, 1) } else { (width, height) };
        let starts = (z..z + depth)
            .flat_map(|z| (y..y + rows).map(move |y| (z * to.height + y) * to.pitch + x));
        starts
            .take(MAX_ROWS)
            .for_each(|offset| record(to.place.address + offset as u64, len, None));
    }
    Ok(())
}
