//! Which cores and which NUMA node the copies use.

use gpuckpt_cuda::{Device, Driver};
use gpuckpt_host::cores;
use gpuckpt_image::MAX_THREADS;
use std::fs;

/// So many cores copy as fast as the driver pins.
pub const RING_CORES: usize = 6;

/// The streams for each of `devices` GPUs, within the thread's affinity and the cgroup's quota.
pub(crate) fn default_streams(devices: usize) -> usize {
    (cores() / devices.max(1)).clamp(1, MAX_THREADS)
}

/// Whether pinning the image beats copying it. Neither gets faster with more GPUs.
pub(crate) fn has_too_few_cores_for_the_ring() -> bool {
    cores() < RING_CORES
}

/// The NUMA node that a GPU hangs on, where the machine has several.
pub fn node_of(driver: &Driver, device: Device) -> Option<usize> {
    let path = format!("/sys/bus/pci/devices/{}/numa_node", driver.pci_address(device).ok()?);
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
