//! The checkpoint API. As in the real driver, a thread in the target does the work.

use crate::{
    Host, Out, cards, code, context, ensure, pipes, put,
    world::{CAPACITY, DEVICES, world},
};
use gpuckpt_cuda::{Code, CuResult, Device, GpuPair, ProcessState, RestoreArgs};
use memmap2::{MmapMut, MmapOptions};
use parking_lot::{Condvar, Mutex};
use std::{
    ffi::c_char,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::MetadataExt,
            net::{SocketAddr, UnixListener},
        },
    },
    sync::{
        Once,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

/// The process that called `cuInit`. A forked child cannot use CUDA.
static OWNER: AtomicU32 = AtomicU32::new(0);
static STATE: Mutex<ProcessState> = Mutex::new(ProcessState::RUNNING);
static IMAGE: Mutex<Option<MmapMut>> = Mutex::new(None);
static CHANGED: Condvar = Condvar::new();

const PAGE: usize = 4096;

const GET_STATE: u8 = 0;
const LOCK: u8 = 1;
const CHECKPOINT: u8 = 2;
const RESTORE: u8 = 3;
const UNLOCK: u8 = 4;

/// Fails a call before `cuInit`, and holds it while the process is locked.
pub fn admit(name: &str) -> CuResult {
    if ["cuCheckpoint", "cuDriverGetVersion", "cuGetErrorString", "cuGetProcAddress"]
        .iter()
        .any(|start| name.starts_with(start))
    {
        return Ok(());
    }
    let owner = OWNER.load(SeqCst);
    ensure(owner == std::process::id() || (owner == 0 && name == "cuInit"), Code::NOT_INITIALIZED)?;
    // As measured on the real driver, which answers these in any state, and crashes in an event's query.
    if [
        "cuCtxGetCurrent",
        "cuCtxGetDevice",
        "cuCtxGetDevice_v2",
        "cuCtxSetCurrent",
        "cuDeviceGetCount",
        "cuDevicePrimaryCtxGetState",
        "cuThreadExchangeStreamCaptureMode",
    ]
    .contains(&name)
    {
        return Ok(());
    }
    assert!(name != "cuEventQuery" || !is_checkpointed());
    CHANGED.wait_while(&mut STATE.lock(), |state| *state != ProcessState::RUNNING);
    Ok(())
}

pub fn is_checkpointed() -> bool {
    *STATE.lock() == ProcessState::CHECKPOINTED
}

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        OWNER.store(std::process::id(), SeqCst);
        pipes::serve(answer);
        // The real driver listens under such a name for as long as the process lives.
        let namespace = std::fs::metadata("/proc/self/ns/pid").unwrap().ino();
        let name = format!("cuda-uvmfd-{namespace}-{}\0", std::process::id());
        std::mem::forget(UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()));
    });
}

fn answer(action: u8, pairs: &[GpuPair]) -> [u32; 2] {
    let error = act(action, pairs).err().map_or(0, |code| code.0.get());
    if matches!(action, CHECKPOINT | RESTORE) {
        cards::publish();
    }
    [error, STATE.lock().0]
}

fn act(action: u8, pairs: &[GpuPair]) -> CuResult {
    let (from, to) = match action {
        LOCK => (ProcessState::RUNNING, ProcessState::LOCKED),
        CHECKPOINT => (ProcessState::LOCKED, ProcessState::CHECKPOINTED),
        RESTORE => (ProcessState::CHECKPOINTED, ProcessState::LOCKED),
        UNLOCK => (ProcessState::LOCKED, ProcessState::RUNNING),
        _ => return Ok(()),
    };
    ensure(*STATE.lock() == from, Code::ILLEGAL_STATE)?;
    ensure(pairs.is_empty() || cards::remap(pairs).is_some(), Code::INVALID_VALUE)?;
    *STATE.lock() = to;
    CHANGED.notify_all();
    if action == LOCK {
        let contexts: Vec<_> = world().contexts.keys().copied().collect();
        contexts.into_iter().for_each(context::drain);
    } else if action == CHECKPOINT {
        let mut world = world();
        world.checkpointed_bytes = (0..DEVICES).map(|device| world.used(Device(device))).sum();
        let mut image =
            MmapOptions::new().len(world.checkpointed_bytes).populate().map_anon().unwrap();
        drop(world);
        // It takes the mapping for granted: zeros at first, and its own bytes at the restore.
        ensure(image.iter().step_by(PAGE).all(|&byte| byte == 0), Code::UNKNOWN)?;
        image.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
        *IMAGE.lock() = Some(image);
    } else if action == RESTORE {
        // As the real driver is reported to, it fails for good.
        restore().inspect_err(|_| *STATE.lock() = ProcessState::FAILED)?;
    }
    Ok(())
}

fn restore() -> CuResult {
    let image = IMAGE.lock().take();
    let is_intact = image.is_some_and(|image| image.iter().step_by(PAGE).all(|&byte| byte == 1));
    let mut world = world();
    let mapped = world.mappings.values().map(|mapping| &mapping.physical);
    let all = Vec::from_iter(mapped.chain(world.handles.values().map(|(physical, _)| physical)));
    let imports = all.iter().any(|physical| physical.imported);
    // As measured on the real driver.
    let has_host_handles = all.iter().any(|physical| physical.prop.location.device().is_none());
    let fits = (0..DEVICES).map(Device).all(|d| world.used(d) == 0 || world.taken(d) <= CAPACITY);
    ensure(is_intact && !has_host_handles, Code::UNKNOWN)?;
    ensure(!imports, Code::INVALID_VALUE).and(ensure(fits, Code::OUT_OF_MEMORY))
}

fn ask(pid: u32, action: u8) -> Result<ProcessState, Code> {
    ask_with(pid, action, &[])
}

fn ask_with(pid: u32, action: u8, pairs: &[GpuPair]) -> Result<ProcessState, Code> {
    match pipes::find(pid)?.ask(action, pairs).or(Err(Code::NOT_INITIALIZED))? {
        [0, state] => Ok(ProcessState(state)),
        [error, _] => Err(code(error)),
    }
}

api! {
    fn cuCheckpointProcessGetState(pid: u32, state: Out<ProcessState>) {
        put(state, ask(pid, GET_STATE)?)
    }

    fn cuCheckpointProcessGetRestoreThreadId(pid: u32, thread: Out<i32>) {
        put(thread, pipes::find(pid)?.thread)
    }

    fn cuGetErrorString(code: Code, text: Out<*const c_char>) {
        put(text, match code {
            Code::ILLEGAL_STATE => c"the operation cannot be performed in the present state",
            Code::NOT_INITIALIZED => c"initialization error",
            _ => return Err(Code::INVALID_VALUE),
        }.as_ptr())
    }

    fn cuCheckpointProcessLock(pid: u32, _args: usize) {
        ask(pid, LOCK).map(drop)
    }

    fn cuCheckpointProcessCheckpoint(pid: u32, _args: usize) {
        ask(pid, CHECKPOINT).map(drop)
    }

    fn cuCheckpointProcessRestore(pid: u32, args: Option<&RestoreArgs>) {
        let pairs = args.filter(|args| args.count > 0).map(|args| Host(args.pairs).slice(args.count as usize));
        ask_with(pid, RESTORE, pairs.unwrap_or_default()).map(drop)
    }

    fn cuCheckpointProcessUnlock(pid: u32, _args: usize) {
        ask(pid, UNLOCK).map(drop)
    }
}
