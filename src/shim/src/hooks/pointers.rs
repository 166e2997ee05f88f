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
        correct(pointer, address, attribute, value)
    }

    fn attributes["cuPointerGetAttributes"](
        call; count: u32, attributes: Ptr<PointerAttribute>, values: Ptr<Ptr<u8>>, address: Address
    ) {
        let pointer = ours(address).transpose();
        (call.function)(count, attributes, values, if pointer.is_ok() { address } else { NOWHERE })?;
        (0..count as usize).try_for_each(|index| match (pointer, attributes.nth(index)?, values.nth(index)?) {
            (Ok(pointer), attribute, value) => correct(pointer, address, attribute, value),
            (Err(_), PointerAttribute::HOST_POINTER, value) => value.cast().set(address),
            _ => Ok(()),
        })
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

fn correct(
    pointer: Option<Pointer>,
    address: Address,
    attribute: PointerAttribute,
    value: Ptr<u8>,
) -> CuResult {
    let served = pointer.and_then(|pointer| pointer.attribute(attribute));
    match served.or_else(|| runtime::get()?.memory.foreign_attribute(address, attribute)) {
        Some(PointerValue::Narrow(narrow)) => value.cast().set(narrow),
        Some(PointerValue::Wide(wide)) => value.cast().set(wide),
        None => Ok(()),
    }
}
