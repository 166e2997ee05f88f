//! Memory that others reach: other processes, other devices and graphics APIs.

use super::{Ptr, handles::pinning_range};
use crate::agent::ownership;
use gpuckpt_cuda::{Address, Context, Event, Span};
use gpuckpt_engine::{IpcHandle, Reason};

hooks! {
    fn ipc_handle["cuIpcGetMemHandle"](call; handle: Ptr<IpcHandle>, address: Address) {
        ownership::of_range(Span { address, len: 1 })?;
        call.with_memory(|memory| handle.set(memory.ipc_handle(address, || call.output(handle))?))
    }

    fn open_ipc["cuIpcOpenMemHandle", "cuIpcOpenMemHandle_v2"](call; address: Ptr<Address>, handle: IpcHandle, flags: u32) {
        if flags > LAZY_ENABLE_PEER_ACCESS {
            return call.real();
        }
        call.allocating(address, |memory, by_driver| memory.open_ipc(handle, by_driver))
    }

    fn close_ipc["cuIpcCloseMemHandle"](call; address: Address) {
        call.with_memory(|memory| memory.close_ipc(address, || call.real()))
    }

    fn open_event["cuIpcOpenEventHandle"](call; event: Ptr<Event>, handle: IpcHandle) {
        call.with_memory(|memory| call.output(event).map(|event| memory.event_shared(event, true)))
    }

    fn event_handle["cuIpcGetEventHandle"](call; handle: Ptr<IpcHandle>, event: Event) {
        call.then(|memory| memory.event_shared(event, false))
    }

    fn destroy_event["cuEventDestroy", "cuEventDestroy_v2"](call; event: Event) {
        call.with_memory(|memory| {
            memory.forget_event(event);
            call.real()
        })
    }

    fn export_pooled["cuMemPoolExportPointer"](call; data: usize, address: Address) {
        pinning_range(&call, Span { address, len: 1 }, Reason::Exported)
    }

    fn import_pooled["cuMemPoolImportPointer"](call; address: Ptr<Address>, pool: usize, data: usize) {
        call.with_memory(|memory| call.output(address).map(|address| memory.pool_memory_imported(address)))
    }

    fn enable_peer["cuCtxEnablePeerAccess"](call; owner: Context, flags: u32) {
        call.with_memory(|memory| call.real().and_then(|()| memory.set_peer_access(owner, true)))
    }

    fn disable_peer["cuCtxDisablePeerAccess"](call; owner: Context) {
        call.with_memory(|memory| call.real().and_then(|()| memory.set_peer_access(owner, false)))
    }

    /// The widest of these has four arguments.
    fn register_graphics[
        "cuGLRegisterBufferObject", "cuGraphicsEGLRegisterImage", "cuGraphicsGLRegisterBuffer",
        "cuGraphicsGLRegisterImage", "cuGraphicsVDPAURegisterOutputSurface",
        "cuGraphicsVDPAURegisterVideoSurface", "cuImportExternalMemory", "cuImportExternalSemaphore"
    ](call; a: usize, b: usize, c: usize, d: usize) {
        call.then(|memory| memory.count_graphics_resource(true))
    }

    fn unregister_graphics[
        "cuGLUnregisterBufferObject", "cuGraphicsUnregisterResource", "cuDestroyExternalMemory",
        "cuDestroyExternalSemaphore"
    ](call; resource: usize) {
        call.then(|memory| memory.count_graphics_resource(false))
    }
}

const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
