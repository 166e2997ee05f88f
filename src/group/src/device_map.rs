//! Turns a user's `OLD=NEW` pairs into the device map that the driver wants: one pair for every GPU
//! of the machine, with no GPU twice on either side.

use crate::Gpu;
use gpuckpt_control::{GpuNeed, units};
use std::collections::BTreeMap;

/// `used` are the GPUs that the processes have left. An error says what is wrong with the wishes.
pub(crate) fn complete(
    wishes: &[[String; 2]],
    gpus: &[Gpu],
    used: &[GpuNeed],
) -> Result<Vec<[String; 2]>, String> {
    let is_used = |uuid: &str| used.iter().any(|need| need.uuid == uuid);
    // A snapshot has come from another machine, and its restore has compared the types.
    if used.iter().any(|need| gpus.iter().all(|gpu| gpu.uuid != need.uuid)) {
        let pair = |[old, new]: &[String; 2]| Ok([old.clone(), find(new, gpus)?.uuid.clone()]);
        return wishes.iter().map(pair).collect();
    }
    let mut map = BTreeMap::new();
    for [old, new] in wishes {
        let (old, new) = (find(old, gpus)?, find(new, gpus)?);
        if old.name != new.name {
            return Err(format!(
                "{old} and {new} are of different types; choose one like the first"
            ));
        }
        if map.insert(&old.uuid, &new.uuid).is_some_and(|before| *before != new.uuid) {
            return Err(format!("the device map has two places for {old}; give one"));
        }
    }
    if used.is_empty() || used.iter().any(|need| need.free.is_some()) {
        return Err("a device map is only for processes that have left the GPU altogether; \
                    suspend without --keep-context first"
            .into());
    }
    if !map.keys().any(|old| is_used(old)) {
        let names: Vec<_> =
            gpus.iter().filter(|gpu| is_used(&gpu.uuid)).map(Gpu::to_string).collect();
        return Err(format!(
            "the device map moves no GPU that is in use; those are {}",
            names.join(", ")
        ));
    }
    // A GPU that is in use and not named stays where it is.
    for need in used {
        map.entry(&need.uuid).or_insert(&need.uuid);
    }
    let takers = |map: &BTreeMap<_, &String>, gpu: &Gpu| {
        map.values().filter(|new| ***new == gpu.uuid).count()
    };
    if let Some(gpu) = gpus.iter().find(|gpu| takers(&map, gpu) > 1) {
        return Err(format!("the device map puts two GPUs on {gpu}; give each a place of its own"));
    }
    // The others stay too if they can, and otherwise take the places that were left.
    for may_move in [false, true] {
        for gpu in gpus {
            let fits =
                |place: &&Gpu| place.uuid == gpu.uuid || (may_move && place.name == gpu.name);
            if let Some(place) = gpus.iter().filter(fits).find(|place| takers(&map, place) == 0) {
                map.entry(&gpu.uuid).or_insert(&place.uuid);
            }
        }
    }
    Ok(map.into_iter().map(|(old, new)| [old.clone(), new.clone()]).collect())
}

/// Finds a GPU by its index, or by its UUID with or without `GPU-`.
pub fn find<'a>(text: &str, gpus: &'a [Gpu]) -> Result<&'a Gpu, String> {
    let wanted = units::clean(text);
    let is_meant = |gpu: &&Gpu| {
        let uuid = gpu.uuid.to_lowercase();
        wanted.parse() == Ok(gpu.index)
            || [&uuid, uuid.trim_start_matches("gpu-")].contains(&&*wanted)
    };
    gpus.iter()
        .find(is_meant)
        .ok_or(format!("there is no GPU {text:?}; `nvidia-smi -L` lists them"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// GPUs a to d are alike, and e is not. The result has the new GPU of each.
    fn map(wishes: &str, used: &str) -> Result<String, String> {
        let gpu = |(index, id)| {
            let name = if id == 'e' { "small" } else { "large" }.into();
            Gpu { index, uuid: format!("GPU-{id}"), name, free: 0 }
        };
        let gpus: Vec<_> = (0..).zip("abcde".chars()).map(gpu).collect();
        let need = |id| GpuNeed { uuid: format!("GPU-{id}"), ..GpuNeed::default() };
        let used: Vec<_> = used.chars().map(need).collect();
        let pairs = complete(&units::pairs(wishes).unwrap(), &gpus, &used)?;
        Ok(pairs.iter().map(|[_, new]| &new[4..]).collect())
    }

    #[test]
    fn every_gpu_gets_a_place_of_its_own() {
        assert_eq!(map("0=2", "a").unwrap(), "cbade");
        assert_eq!(map("gpu-A = B, 'b=GPU-c'", "ab").unwrap(), "bcade");
        assert_eq!(map("0=1,1=0,2=2,3=3,4=4", "a").unwrap(), "bacde");
    }

    #[test]
    fn the_gpus_of_another_machine_need_not_be_here() {
        assert_eq!(map("GPU-x=1,GPU-y=GPU-a", "x").unwrap(), "ba");
    }

    #[test]
    fn each_kind_of_wrong_map_is_named() {
        for (wishes, used, cause) in [
            ("0=7", "a", "no GPU \"7\""),
            ("0=4", "a", "different types"),
            ("0=1,0=2", "a", "two places for GPU 0"),
            ("0=1", "ab", "two GPUs on GPU 1"),
            ("1=2", "a", "those are GPU 0 (large, GPU-a)"),
            ("0=1", "", "have left the GPU altogether"),
        ] {
            assert!(map(wishes, used).is_err_and(|why| why.contains(cause)), "{wishes}");
        }
    }
}
