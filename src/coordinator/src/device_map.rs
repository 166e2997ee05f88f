//! Turns a user's `OLD=NEW` pairs into the device map that the driver wants: one pair for every GPU
//! of the machine, with no GPU twice on either side.

use crate::Gpu;
use gpuckpt_protocol::{GpuNeed, units};

/// `used` are the GPUs that the processes have left. An error says what is wrong with the map.
pub(crate) fn complete(
    requested_map: &[[String; 2]],
    gpus: &[Gpu],
    used: &[GpuNeed],
) -> Result<Vec<[String; 2]>, String> {
    let is_used = |uuid: &str| used.iter().any(|need| need.uuid == uuid);
    // A snapshot has come from another machine, and its restore has compared the types.
    if used.iter().any(|need| gpus.iter().all(|gpu| gpu.uuid != need.uuid)) {
        let pair = |[old, new]: &[String; 2]| Ok([old.clone(), find(new, gpus)?.uuid.clone()]);
        return requested_map.iter().map(pair).collect();
    }
    let mut pairs = resolve(requested_map, gpus, gpus)?;
    if used.is_empty() || used.iter().any(|need| need.free.is_some()) {
        return Err("a device map is only for processes that have left the GPU altogether; \
                    first suspend them, and not with --keep-context"
            .into());
    }
    if !pairs.iter().any(|(old, _)| is_used(&old.uuid)) {
        let names: Vec<_> =
            gpus.iter().filter(|gpu| is_used(&gpu.uuid)).map(Gpu::to_string).collect();
        return Err(format!(
            "the device map moves no GPU that is in use; those are {}",
            names.join(", ")
        ));
    }
    let is_named = |pairs: &[Pair], gpu: &Gpu| pairs.iter().any(|(old, _)| *old == gpu);
    // A GPU that is in use and not named stays where it is.
    for gpu in gpus.iter().filter(|gpu| is_used(&gpu.uuid)) {
        if !is_named(&pairs, gpu) {
            add(&mut pairs, (gpu, gpu))?;
        }
    }
    // The others stay too if they can, and otherwise take the places that were left.
    for may_move in [false, true] {
        for gpu in gpus {
            let fits = |place: &&Gpu| *place == gpu || (may_move && place.name == gpu.name);
            let _ = gpus.iter().filter(fits).find(|place| add(&mut pairs, (gpu, place)).is_ok());
        }
    }
    pairs.sort_by_key(|(old, _)| &old.uuid);
    Ok(uuids(&pairs))
}

/// An old GPU, and the one in its place.
pub type Pair<'a> = (&'a Gpu, &'a Gpu);

/// Finds the GPUs of each requested pair, among the `old` and the `new` ones.
pub fn resolve<'a>(
    requested_map: &[[String; 2]],
    old: &'a [Gpu],
    new: &'a [Gpu],
) -> Result<Vec<Pair<'a>>, String> {
    let mut pairs = Vec::new();
    for [from, to] in requested_map {
        add(&mut pairs, (find(from, old)?, find(to, new)?))?;
    }
    Ok(pairs)
}

/// Adds a pair, unless its GPUs differ in type or one of them is in another.
pub fn add<'a>(pairs: &mut Vec<Pair<'a>>, (old, new): Pair<'a>) -> Result<(), String> {
    if old.name != new.name {
        return Err(format!("{old} and {new} are of different types; choose one like the first"));
    }
    match pairs.iter().find(|pair| pair.0 == old || pair.1 == new) {
        Some(&same) if same == (old, new) => {}
        Some(other) if other.0 == old => {
            return Err(format!("the device map has two places for {old}; give one"));
        }
        Some(_) => {
            return Err(format!(
                "the device map puts two GPUs on {new}; give each a place of its own"
            ));
        }
        None => pairs.push((old, new)),
    }
    Ok(())
}

/// As requests name them.
pub fn uuids(pairs: &[Pair]) -> Vec<[String; 2]> {
    pairs.iter().map(|(old, new)| [old.uuid.clone(), new.uuid.clone()]).collect()
}

/// Finds a GPU by its index, or by its UUID with or without `GPU-`.
fn find<'a>(text: &str, gpus: &'a [Gpu]) -> Result<&'a Gpu, String> {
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
    fn map(requested_map: &str, used: &str) -> Result<String, String> {
        let gpu = |(index, id)| {
            let name = if id == 'e' { "small" } else { "large" }.into();
            Gpu { index, uuid: format!("GPU-{id}"), name, free: 0 }
        };
        let gpus: Vec<_> = (0..).zip("abcde".chars()).map(gpu).collect();
        let need = |id| GpuNeed { uuid: format!("GPU-{id}"), ..GpuNeed::default() };
        let used: Vec<_> = used.chars().map(need).collect();
        let pairs = complete(&units::pairs(requested_map).unwrap(), &gpus, &used)?;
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
        for (requested_map, used, cause) in [
            ("0=7", "a", "no GPU \"7\""),
            ("0=4", "a", "different types"),
            ("0=1,0=2", "a", "two places for GPU 0"),
            ("0=1", "ab", "two GPUs on GPU 1"),
            ("1=2", "a", "those are GPU 0 (large, GPU-a)"),
            ("0=1", "", "have left the GPU altogether"),
        ] {
            assert!(
                map(requested_map, used).is_err_and(|why| why.contains(cause)),
                "{requested_map}"
            );
        }
    }
}
