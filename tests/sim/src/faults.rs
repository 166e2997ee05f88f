//! What tests use to make calls fail or stall, and to look inside.

use crate::{Host, Text, code, world::world};
use gpuckpt_cuda::{Code, CuResult};
use parking_lot::{Condvar, Mutex};
use std::{collections::BTreeMap, ffi::OsString, fs::File, io::Write, sync::LazyLock};

#[derive(Default)]
struct Script {
    calls: u64,
    /// By the call's number.
    failures: BTreeMap<u64, u32>,
    /// The number of the first call from which all fail, and their code.
    failing_from: Option<(u64, u32)>,
    /// The number of the first call that waits.
    paused_from: Option<u64>,
}

/// By function. `*` counts every call.
static SCRIPTS: Mutex<BTreeMap<String, Script>> = Mutex::new(BTreeMap::new());
static UNPAUSED: Condvar = Condvar::new();

/// Reaches a program that runs no code of the tests'. A test puts a file at `SIMCUDA_TRAP`, with a
/// function or `*`, a count, and `fail`, `kill` or `stop`. The call that it strikes removes the file.
fn spring_trap(name: &str) -> CuResult {
    static PATH: LazyLock<Option<OsString>> = LazyLock::new(|| std::env::var_os("SIMCUDA_TRAP"));
    static COUNTING: Mutex<()> = Mutex::new(());
    let Some(path) = PATH.as_ref() else { return Ok(()) };
    let _counting = COUNTING.lock();
    let Ok(mut file) = File::options().read(true).write(true).open(path) else { return Ok(()) };
    let text = std::io::read_to_string(&file).unwrap();
    let [function, nth, action, ref earlier @ ..] = Vec::from_iter(text.split_whitespace())[..]
    else {
        return Ok(());
    };
    if !["*", name].contains(&function) {
        return Ok(());
    }
    if earlier.len() + 1 < nth.parse().unwrap() {
        write!(file, " {name}").unwrap();
        return Ok(());
    }
    let _ = std::fs::remove_file(path);
    let signal = match action {
        "kill" => libc::SIGKILL,
        "stop" => libc::SIGSTOP,
        _ => return Err(Code::UNKNOWN),
    };
    // A signal to the process would let this thread run on until another had taken it.
    // SAFETY: the call has no preconditions.
    if unsafe { libc::raise(signal) } == 0 { Ok(()) } else { Err(Code::UNKNOWN) }
}

pub fn intercept(name: &str) -> CuResult {
    spring_trap(name)?;
    let mut scripts = SCRIPTS.lock();
    let failures = ["*", name].map(|name| {
        let script = scripts.entry(name.into()).or_default();
        script.calls += 1;
        let lasting = script.failing_from.filter(|&(first, _)| first <= script.calls);
        script.failures.remove(&script.calls).or(lasting.map(|(_, code)| code))
    });
    let number = scripts[name].calls;
    UNPAUSED.wait_while(&mut scripts, |all| all[name].paused_from.is_some_and(|n| n <= number));
    failures.into_iter().flatten().next().map_or(Ok(()), |number| Err(code(number)))
}

fn script<T>(name: Text, change: impl FnOnce(&mut Script) -> T) -> T {
    change(SCRIPTS.lock().entry(name.read()).or_default())
}

/// Makes the `nth` call of a function from now on, counted from 1, return `code`. 0 clears all.
// SAFETY: here and below, nothing else has the name.
#[unsafe(no_mangle)]
extern "C" fn simFail(name: Text, nth: u64, code: u32) {
    script(name, |script| match nth {
        0 => (script.failures, script.failing_from) = Default::default(),
        _ => drop(script.failures.insert(script.calls + nth, code)),
    });
}

/// Makes every call of a function return `code`, from the `nth` on, until `simFail` clears all.
#[unsafe(no_mangle)]
extern "C" fn simFailFrom(name: Text, nth: u64, code: u32) {
    script(name, |script| script.failing_from = Some((script.calls + nth, code)));
}

/// The names of the functions that have been called, with spaces between. The text is never freed.
#[unsafe(no_mangle)]
extern "C" fn simCalled() -> *mut std::ffi::c_char {
    let scripts = SCRIPTS.lock();
    let called = scripts.iter().filter(|(name, script)| script.calls > 0 && *name != "*");
    let names = Vec::from_iter(called.map(|(name, _)| name.as_str())).join(" ");
    std::ffi::CString::new(names).unwrap().into_raw()
}

/// Makes calls of a function wait, from the `nth` on, counted from 1. 0 lets all go on.
#[unsafe(no_mangle)]
extern "C" fn simPause(name: Text, nth: u64) {
    script(name, |script| script.paused_from = (nth > 0).then_some(script.calls + nth));
    UNPAUSED.notify_all();
}

/// How many calls of a function have begun.
#[unsafe(no_mangle)]
extern "C" fn simCalls(name: Text) -> u64 {
    script(name, |script| script.calls)
}

/// The device memory that the process holds.
#[unsafe(no_mangle)]
extern "C" fn simUsedBytes() -> usize {
    match crate::checkpoint::is_checkpointed() {
        true => 0,
        false => (0..crate::world::DEVICES)
            .map(|device| world().used(gpuckpt_cuda::Device(device)))
            .sum(),
    }
}

/// The bytes that the driver's latest checkpoint had to move.
#[unsafe(no_mangle)]
extern "C" fn simCheckpointedBytes() -> usize {
    world().checkpointed_bytes
}

/// Writes to the first device's memory behind every gate, as a network card could.
#[unsafe(no_mangle)]
extern "C" fn simPoke(address: u64, bytes: Host, len: u32) {
    let span = gpuckpt_cuda::Span { address, len: len as usize };
    let pieces = world().resolve(span, gpuckpt_cuda::Device(0), crate::memory::WRITE).unwrap();
    pieces.whole(|memory| memory.copy_from_slice(bytes.slice(span.len)));
}

/// The host memory that is pinned.
#[unsafe(no_mangle)]
extern "C" fn simPinnedBytes() -> usize {
    world().pinned.values().map(|(len, _)| len).sum()
}

/// How many streams, events, pinned ranges, modules, reservations and handles exist.
#[unsafe(no_mangle)]
extern "C" fn simObjects() -> usize {
    let world = world();
    world.streams.len()
        + world.events.len()
        + world.pinned.len()
        + world.modules.len()
        + world.reservations.len()
        + world.handles.len()
}
