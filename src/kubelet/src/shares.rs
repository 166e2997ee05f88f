//! The shares of the node's GPUs. One is a place in a GPU's turns, and no part of its memory.

use crate::{
    Config,
    api::{CdiDevice, Device, Grant, Ids, Wish},
};
use std::collections::BTreeSet;

/// A share's id is its GPU's UUID, this, and a number.
const SEPARATOR: &str = "::";

fn gpu_of(share: &str) -> &str {
    share.split_once(SEPARATOR).map_or(share, |(gpu, _)| gpu)
}

/// The shares of the `gpus`, which are healthy while their GPU is among those that are `present`.
pub fn list(config: &Config, gpus: &[String], present: &[String]) -> Vec<Device> {
    let share = |gpu: &String, number| Device {
        id: format!("{gpu}{SEPARATOR}{number}"),
        health: if present.contains(gpu) { "Healthy" } else { "Unhealthy" }.into(),
    };
    gpus.iter().flat_map(|gpu| (0..config.shares).map(move |number| share(gpu, number))).collect()
}

/// Each of a container's shares is of another GPU if it can be, and of the one that has the most left.
pub fn prefer(Wish { mut available, required, count }: Wish) -> Ids {
    let mut ids = required;
    available.retain(|share| !ids.contains(share));
    while ids.len() < count.max(0) as usize {
        let merit = |place: &usize| {
            let is_alike = |other: &&String| gpu_of(other) == gpu_of(&available[*place]);
            (!ids.iter().any(|it| is_alike(&it)), available.iter().filter(is_alike).count())
        };
        let Some(best) = (0..available.len()).rev().max_by_key(merit) else { break };
        ids.push(available.remove(best));
    }
    Ids { ids }
}

/// Fails with a share that is not of one of the `gpus`.
pub fn grant<'a>(config: &Config, gpus: &[String], shares: &'a [String]) -> Result<Grant, &'a str> {
    if let Some(unknown) = shares.iter().find(|share| !gpus.iter().any(|it| it == gpu_of(share))) {
        return Err(unknown);
    }
    let (own, mut names) =
        (BTreeSet::from_iter(shares.iter().map(|it| gpu_of(it))), vec![config.cdi_device.clone()]);
    let mut grant = Grant::default();
    match &config.gpu_kind {
        Some(kind) => names.extend(own.iter().map(|gpu| format!("{kind}={gpu}"))),
        None => {
            _ = grant
                .variables
                .insert("NVIDIA_VISIBLE_DEVICES".into(), Vec::from_iter(own).join(","))
        }
    }
    grant.cdi_devices = names.into_iter().map(|name| CdiDevice { name }).collect();
    Ok(grant)
}
