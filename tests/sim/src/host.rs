//! The CPU's view of host memory from `cuMemCreate`.
//!
//! Device addresses lie above all of the host's. So the CPU reaches such memory only in a range that
//! the application has reserved at a host address of its own choice.

use crate::{ensure, memory::Physical, world::FIRST_ADDRESS};
use gpuckpt_cuda::{Address, Code, CuResult, Location, Span};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap_fixed, munmap};
use std::ffi::c_void;

/// `CU_MEM_LOCATION_TYPE_HOST_NUMA`, node 0.
pub const LOCATION: Location = Location { kind: 3, id: 0 };

fn pointer(address: Address) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

pub fn reserve(span: Span) -> CuResult {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: it replaces no mapping.
    let mapped =
        unsafe { mmap_anonymous(pointer(span.address), span.len, ProtFlags::empty(), flags) };
    ensure(mapped.is_ok(), Code::OUT_OF_MEMORY)
}

pub fn free(span: Span) {
    if span.address < FIRST_ADDRESS {
        // SAFETY: the range is one that `reserve` has taken.
        unsafe { munmap(pointer(span.address), span.len) }.unwrap();
    }
}

/// Lets the CPU read and write `physical`, which is mapped at `address`.
pub fn map(address: Address, physical: &Physical) -> CuResult {
    ensure(physical.prop.location.device().is_none(), Code::NOT_SUPPORTED)?;
    if address < FIRST_ADDRESS {
        if !physical.imported {
            physical.share();
        }
        let from = physical.bytes.lock().as_mut_ptr().cast();
        // SAFETY: an old size of 0 repeats a shared mapping, in a range that `reserve` has taken.
        unsafe { mremap_fixed(from, 0, physical.size, MremapFlags::MAYMOVE, pointer(address)) }
            .unwrap();
    }
    Ok(())
}

pub fn unmap(span: Span) {
    if span.address < FIRST_ADDRESS {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the range is one that `reserve` has taken.
        unsafe { mmap_anonymous(pointer(span.address), span.len, ProtFlags::empty(), flags) }
            .unwrap();
    }
}
