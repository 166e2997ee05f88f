//! The checkpoint API. As in the real driver, a thread in the target does the work.

use crate::{
    Host, Out, cards, code, context, ensure, put,
    world::{DEVICES, world},
};
use gpuckpt_cuda::{Code, CuResult, Device, GpuPair, ProcessState, RestoreArgs, Uuid};
use memmap2::{MmapMut, MmapOptions};
use parking_lot::{Condvar, Mutex};
use std::{
    io::{self, Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    path::Path,
    sync::{
        Once,
        atomic::{AtomicI32, AtomicU32, Ordering::SeqCst},
    },
    thread,
};

/// The process that called `cuInit`. A forked child cannot use CUDA.
static OWNER: AtomicU32 = AtomicU32::new(0);
static STATE: Mutex<ProcessState> = Mutex::new(ProcessState::RUNNING);
static THREAD: AtomicI32 = AtomicI32::new(0);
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
    if ["cuCheckpoint", "cuDriverGetVersion", "cuGetProcAddress"]
        .iter()
        .any(|start| name.starts_with(start))
    {
        return Ok(());
    }
    let owner = OWNER.load(SeqCst);
    ensure(owner == std::process::id() || (owner == 0 && name == "cuInit"), Code::NOT_INITIALIZED)?;
    CHANGED.wait_while(&mut STATE.lock(), |state| *state != ProcessState::RUNNING);
    Ok(())
}

pub fn is_checkpointed() -> bool {
    *STATE.lock() == ProcessState::CHECKPOINTED
}

fn address(pid: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("simcuda/{pid}"))
}

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        OWNER.store(std::process::id(), SeqCst);
        let listener = UnixListener::bind_addr(&address(std::process::id()).unwrap()).unwrap();
        let serve = move || listener.incoming().for_each(|stream| drop(stream.and_then(answer)));
        thread::Builder::new().name("sim-checkpoint".into()).spawn(serve).unwrap();
    });
}

fn answer(mut stream: UnixStream) -> io::Result<()> {
    THREAD.store(rustix::thread::gettid().as_raw_nonzero().get(), SeqCst);
    let mut head = [0; 2];
    stream.read_exact(&mut head)?;
    let mut pairs = vec![[Uuid::default(); 2]; head[1].into()];
    pairs.as_flattened_mut().iter_mut().try_for_each(|uuid| stream.read_exact(&mut uuid.0))?;
    let error = act(head[0], &pairs).err().map_or(0, |code| code.0.get());
    if matches!(head[0], CHECKPOINT | RESTORE) {
        cards::publish();
    }
    stream.write_all([error, STATE.lock().0].map(u32::to_le_bytes).as_flattened())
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
    let imports =
        mapped.chain(world.handles.values().map(|(physical, _)| physical)).any(|p| p.imported);
    let fits = (0..DEVICES).map(Device).all(|d| world.used(d) <= cards::room(cards::card_of(d)));
    ensure(is_intact, Code::UNKNOWN)?;
    ensure(!imports, Code::INVALID_VALUE).and(ensure(fits, Code::OUT_OF_MEMORY))
}

fn ask(pid: u32, action: u8) -> Result<ProcessState, Code> {
    ask_with(pid, action, &[])
}

fn ask_with(pid: u32, action: u8, pairs: &[GpuPair]) -> Result<ProcessState, Code> {
    ensure(Path::new(&format!("/proc/{pid}")).exists(), Code::OPERATING_SYSTEM)?;
    let exchange = || {
        let (mut stream, mut reply) = (UnixStream::connect_addr(&address(pid)?)?, [[0; 4]; 2]);
        stream.write_all(&[action, pairs.len() as u8])?;
        pairs.as_flattened().iter().try_for_each(|uuid| stream.write_all(&uuid.0))?;
        stream.read_exact(reply.as_flattened_mut()).map(|()| reply.map(u32::from_le_bytes))
    };
    match exchange().or(Err(Code::NOT_INITIALIZED))? {
        [0, state] => Ok(ProcessState(state)),
        [error, _] => Err(code(error)),
    }
}

api! {
    fn cuCheckpointProcessGetState(pid: u32, state: Out<ProcessState>) {
        put(state, ask(pid, GET_STATE)?)
    }

    /// It answers only for the calling process.
    fn cuCheckpointProcessGetRestoreThreadId(pid: u32, thread: Out<i32>) {
        ensure(pid == std::process::id(), Code::NOT_SUPPORTED)?;
        ask(pid, GET_STATE).and_then(|_| put(thread, THREAD.load(SeqCst)))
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
