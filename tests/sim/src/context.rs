//! Devices and contexts.

use crate::{
    Host, Out, cards, ensure,
    memory::Owner,
    put,
    queue::Marker,
    world::{CAPACITY, CONTEXT_STACK, ContextState, DEVICES, check_device, current_handle, world},
};
use gpuckpt_cuda::{Code, Context, CuResult, Device, Uuid};
use std::sync::LazyLock;

/// Whether `SIMCUDA_MODE` makes this an older driver (`570`), or the GPUs shared (`mig`, `mps`).
fn is_mode(mode: &str) -> bool {
    static MODE: LazyLock<String> =
        LazyLock::new(|| std::env::var("SIMCUDA_MODE").unwrap_or_default());
    *MODE == mode
}

fn primary(device: Device) -> Result<Context, Code> {
    check_device(device).map(|()| Context(0x100 + device.0 as usize))
}

/// Waits for the work that is queued in `context`.
pub fn drain(context: Context) {
    let markers = world().markers(context);
    markers.iter().for_each(Marker::wait);
}

/// Frees what the context owns. Memory from `cuMemCreate` belongs to no context.
fn destroy(context: Context) -> CuResult {
    drain(context);
    let mut world = world();
    world.contexts.remove(&context).ok_or(Code::INVALID_CONTEXT)?;
    world.streams.retain(|_, stream| stream.context != context);
    world.pinned.retain(|_, (_, owner)| *owner != context);
    world.modules.retain(|&owner| owner != context);
    world.peers.retain(|&(peer, owner)| peer != context && owner != context);
    world.default_streams.retain(|(owner, ..)| *owner != context);
    let owned: Vec<_> = world
        .mappings
        .extract_if(.., |_, mapping| {
            [Owner::Context(context), Owner::Import(context)].contains(&mapping.owner)
        })
        .collect();
    for (address, _) in owned {
        world.reservations.remove(&address);
    }
    Ok(())
}

fn device_of(context: Option<Context>) -> Result<Device, Code> {
    let context = context.ok_or(Code::INVALID_CONTEXT)?;
    Ok(world().contexts.get(&context).ok_or(Code::CONTEXT_IS_DESTROYED)?.device)
}

api! {
    fn cuInit(flags: u32) {
        ensure(flags == 0, Code::INVALID_VALUE)?;
        crate::checkpoint::start();
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        put(version, if is_mode("570") { 12080 } else { 13000 })
    }

    fn cuDeviceGetName(name: Host, len: i32, device: Device) {
        check_device(device)?;
        name.write_text(len, if is_mode("mig") { "Simulated GPU MIG 1g.4gb" } else { "Simulated GPU" })
    }

    fn cuDeviceGet(device: Out<Device>, ordinal: Device) {
        check_device(ordinal).and_then(|()| put(device, ordinal))
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        put(count, DEVICES)
    }

    fn cuDeviceGetPCIBusId(id: Host, len: i32, device: Device) {
        check_device(device).and_then(|()| id.write_text(len, &format!("FFFF:{:02X}:00.0", device.0)))
    }

    fn cuDeviceGetUuid_v2(uuid: Out<Uuid>, device: Device) {
        check_device(device).and_then(|()| put(uuid, cards::uuid(cards::card_of(device))))
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: Device) {
        check_device(device)?;
        put(value, match attribute {
            14 => 512,
            16 => 16,
            39 => 2048,
            75 => 9,
            102 | 103 | 110 | 116 | 128 | 132 => 1,
            119 => 9,
            133 => is_mode("mps").into(),
            _ => 0,
        })
    }

    fn cuDevicePrimaryCtxRetain(context: Out<Context>, device: Device) {
        let (handle, mut world) = (primary(device)?, world());
        put(context, handle)?;
        world.contexts.entry(handle).or_insert(ContextState::on(device));
        world.retains[device.0 as usize] += 1;
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: Device) {
        let context = primary(device)?;
        let left = {
            let retains = &mut world().retains[device.0 as usize];
            *retains = retains.checked_sub(1).ok_or(Code::INVALID_CONTEXT)?;
            *retains
        };
        if left == 0 {
            let _ = destroy(context);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxReset_v2(device: Device) {
        let _ = destroy(primary(device)?);
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: Device, flags: Out<u32>, active: Out<i32>) {
        put(flags, 0)?;
        put(active, world().contexts.contains_key(&primary(device)?).into())
    }

    fn cuCtxCreate_v2(context: Out<Context>, _flags: u32, device: Device) {
        check_device(device)?;
        let mut world = world();
        let handle = Context(world.new_id());
        put(context, handle)?;
        world.contexts.insert(handle, ContextState::on(device));
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(handle));
        Ok(())
    }

    fn cuCtxDestroy_v2(context: Context) {
        destroy(context)?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
        Ok(())
    }

    fn cuCtxSetCurrent(context: Context) {
        CONTEXT_STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(Some(context).filter(|context| context.0 != 0));
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Context) {
        ensure(world().contexts.contains_key(&context), Code::INVALID_CONTEXT)?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<Context>) {
        let popped = CONTEXT_STACK.with_borrow_mut(Vec::pop).ok_or(Code::INVALID_CONTEXT)?;
        put(context, popped).or(Ok(()))
    }

    fn cuCtxGetCurrent(context: Out<Context>) {
        put(context, current_handle().unwrap_or_default())
    }

    fn cuCtxGetDevice(device: Out<Device>) {
        put(device, device_of(current_handle())?)
    }

    fn cuCtxGetDevice_v2(device: Out<Device>, context: Context) {
        put(device, device_of(Some(context).filter(|&it| it != Context::default()).or_else(current_handle))?)
    }

    fn cuDeviceTotalMem_v2(size: Out<usize>, device: Device) {
        check_device(device).and_then(|()| put(size, CAPACITY))
    }

    fn cuCtxGetFlags(flags: Out<u32>) {
        put(flags, with_current(|state| state.flags)?)
    }

    fn cuCtxSetFlags(flags: u32) {
        with_current(|state| state.flags = flags)
    }

    fn cuCtxGetLimit(value: Out<usize>, limit: u32) {
        ensure(limit == 0, Code::INVALID_VALUE).and_then(|()| put(value, with_current(|state| state.stack_size)?))
    }

    fn cuCtxSetLimit(limit: u32, value: usize) {
        ensure(limit == 0, Code::INVALID_VALUE).and_then(|()| with_current(|state| state.stack_size = value))
    }

    fn cuCtxSynchronize() {
        let (context, _) = world().current()?;
        world().disturb_captures(|owner, _| owner == context)?;
        drain(context);
        world().current().map(drop)
    }
}

fn with_current<T>(work: impl FnOnce(&mut ContextState) -> T) -> Result<T, Code> {
    let mut world = world();
    let (context, _) = world.current()?;
    world.contexts.get_mut(&context).map(work).ok_or(Code::INVALID_CONTEXT)
}
