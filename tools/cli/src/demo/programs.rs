//! The CUDA programs of the demo. They know nothing of gpuckpt.

use anyhow::{Result, ensure};
use gpuckpt_cuda::{Address, Context, Device, Driver, Stream};
use gpuckpt_protocol::units::Bytes;
use std::io::Read;

const BLOCK: usize = 32 << 20;
/// The blocks of a server's weights.
const WEIGHTS: usize = 2;
/// The allocations of its cache.
const LAYERS: usize = 16;

fn contents(block: usize) -> Vec<u8> {
    let words = (block * BLOCK / 8..).take(BLOCK / 8);
    words.flat_map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()).collect()
}

fn start() -> Result<(Driver, Context)> {
    let driver = Driver::load()?;
    driver.cuInit(0)?;
    let context = driver.retain_primary(Device(0))?;
    driver.cuCtxSetCurrent(context)?;
    Ok((driver, context))
}

fn fill(driver: &Driver, blocks: usize) -> Result<Vec<Address>> {
    let filled = |block| {
        let address = driver.allocate(BLOCK)?;
        driver.write(address, &contents(block))?;
        Ok(address)
    };
    (0..blocks).map(filled).collect()
}

fn check(driver: &Driver, addresses: &[Address]) -> Result<()> {
    let mut found = vec![0; BLOCK];
    for (block, &address) in addresses.iter().enumerate() {
        driver.read(&mut found, address)?;
        ensure!(found == contents(block), "the memory at {address:#x} has changed");
    }
    Ok(())
}

/// Fills device memory, waits for its input to end, and compares every byte.
pub fn hold(mebibytes: usize) -> Result<String> {
    let (driver, _) = start()?;
    let addresses = fill(&driver, (mebibytes << 20) / BLOCK)?;
    println!("The program holds {mebibytes} MiB of device memory.");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    check(&driver, &addresses)?;
    Ok(format!("The program read back all {mebibytes} MiB, and every byte is right."))
}

/// Takes 60% of the free memory, for weights and an empty cache, and checks the weights at each line of input.
pub fn serve() -> Result<String> {
    let (driver, context) = start()?;
    let (free, _) = driver.free_and_used(context)?;
    let (weights, size) = (fill(&driver, WEIGHTS)?, free / 5 * 3);
    let layer = size.saturating_sub(WEIGHTS * BLOCK) / LAYERS;
    for _ in 0..LAYERS {
        driver.cuMemsetD8Async(driver.allocate(layer)?, 0, layer, Stream::LEGACY)?;
    }
    println!("sees {} free, and takes {}", Bytes(free as u64), Bytes(size as u64));
    for _ in std::io::stdin().lines() {
        check(&driver, &weights)?;
        println!("its weights are right");
    }
    Ok("done".into())
}
