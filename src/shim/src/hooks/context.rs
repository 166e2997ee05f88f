//! The lives of contexts and of stream captures.

use super::{Call, Ptr};
use crate::gate::alarm::Waiter;
use gpuckpt_cuda::{Context, CuResult, Device, Stream};

hooks! {
    /// The VDPAU functions have two more arguments.
    fn create[
        "cuCtxCreate", "cuCtxCreate_v2", "cuGLCtxCreate", "cuGLCtxCreate_v2",
        "cuVDPAUCtxCreate", "cuVDPAUCtxCreate_v2"
    ](call; context: Ptr<Context>, flags: u32, device: Device, a: usize, b: usize) {
        create_context(&call, context, device)
    }

    fn create_v3["cuCtxCreate_v3"](
        call; context: Ptr<Context>, affinities: usize, count: i32, flags: u32, device: Device
    ) {
        create_context(&call, context, device)
    }

    fn create_v4["cuCtxCreate_v4"](call; context: Ptr<Context>, params: usize, flags: u32, device: Device) {
        create_context(&call, context, device)
    }

    fn create_green["cuGreenCtxCreate"](call; context: usize, resources: usize, device: Device, flags: u32) {
        call.with_memory(|memory| memory.taking_room(device, 0, || call.real()))
    }

    fn retain_primary["cuDevicePrimaryCtxRetain"](call; context: usize, device: Device) {
        call.with_memory(|memory| memory.retain_primary(device, || call.real()))
    }

    fn destroy["cuCtxDestroy", "cuCtxDestroy_v2"](call; context: Context) {
        let _waiter = Waiter::new();
        call.with_memory(|memory| memory.destroy_context(context, || call.real()))
    }

    fn detach["cuCtxDetach"](call; context: Context) {
        let _waiter = Waiter::new();
        call.with_memory(|memory| memory.detach_context(context, || call.real()))
    }

    fn release_primary[
        "cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxRelease_v2",
        "cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2"
    ](call; device: Device) {
        let _waiter = Waiter::new();
        call.with_memory(|memory| memory.release_primary(device, || call.real()))
    }

    /// The functions differ after the stream. The widest has six arguments, all in registers.
    fn begin_capture[
        "cuStreamBeginCapture", "cuStreamBeginCapture_v2", "cuStreamBeginCaptureToCig",
        "cuStreamBeginCaptureToGraph", "cuStreamBeginRecaptureToGraph"
    ](call; stream: Stream, a: usize, b: usize, c: usize, d: usize, e: usize) {
        let _waiter = Waiter::new();
        call.with_memory(|memory| memory.begin_capture(call.stream(stream), || call.real()))
    }

    fn end_capture["cuStreamEndCapture", "cuStreamEndCaptureToCig"](call; stream: Stream, graph: usize) {
        call.with_memory(|memory| memory.end_capture(call.stream(stream), || call.real()))
    }

    fn destroy_stream["cuStreamDestroy", "cuStreamDestroy_v2"](call; stream: Stream) {
        call.with_memory(|memory| memory.destroy_stream(stream, || call.real()))
    }
}

fn create_context<R>(
    call: &Call<impl Fn() -> CuResult, R>,
    context: Ptr<Context>,
    device: Device,
) -> CuResult {
    call.with_memory(|memory| {
        let context = memory.creating_context(device, || call.output(context))?;
        memory.context_created(context, device);
        Ok(())
    })
}
