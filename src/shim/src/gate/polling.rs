//! Answers the calls that only poll while the process waits to be woken, so that they neither wake it nor wait.

use crate::{
    base::{contained, ptr::Ptr},
    gate::passage::inside,
    runtime::{self, Runtime},
};
use gpuckpt_cuda::{Code, CuResult, Device, Event};
use parking_lot::Mutex;
use std::collections::BTreeMap;

/// The driver answers these itself, during a checkpoint and a restore too. Others can crash there.
const HARMLESS: &[&str] = &[
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxGetDevice_v2",
    "cuCtxSetCurrent",
    "cuDeviceGetCount",
    "cuDevicePrimaryCtxGetState",
    "cuThreadExchangeStreamCaptureMode",
];

/// Each device's free and total memory, as of the latest suspend.
static MEMORY: Mutex<BTreeMap<Device, (usize, usize)>> = Mutex::new(BTreeMap::new());

/// What answers for the driver's function `real` of this name, or 0 if the call needs the GPU.
pub fn stand_in(name: &str, real: usize) -> usize {
    match name {
        "cuEventQuery" => event_state as *const () as usize,
        "cuStreamQuery" => is_done as *const () as usize,
        "cuMemGetInfo_v2" => memory_info as *const () as usize,
        _ if HARMLESS.contains(&name) => real,
        _ => 0,
    }
}

/// Notes the answers. The application is at rest, with its memory on the GPU.
pub fn prepare(runtime: &Runtime) {
    let ask = |(context, device)| {
        let (free, used) = runtime.driver.free_and_used(context).ok()?;
        Some((device, (runtime.memory.shown_free_bytes(device, free)?, free + used)))
    };
    *MEMORY.lock() = runtime.memory.contexts().into_iter().filter_map(ask).collect();
}

/// All work has ended before a suspend.
extern "C" fn is_done() -> CuResult {
    Ok(())
}

/// Another process may have recorded a shared event since, which only the driver knows.
extern "C" fn event_state(event: Event) -> CuResult {
    contained(Err(Code::UNKNOWN), || {
        match runtime::get().filter(|runtime| runtime.memory.shares_event(event)) {
            Some(Runtime { driver, .. }) => {
                Ok(inside(|| driver.cuEventQuery(event)).ok_or(Code::DEINITIALIZED)??)
            }
            None => is_done(),
        }
    })
}

extern "C" fn memory_info(free: Ptr<usize>, total: Ptr<usize>) -> CuResult {
    contained(Err(Code::UNKNOWN), || {
        let Runtime { driver, memory, .. } = runtime::get().ok_or(Code::NOT_INITIALIZED)?;
        let (context, device) = driver.current()?;
        let noted = MEMORY.lock().get(&device).copied();
        let ask = || {
            let ask = || memory.measure_ceiling().and_then(|()| Ok(driver.free_and_used(context)?));
            let asked = inside(ask).ok_or(Code::DEINITIALIZED)?;
            let (free, used) = asked?;
            Ok::<_, Code>((memory.shown_free_bytes_here(free), free + used))
        };
        let answer = noted.map_or_else(ask, Ok)?;
        // Either output may be null.
        let _ = (free.set(answer.0), total.set(answer.1));
        Ok(())
    })
}
