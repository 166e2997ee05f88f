//! Where the loader has put the program and its libraries.

use libc::{c_int, c_void};
use rustix::mm::MprotectFlags;
use std::ops::Range;

/// One loadable segment.
pub struct Segment {
    pub range: Range<usize>,
    pub protection: MprotectFlags,
}

/// Those of all objects that are loaded now.
pub fn segments() -> Vec<Segment> {
    let mut all: Vec<Segment> = Vec::new();
    // SAFETY: `visit` does not unwind, and the vector outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut all).cast()) };
    all
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid description, and `all` is the vector of `segments`.
    let (object, all) = unsafe { (&*object, &mut *all.cast::<Vec<Segment>>()) };
    // SAFETY: the description has so many headers.
    let headers = unsafe { std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    all.extend(headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
        let start = object.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
        let mut protection = MprotectFlags::empty();
        protection.set(MprotectFlags::READ, header.p_flags & libc::PF_R != 0);
        protection.set(MprotectFlags::WRITE, header.p_flags & libc::PF_W != 0);
        protection.set(MprotectFlags::EXEC, header.p_flags & libc::PF_X != 0);
        Segment { range: start..start + header.p_memsz as usize, protection }
    }));
    0
}
