//! All of the driver's objects, behind one lock that is never held across a wait.

use crate::{
    cards::{self, Usage},
    ensure,
    memory::{Mapping, Physical},
    pool::PoolState,
    queue::{Marker, Queue, Work},
};
use gpuckpt_cuda::{Address, Code, Context, CuResult, Device, Event, MemHandle, Pool, Stream};
use parking_lot::{Mutex, MutexGuard};
use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, LazyLock, Weak},
    thread::ThreadId,
};

pub const DEVICES: i32 = 2;
pub const CAPACITY: usize = 4 << 30;
pub const GRANULARITY: usize = 2 << 20;
/// Above every host address.
pub const FIRST_ADDRESS: Address = 1 << 48;
/// A context takes this, and as much again for each KiB of its stack limit.
const CONTEXT_BYTES: usize = 32 << 20;

pub struct ContextState {
    pub device: Device,
    /// The sticky error of a kernel or a copy that went wrong.
    pub fault: Option<Code>,
    pub stack_size: usize,
    pub flags: u32,
}

impl ContextState {
    pub fn on(device: Device) -> Self {
        Self { device, fault: None, stack_size: 1024, flags: 0 }
    }
}

pub struct Capture {
    pub mode: u32,
    pub thread: ThreadId,
    pub work: Vec<Work>,
    pub invalid: bool,
}

pub struct StreamState {
    pub context: Context,
    pub queue: Arc<Queue>,
    /// Whether it waits for the legacy stream, and the legacy stream for it.
    pub blocking: bool,
    pub capture: Option<Capture>,
}

#[derive(Default)]
pub struct World {
    last_id: usize,
    pub contexts: BTreeMap<Context, ContextState>,
    pub retains: [usize; DEVICES as usize],
    pub streams: BTreeMap<Stream, StreamState>,
    /// The legacy stream of each context, and the per-thread ones.
    pub default_streams: Vec<(Context, Option<ThreadId>, Stream)>,
    pub events: BTreeMap<Event, Option<Marker>>,
    pub graphs: BTreeMap<usize, Vec<Work>>,
    /// Lengths, by first address. Allocations have one too.
    pub reservations: BTreeMap<Address, usize>,
    pub mappings: BTreeMap<Address, Mapping>,
    /// With the application's count of references.
    pub handles: BTreeMap<MemHandle, (Arc<Physical>, usize)>,
    pub physicals: Vec<Weak<Physical>>,
    pub pools: BTreeMap<Pool, PoolState>,
    pub current_pools: BTreeMap<Device, Pool>,
    /// A context, and one whose memory it may touch.
    pub peers: BTreeSet<(Context, Context)>,
    /// The length and the context of each pinned range, by its start.
    pub pinned: BTreeMap<usize, (usize, Context)>,
    /// The context of each loaded module.
    pub modules: Vec<Context>,
    pub checkpointed_bytes: usize,
}

pub fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    WORLD.lock()
}

thread_local! {
    pub static CONTEXT_STACK: RefCell<Vec<Context>> = const { RefCell::new(Vec::new()) };
    pub static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

pub fn current_handle() -> Option<Context> {
    CONTEXT_STACK.with_borrow(|stack| stack.last().copied())
}

pub fn check_device(device: Device) -> CuResult {
    ensure((0..DEVICES).contains(&device.0), Code::INVALID_DEVICE)
}

impl World {
    pub fn new_id(&mut self) -> usize {
        self.last_id += 1;
        0x1000 + self.last_id
    }

    /// The calling thread's context and its device, if it can take work.
    pub fn current(&self) -> Result<(Context, Device), Code> {
        let context = current_handle().ok_or(Code::INVALID_CONTEXT)?;
        let state = self.contexts.get(&context).ok_or(Code::CONTEXT_IS_DESTROYED)?;
        state.fault.map_or(Ok((context, state.device)), Err)
    }

    pub fn usage(&mut self, device: Device) -> Usage {
        self.physicals.retain(|physical| physical.strong_count() > 0);
        let contexts = self.contexts.values().filter(|state| state.device == device);
        let own =
            contexts.map(|state| CONTEXT_BYTES + CONTEXT_BYTES * state.stack_size / 1024).sum();
        let mut usage = Usage { own, shared: BTreeMap::new() };
        let physicals = self.physicals.iter().filter_map(Weak::upgrade);
        for physical in physicals.filter(|physical| physical.prop.location == device.into()) {
            match physical.inode.get() {
                Some(&inode) => _ = usage.shared.insert(inode, physical.size),
                None => usage.own += physical.size,
            }
        }
        usage
    }

    pub fn used(&mut self, device: Device) -> usize {
        self.usage(device).total()
    }

    /// What is taken of the device's card, by all processes.
    pub fn taken(&mut self, device: Device) -> usize {
        cards::taken(cards::card_of(device), self.usage(device))
    }

    pub fn free(&mut self, device: Device) -> usize {
        CAPACITY.saturating_sub(self.taken(device))
    }

    /// Marks the work that is queued so far in `context`.
    pub fn markers(&self, context: Context) -> Vec<Marker> {
        self.streams.values().filter(|s| s.context == context).map(|s| s.queue.marker()).collect()
    }

    /// Fails if a capture that `forbids` the call is open, and invalidates that capture.
    pub fn disturb_captures(&mut self, forbids: impl Fn(Context, &Capture) -> bool) -> CuResult {
        let mut result = Ok(());
        for stream in self.streams.values_mut() {
            if let Some(capture) = stream.capture.as_mut().filter(|c| forbids(stream.context, c)) {
                capture.invalid = true;
                result = Err(Code::STREAM_CAPTURE_UNSUPPORTED);
            }
        }
        result
    }

    /// For the calls that a global capture forbids, and a thread-local one forbids to its thread.
    pub fn check_capture_mode(&mut self) -> CuResult {
        let thread = std::thread::current().id();
        self.disturb_captures(|_, capture| match CAPTURE_MODE.get() {
            2 => false,
            own => (own, capture.mode) == (0, 0) || (capture.mode != 2 && capture.thread == thread),
        })
    }
}
