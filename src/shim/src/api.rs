//! The functions of `include/gpuckpt.h`.

use crate::{
    agent::{commands, report},
    base::{contained, ptr::Ptr},
    callbacks::{self, Callbacks, Suspension, Verdict},
    gate::{
        self,
        alarm::{IsInTheWay, Way},
    },
    runtime, settings,
};
use gpuckpt_control::{Absence, Client, ClientError};
use gpuckpt_cuda::Span;
use gpuckpt_protocol::{ErrorKind, Failure, Request, Resume, Status, Suspend, units::plain};
use rustix::thread::gettid;
use serde_json::{Value, json};
use std::{
    ffi::{CStr, CString, c_char, c_int},
    path::PathBuf,
    time::Duration,
};

const KEEP_CONTEXT: u32 = 1;
const DISCARD: u32 = 2;
const WAKE: u32 = 4;
const WAKE_FOR_CALLER: u32 = 8;

/// `struct gpuckpt_options`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Options {
    flags: u32,
    timeout_ms: u32,
    wait_ms: u32,
    folder: usize,
    is_in_the_way: Option<IsInTheWay>,
    reserved: [u64; 4],
}

impl Options {
    fn read(options: Ptr<Self>, known_flags: u32) -> Result<Self, Failure> {
        let options = options.get().unwrap_or_default();
        let is_known = options.flags & !known_flags == 0 && options.reserved == [0; _];
        let why = "an option does not apply to this call, or needs a newer libgpuckpt.so";
        is_known.then_some(options).ok_or_else(|| Failure::with_kind(why, ErrorKind::InvalidValue))
    }

    fn has(self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn timeout_ms(self) -> Option<u64> {
        (self.timeout_ms > 0).then_some(self.timeout_ms.into())
    }

    fn folder(self) -> Result<Option<PathBuf>, Failure> {
        // SAFETY: the header asks for a C string or null.
        let text = unsafe { copy_string(self.folder) };
        let absolute =
            |text: CString| text.to_str().ok().and_then(|text| std::path::absolute(text).ok());
        text.map(|text| absolute(text).ok_or(Failure::refusal("the folder is not a path in UTF-8")))
            .transpose()
    }
}

/// `struct gpuckpt_suspension`.
#[repr(C)]
struct CSuspension {
    flags: u32,
    timeout_ms: u32,
    message: [u8; 504],
}

/// `struct gpuckpt_callbacks`.
#[derive(Clone, Copy)]
#[repr(C)]
struct CCallbacks {
    name: usize,
    before_suspend: Option<extern "C" fn(usize, &mut CSuspension) -> c_int>,
    after_resume: Option<extern "C" fn(usize)>,
    data: usize,
    after_restore: Option<extern "C" fn(usize)>,
    reserved: [u64; 3],
}

impl Callbacks for CCallbacks {
    fn before_suspend(&self, suspension: Suspension) -> Verdict {
        let Suspension { keep_context, discard, wake, timeout } = suspension;
        let flags = KEEP_CONTEXT * u32::from(keep_context)
            + DISCARD * u32::from(discard)
            + WAKE * u32::from(wake);
        let timeout_ms = timeout.as_millis().try_into().unwrap_or(u32::MAX);
        let mut told = CSuspension { flags, timeout_ms, message: [0; _] };
        let code = self.before_suspend.map_or(0, |callback| callback(self.data, &mut told));
        let message = told.message.split(|&byte| byte == 0).next().unwrap_or_default();
        match (code, plain(String::from_utf8_lossy(message).trim())) {
            (0, note) => Ok(note),
            (_, why) if why.is_empty() => Err(format!("it returned {code}")),
            (_, why) => Err(why),
        }
    }

    fn after_resume(&self) {
        if let Some(callback) = self.after_resume {
            callback(self.data);
        }
    }

    fn after_restore(&self) {
        if let Some(callback) = self.after_restore {
            callback(self.data);
        }
    }
}

/// # Safety
/// `address` must be 0, or that of a C string.
unsafe fn copy_string(address: usize) -> Option<CString> {
    // SAFETY: the caller vouches for the address.
    (address != 0)
        .then(|| unsafe { CStr::from_ptr(std::ptr::with_exposed_provenance(address)) }.into())
}

// SAFETY: here and below, the name is gpuckpt's own.
#[unsafe(no_mangle)]
extern "C" fn gpuckpt_suspend(pid: c_int, options: Ptr<Options>, reply: Ptr<*mut c_char>) -> c_int {
    answer(reply, || {
        let options = Options::read(options, KEEP_CONTEXT | DISCARD | WAKE | WAKE_FOR_CALLER)?;
        let request = Request::Suspend(Suspend {
            keep_context: options.has(KEEP_CONTEXT),
            timeout_ms: options.timeout_ms(),
            to: options.folder()?,
            discard: options.has(DISCARD),
            wake: options.has(WAKE),
            ..Suspend::default()
        });
        let pid = reach(pid)?.pid;
        let (test, resumer) = (options.is_in_the_way, options.has(WAKE_FOR_CALLER).then(gettid));
        let has_a_way = pid == std::process::id() && (test.is_some() || resumer.is_some());
        let way = has_a_way.then_some(Way { test, resumer });
        commands::for_application(&request, pid, way, Duration::ZERO).map(|status| json!(status))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpuckpt_resume(pid: c_int, options: Ptr<Options>, reply: Ptr<*mut c_char>) -> c_int {
    answer(reply, || {
        let options = Options::read(options, 0)?;
        let (timeout_ms, from) = (options.timeout_ms(), options.folder()?);
        let request = Request::Resume(Resume { timeout_ms, from, ..Resume::default() });
        let wait = Duration::from_millis(options.wait_ms.into());
        commands::for_application(&request, reach(pid)?.pid, None, wait).map(|status| json!(status))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpuckpt_status(pid: c_int, reply: Ptr<*mut c_char>) -> c_int {
    answer(reply, || reach(pid).map(|status| json!(status)))
}

#[unsafe(no_mangle)]
extern "C" fn gpuckpt_mark_discardable(
    address: u64,
    len: usize,
    mark: Ptr<u64>,
    reply: Ptr<*mut c_char>,
) -> c_int {
    answer(reply, || {
        let memory = own()?.memory;
        let id = memory.mark(Span { address, len }).ok_or_else(|| {
            let why = "are not writable GPU memory in one allocation of this process's own";
            Failure::with_kind(
                format!("the {len} bytes at {address:#x} {why}"),
                ErrorKind::InvalidValue,
            )
        })?;
        mark.set(id).map_err(|_| {
            memory.lift_mark(id);
            Failure::with_kind("the mark's address is null", ErrorKind::InvalidValue)
        })?;
        Ok(json!({ "mark": id }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpuckpt_lift_mark(mark: u64) {
    contained((), || _ = own().map(|runtime| runtime.memory.lift_mark(mark)));
}

#[unsafe(no_mangle)]
extern "C" fn gpuckpt_add_callbacks(
    pair: Ptr<CCallbacks>,
    id: Ptr<u64>,
    reply: Ptr<*mut c_char>,
) -> c_int {
    answer(reply, || {
        let invalid = |why| Failure::with_kind(why, ErrorKind::InvalidValue);
        let pair = pair.get().map_err(|_| invalid("the callbacks' address is null"))?;
        if pair.reserved != [0; _] {
            return Err(invalid("these callbacks need a newer libgpuckpt.so"));
        }
        // SAFETY: the header asks for a C string or null.
        let name = unsafe { copy_string(pair.name) }.map(|name| plain(&name.to_string_lossy()));
        let added = callbacks::add(name.unwrap_or("the application".into()), Box::new(pair));
        // A caller that never removes them needs no id.
        let _ = id.set(added);
        Ok(json!({ "id": added }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpuckpt_remove_callbacks(id: u64, reply: Ptr<*mut c_char>) -> c_int {
    answer(reply, || {
        let timeout = settings::get().engine.timeout;
        if callbacks::remove(id, timeout) {
            return Ok(json!({ "id": id }));
        }
        let why = format!("the callbacks are removed, but one still runs after {timeout:?}");
        Err(Failure::with_kind(why, ErrorKind::NotReady))
    })
}

fn own() -> Result<&'static runtime::Runtime, Failure> {
    let failure = match runtime::get() {
        Some(runtime) if gate::is_active() => return Ok(runtime),
        Some(_) => Failure::refusal(
            "it was forked after CUDA had started, and has no GPU memory; give its parent's pid",
        ),
        None if settings::get().disable => ClientError::from(Absence::Disabled).into(),
        None => ClientError::from(Absence::NoCuda).into(),
    };
    Err(failure.of(std::process::id()))
}

/// The state of process `pid`, where 0 is the calling one.
fn reach(pid: c_int) -> Result<Status, Failure> {
    match pid.cast_unsigned() {
        pid if pid == 0 || pid == std::process::id() => own().map(report::current),
        pid => Client::new(pid).status().map_err(|error| Failure::from(error).of(pid)),
    }
}

/// Returns the command's exit code, and leaves its JSON in `reply`.
fn answer(reply: Ptr<*mut c_char>, work: impl FnOnce() -> Result<Value, Failure>) -> c_int {
    let result = contained(Err(Failure::refusal(commands::PANIC)), work);
    let code = result.as_ref().map_or_else(Failure::exit_code, |_| 0);
    if !reply.is_null() {
        let json = result.unwrap_or_else(|failure| json!({ "error": failure }));
        let text = CString::new(json.to_string()).unwrap_or_default();
        // SAFETY: it is a C string, and the caller frees the copy.
        let _ = reply.set(unsafe { libc::strdup(text.as_ptr()) });
    }
    code.into()
}
