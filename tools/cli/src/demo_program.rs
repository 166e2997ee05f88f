//! The CUDA program of the demo. It knows nothing of gpuckpt.

use anyhow::{Result, ensure};
use gpuckpt_cuda::{Device, Driver};
use std::io::Read;

const BLOCK: usize = 32 << 20;

fn contents(block: usize) -> Vec<u8> {
    let words = (block * BLOCK / 8..).take(BLOCK / 8);
    words.flat_map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()).collect()
}

/// Fills device memory, waits for its input to end, and compares every byte.
pub fn run(mebibytes: usize) -> Result<String> {
    let driver = Driver::load()?;
    driver.cuInit(0)?;
    driver.cuCtxSetCurrent(driver.retain_primary(Device(0))?)?;
    let mut addresses = Vec::new();
    for block in 0..(mebibytes << 20) / BLOCK {
        addresses.push(driver.allocate(BLOCK)?);
        driver.write(addresses[block], &contents(block))?;
    }
    println!("The program holds {mebibytes} MiB of device memory.");

    std::io::stdin().read_to_end(&mut Vec::new())?;
    let mut found = vec![0; BLOCK];
    for (block, address) in addresses.into_iter().enumerate() {
        driver.read(&mut found, address)?;
        ensure!(found == contents(block), "the memory at {address:#x} has changed");
    }
    Ok(format!("The program read back all {mebibytes} MiB, and every byte is right."))
}
