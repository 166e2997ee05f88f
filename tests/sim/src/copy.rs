//! Copies, and pinned host memory.

use crate::{
    Host, Out, code, context, ensure,
    memory::{Owner, Pieces, READ, WRITE},
    put,
    queue::Work,
    stream::{per_thread, synchronize},
    world::{FIRST_ADDRESS, World, world},
};
use gpuckpt_codec::Pull;
use gpuckpt_cuda::{Address, Code, CuResult, Device, Span, Stream};
use std::sync::Arc;

const ALREADY_REGISTERED: Code = code(712);

/// One end of a copy.
enum End {
    Host(Host),
    Device(Pieces),
}

impl World {
    fn is_pinned(&self, host: Address, len: usize) -> bool {
        let pinned = self.pinned.range(..=host as usize).next_back();
        pinned.is_some_and(|(start, (size, _))| host as usize + len <= start + size)
    }

    /// Fails for unmapped device memory, and for host memory that DMA cannot reach.
    fn end(&self, span: Span, device: Option<Device>, access: u32, dma: bool) -> Option<End> {
        if span.address >= FIRST_ADDRESS {
            // A copy reaches every device's `cuMemAlloc` memory, and mapped memory only with access.
            let (_, mapping) = self.mapping_at(span.address)?;
            let reached = device.filter(|_| !matches!(mapping.owner, Owner::Context(_)));
            self.resolve(span, reached.unwrap_or(mapping.physical.device()), access)
                .map(End::Device)
        } else {
            (!dma || self.is_pinned(span.address, span.len))
                .then_some(End::Host(Host(span.address as usize)))
        }
    }
}

fn transfer(to: End, from: End, len: usize) {
    let mut staged = Vec::new();
    let bytes = match (&to, from) {
        (End::Host(to), End::Device(from)) => {
            return from
                .each(|at, piece| to.slice_mut(len)[at..][..piece.len()].copy_from_slice(piece));
        }
        (_, End::Host(from)) => from.slice(len),
        (_, End::Device(from)) => {
            from.each(|_, piece| staged.extend_from_slice(piece));
            &staged
        }
    };
    match to {
        End::Host(to) => to.slice_mut(len).copy_from_slice(bytes),
        End::Device(to) => to.each(|at, piece| piece.copy_from_slice(&bytes[at..][..piece.len()])),
    }
}

/// The work of gpuckpt's kernel of this name.
pub fn pull(device: Device, Pull { to, from, len }: Pull) -> CuResult {
    let end = |address, access| {
        let end = world().end(Span { address, len: len as usize }, Some(device), access, true);
        end.filter(|_| (address | len) % 16 == 0).ok_or(Code::ILLEGAL_ADDRESS)
    };
    transfer(end(to, WRITE)?, end(from, READ)?, len as usize);
    Ok(())
}

fn copy(to: Address, from: Address, len: usize, stream: Stream) -> CuResult {
    let (_, device) = world().current()?;
    copy_by(Some(device), to, from, len, stream)
}

/// Queues a copy by `device`, or by each end's own. Only one that involves no pageable memory may
/// still be running afterwards.
fn copy_by(
    device: Option<Device>,
    to: Address,
    from: Address,
    len: usize,
    stream: Stream,
) -> CuResult {
    let mut locked = world();
    let ends = move |world: &World, dma| {
        let end = |address, access| world.end(Span { address, len }, device, access, dma);
        end(to, WRITE).zip(end(from, READ))
    };
    ends(&locked, false).ok_or(Code::INVALID_VALUE)?;
    let dma = ends(&locked, true).is_some();
    let work: Work = Arc::new(move || {
        let (to, from) = ends(&world(), dma).ok_or(Code::ILLEGAL_ADDRESS)?;
        transfer(to, from, len);
        Ok(())
    });
    locked.submit(stream, work)?;
    drop(locked);
    if dma { Ok(()) } else { synchronize(stream) }
}

fn copy_now(to: Address, from: Address, len: usize) -> CuResult {
    copy(to, from, len, Stream::LEGACY).and_then(|()| synchronize(Stream::LEGACY))
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side {
    x: u64,
    y: u64,
    kind: u32,
    host: Address,
    device: Address,
    array: usize,
    pitch: u64,
}

#[repr(C)]
struct Copy2d {
    from: Side,
    to: Side,
    width: usize,
    height: u64,
}

impl Side {
    fn row(&self, row: u64) -> Address {
        (if self.kind == 1 { self.host } else { self.device })
            + (self.y + row) * self.pitch
            + self.x
    }
}

api! {
    fn cuMemcpy(to: Address, from: Address, len: usize) {
        copy_now(to, from, len)
    }

    fn cuMemcpyHtoD_v2(to: Address, from: Address, len: usize) {
        ensure(to >= FIRST_ADDRESS, Code::INVALID_VALUE).and_then(|()| copy_now(to, from, len))
    }

    fn cuMemcpyDtoH_v2(to: Address, from: Address, len: usize) {
        ensure(from >= FIRST_ADDRESS, Code::INVALID_VALUE).and_then(|()| copy_now(to, from, len))
    }

    fn cuMemcpyHtoDAsync_v2(to: Address, from: Address, len: usize, stream: Stream) {
        copy(to, from, len, stream)
    }

    fn cuMemcpyHtoDAsync_v2_ptsz(to: Address, from: Address, len: usize, stream: Stream) {
        copy(to, from, len, per_thread(stream))
    }

    fn cuMemcpyDtoHAsync_v2(to: Address, from: Address, len: usize, stream: Stream) {
        copy(to, from, len, stream)
    }

    fn cuMemcpyAsync(to: Address, from: Address, len: usize, stream: Stream) {
        copy(to, from, len, stream)
    }

    fn cuMemcpyDtoD_v2(to: Address, from: Address, len: usize) {
        copy(to, from, len, Stream::LEGACY)
    }

    fn cuMemcpyPeerAsync(to: Address, _to_context: usize, from: Address, _from_context: usize, len: usize, stream: Stream) {
        copy_by(None, to, from, len, stream)
    }

    fn cuMemcpy2D_v2(copy: &Copy2d) {
        (0..copy.height).try_for_each(|row| copy_now(copy.to.row(row), copy.from.row(row), copy.width))
    }

    fn cuMemHostRegister_v2(host: usize, len: usize, _flags: u32) {
        let mut world = world();
        let (context, _) = world.current()?;
        ensure(len > 0, Code::INVALID_VALUE)?;
        let last = world.pinned.range(..host + len).next_back();
        ensure(last.is_none_or(|(start, (size, _))| start + size <= host), ALREADY_REGISTERED)?;
        let limit = std::env::var("SIMCUDA_PINNABLE").map_or(usize::MAX, |bytes| bytes.parse().unwrap());
        ensure(world.pinned.values().map(|(len, _)| len).sum::<usize>() + len <= limit, Code::OUT_OF_MEMORY)?;
        world.pinned.insert(host, (len, context));
        Ok(())
    }

    fn cuMemHostGetDevicePointer_v2(address: Out<Address>, host: Address, _flags: u32) {
        ensure(world().is_pinned(host, 1), Code::INVALID_VALUE).and_then(|()| put(address, host))
    }

    /// As the real one does, it waits for all of the context's work.
    fn cuMemHostUnregister(host: usize) {
        let (_, context) = *world().pinned.get(&host).ok_or(Code::HOST_MEMORY_NOT_REGISTERED)?;
        world().disturb_captures(|owner, _| owner == context)?;
        context::drain(context);
        world().pinned.remove(&host).map(drop).ok_or(Code::HOST_MEMORY_NOT_REGISTERED)
    }
}
