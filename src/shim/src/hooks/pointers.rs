//! Questions about pointers.

use super::Ptr;
use crate::runtime;
use gpuckpt_cuda::{Address, Code, CuResult, PointerAttribute};
use gpuckpt_engine::{Pointer, PointerValue};

/// An address that no driver knows.
const NOWHERE: Address = 1;

hooks! {
    fn range["cuMemGetAddressRange_v2"](call; start: Ptr<Address>, size: Ptr<usize>, address: Address) {
        let pointer = ours(address).transpose().or(Err(Code::NOT_FOUND))?;
        call.real()?;
        if let Some(Pointer { range, .. }) = pointer {
            // Either output may be null.
            let _ = (start.set(range.address), size.set(range.len));
        }
        Ok(())
    }

    fn attribute["cuPointerGetAttribute"](call; value: Ptr<u8>, attribute: PointerAttribute, address: Address) {
        let pointer = ours(address).transpose()?;
        call.real()?;
        // SAFETY: `value` is the output for `attribute`.
        unsafe { correct(pointer, address, attribute, value) }
    }

    fn attributes["cuPointerGetAttributes"](
        call; count: u32, attributes: Ptr<PointerAttribute>, values: Ptr<Ptr<u8>>, address: Address
    ) {
        let pointer = ours(address).transpose();
        (call.function)(count, attributes, values, if pointer.is_ok() { address } else { NOWHERE })?;
        for index in 0..count as usize {
            // SAFETY: both arrays have `count` elements.
            let (attribute, value) = unsafe { (attributes.nth(index)?, values.nth(index)?) };
            match pointer {
                // SAFETY: `value` is the output for `attribute`.
                Ok(pointer) => unsafe { correct(pointer, address, attribute, value) }?,
                // SAFETY: the output for this attribute is a pointer, which is as wide as an address.
                Err(_) if attribute == PointerAttribute::HOST_POINTER => unsafe { value.cast() }.set(address)?,
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn set_attribute["cuPointerSetAttribute"](call; value: Ptr<u32>, attribute: PointerAttribute, address: Address) {
        call.with_memory(|memory| match memory.pointer(address) {
            Some(pointer) if attribute == PointerAttribute::SYNC_MEMOPS => memory.set_sync_memops(pointer?, value.get()? != 0),
            _ => call.real(),
        })
    }
}

fn ours(address: Address) -> Option<Result<Pointer, Code>> {
    runtime::get()?.memory.pointer(address)
}

/// Overwrites the driver's answer, where the memory is ours.
///
/// # Safety
/// `value` must be null, or an output of the type that `attribute` has.
unsafe fn correct(
    pointer: Option<Pointer>,
    address: Address,
    attribute: PointerAttribute,
    value: Ptr<u8>,
) -> CuResult {
    let served = pointer.and_then(|pointer| pointer.attribute(attribute));
    match served.or_else(|| runtime::get()?.memory.foreign_attribute(address, attribute)) {
        // SAFETY: the variant has the width of the attribute's type.
        Some(PointerValue::Narrow(narrow)) => unsafe { value.cast() }.set(narrow),
        // SAFETY: the variant has the width of the attribute's type.
        Some(PointerValue::Wide(wide)) => unsafe { value.cast() }.set(wide),
        None => Ok(()),
    }
}
