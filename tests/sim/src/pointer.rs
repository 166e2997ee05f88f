//! Questions about pointers.

use crate::{Host, Out, ensure, memory::Owner, put, world::world};
use gpuckpt_cuda::{Address, Code, CuResult};

/// Writes an attribute in the width that it has.
fn write(to: Host, attribute: u32, value: u64) {
    match attribute {
        2 | 6 | 8..=10 | 13 | 15 | 16 | 21 => to.slice_mut(1)[0] = value as u32,
        _ => to.slice_mut(1)[0] = value,
    }
}

fn get(to: Host, attribute: u32, address: Address) -> CuResult {
    let world = world();
    let (start, mapping) = world.visible_at(address).ok_or(Code::INVALID_VALUE)?;
    let prop = mapping.physical.prop;
    let by_context = matches!(mapping.owner, Owner::Context(_));
    let value = match (attribute, mapping.owner) {
        (1, Owner::Context(context) | Owner::Import(context)) => context.0 as u64,
        (17, Owner::Pool(pool)) => pool.0 as u64,
        (8, _) => mapping.is_managed.into(),
        (1 | 17, _) => 0,
        (2, _) => 2,
        (3, _) => address,
        (6, _) => mapping.sync_memops.into(),
        (7, _) => mapping.id,
        (9, _) => prop.location.id as u64,
        (10, _) => by_context.into(),
        (11, _) => start,
        (12, _) => mapping.len as u64,
        (13, _) => 1,
        (14, _) => prop.handle_types.into(),
        (15, _) => (by_context || prop.rdma_capable != 0).into(),
        (16, _) => mapping.access[world.current()?.1.0 as usize].into(),
        (21, _) => by_context.into(),
        _ => return Err(Code::INVALID_VALUE),
    };
    write(to, attribute, value);
    Ok(())
}

api! {
    fn cuPointerGetAttribute(value: Host, attribute: u32, address: Address) {
        get(value, attribute, address)
    }

    fn cuPointerGetAttributes(count: u32, attributes: Host, values: Host, address: Address) {
        for (&attribute, &value) in attributes.slice(count as usize).iter().zip(values.slice(count as usize)) {
            if get(value, attribute, address).is_err() {
                write(value, attribute, 0);
            }
        }
        Ok(())
    }

    fn cuPointerSetAttribute(value: &u32, attribute: u32, address: Address) {
        let mut world = world();
        let (start, mapping) = world.visible_at(address).filter(|_| attribute == 6).ok_or(Code::INVALID_VALUE)?;
        ensure(mapping.owner != Owner::Application, Code::NOT_SUPPORTED)?;
        world.mappings.entry(start).and_modify(|mapping| mapping.sync_memops = *value != 0);
        Ok(())
    }

    fn cuMemGetAddressRange_v2(start: Out<Address>, size: Out<usize>, address: Address) {
        let world = world();
        let (found, mapping) = world.visible_at(address).ok_or(Code::NOT_FOUND)?;
        let _ = (put(start, found), put(size, mapping.len));
        Ok(())
    }
}
