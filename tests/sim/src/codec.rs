//! gpuckpt's own kernels, by their CPU reference.

use crate::{
    memory::{READ, WRITE},
    world::world,
};
use gpuckpt_codec::{Batch, Finding, Job, KEY_OVERHANG, reference};
use gpuckpt_cuda::{Address, Code, CuResult, Device, Span};

/// Does one job, given its place in the batch.
type Kernel = fn(Device, &Batch, usize, &Job) -> CuResult;

pub const KERNELS: [(&str, Kernel); 3] = [
    ("survey", |device, batch, place, job| {
        let size = batch.tile_size as usize;
        let key =
            world().resolve(Span { address: batch.key, len: size + KEY_OVERHANG }, device, READ);
        let finding = with(device, job.tile, size, READ, |tile| {
            key?.whole(|key| reference::survey(tile, key))
        })?;
        let output = batch.output + (place * size_of::<Finding>()) as u64;
        write(device, output, bytemuck::bytes_of(&finding.ok_or(Code::ILLEGAL_ADDRESS)?))
    }),
    ("encode", |device, batch, _, job| {
        let encode = |tile: &mut [u8]| reference::encode(tile, job.coding);
        match with(device, job.tile, batch.tile_size as usize, READ, encode)? {
            Some(code) => write(device, batch.output + u64::from(job.offset), &code),
            None => write(device, batch.key, &1u32.to_le_bytes()),
        }
    }),
    ("decode", |device, batch, _, job| {
        if batch.output != 0 {
            let (start, size) = (batch.output + u64::from(job.offset), batch.tile_size as usize);
            write(device, job.tile, &with(device, start, size, READ, |code| code.to_vec())?)?;
        }
        let decode = |tile: &mut [u8]| reference::decode(tile, job.coding);
        with(device, job.tile, batch.tile_size as usize, WRITE, decode)
    }),
];

pub fn run(kernel: Kernel, device: Device, batch: &Batch) -> CuResult {
    let mut jobs = batch.jobs[..batch.count as usize].iter().enumerate();
    jobs.try_for_each(|(place, job)| kernel(device, batch, place, job))
}

/// Runs `work` on bytes that lie in one mapping, as those of a tile do.
fn with<T>(
    device: Device,
    address: Address,
    len: usize,
    access: u32,
    work: impl FnOnce(&mut [u8]) -> T,
) -> Result<T, Code> {
    let pieces = world().resolve(Span { address, len }, device, access);
    pieces.and_then(|pieces| pieces.whole(work)).ok_or(Code::ILLEGAL_ADDRESS)
}

fn write(device: Device, address: Address, bytes: &[u8]) -> CuResult {
    with(device, address, bytes.len(), WRITE, |memory| memory.copy_from_slice(bytes))
}
