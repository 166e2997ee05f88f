//! Whether a snapshot fits this machine, and which GPU stands for which.

use gpuckpt_coordinator::{Gpu, device_map};
use serde::{Deserialize, Serialize};

/// A machine's driver and GPUs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The driver's version.
    pub driver: String,
    /// All of its GPUs.
    pub gpus: Vec<Gpu>,
}

impl Machine {
    /// Whether it has each of these GPUs.
    pub(crate) fn has(&self, uuids: &[String]) -> bool {
        uuids.iter().all(|uuid| self.gpus.iter().any(|gpu| gpu.uuid == *uuid))
    }

    /// Whether it has the driver of `old`, and each type of GPU.
    pub fn is_of_one_kind_with(&self, old: &Self) -> bool {
        let is_here = |old: &Gpu| self.gpus.iter().any(|gpu| gpu.name == old.name);
        self.driver == old.driver && old.gpus.iter().all(is_here)
    }

    /// The device map that takes the `used` GPUs of `old` to this machine, with the user's `requested_map`.
    pub(crate) fn map_from(
        &self,
        old: &Self,
        used: &[String],
        requested_map: &[[String; 2]],
    ) -> Result<Vec<[String; 2]>, String> {
        if self.driver != old.driver {
            return Err(format!(
                "the snapshot was taken under driver {}, and this machine has {}; \
                 install that driver, or take a new snapshot",
                old.driver, self.driver
            ));
        }
        if self.gpus.len() < old.gpus.len() {
            return Err(format!(
                "the snapshot was taken with {} GPUs in sight, and this machine has {}; the driver needs a \
                 place for each, used or not, so take the snapshot in a container that has only its own",
                old.gpus.len(),
                self.gpus.len()
            ));
        }
        if self.has(used) {
            let pairs = device_map::resolve(requested_map, &self.gpus, &self.gpus)?;
            return Ok(device_map::uuids(&pairs));
        }
        let mut pairs = device_map::resolve(requested_map, &old.gpus, &self.gpus)?;
        let mut rest =
            Vec::from_iter(old.gpus.iter().filter(|gpu| pairs.iter().all(|pair| pair.0 != *gpu)));
        rest.sort_by_key(|gpu| !used.contains(&gpu.uuid));
        for gpu in rest {
            let mut places = Vec::from_iter(&self.gpus);
            places.sort_by_key(|place| place.index != gpu.index);
            let is_placed =
                places.iter().any(|place| device_map::add(&mut pairs, (gpu, place)).is_ok());
            if !is_placed && used.contains(&gpu.uuid) {
                let names = Vec::from_iter(self.gpus.iter().map(|gpu| &*gpu.name)).join(", ");
                return Err(format!(
                    "the snapshot was taken on {gpu}, and this machine has no free one of that \
                     type among [{names}]; restore it on such a GPU, or take a new snapshot"
                ));
            }
        }
        Ok(device_map::uuids(&pairs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A GPU for each letter. Capitals are of another type.
    fn machine(letters: &str) -> Machine {
        let gpu = |(index, id): (u32, char)| {
            let name = if id.is_uppercase() { "small" } else { "large" }.into();
            Gpu { index, uuid: id.into(), name, free: 0 }
        };
        Machine { driver: "1".into(), gpus: (0..).zip(letters.chars()).map(gpu).collect() }
    }

    fn map(
        old: &str,
        used: &str,
        new: &str,
        requested_map: &[[&str; 2]],
    ) -> Result<String, String> {
        let (used, requested_map) = (
            used.chars().map(String::from),
            requested_map.iter().map(|pair| pair.map(String::from)),
        );
        let pairs = machine(new).map_from(
            &machine(old),
            &Vec::from_iter(used),
            &Vec::from_iter(requested_map),
        )?;
        Ok(Vec::from_iter(pairs.iter().map(|pair| pair.concat())).join(" "))
    }

    #[test]
    fn the_gpus_in_use_get_places_of_their_type_first() {
        assert_eq!(map("ab", "b", "ab", &[]).unwrap(), "");
        assert_eq!(map("ab", "b", "ab", &[["1", "0"]]).unwrap(), "ba");
        assert_eq!(map("ab", "b", "xy", &[]).unwrap(), "by ax");
        assert_eq!(map("ab", "b", "Xy", &[]).unwrap(), "by");
        assert_eq!(map("ab", "a", "xyz", &[["0", "2"]]).unwrap(), "az by");
    }

    #[test]
    fn fewer_gpus_of_the_same_type_are_the_same_kind_of_machine() {
        assert!(machine("x").is_of_one_kind_with(&machine("ab")));
        assert!(!machine("X").is_of_one_kind_with(&machine("ab")));
        assert!(!Machine { driver: "2".into(), ..machine("x") }.is_of_one_kind_with(&machine("a")));
    }

    #[test]
    fn too_few_gpus_or_those_of_another_type_are_refused() {
        assert!(
            map("a", "a", "X", &[])
                .unwrap_err()
                .contains("GPU 0 (large, a), and this machine has no")
        );
        assert!(map("ab", "ab", "xY", &[]).unwrap_err().contains("GPU 1 (large, b)"));
        for new in ["x", "b"] {
            assert!(
                map("ab", "b", new, &[])
                    .unwrap_err()
                    .contains("2 GPUs in sight, and this machine has 1")
            );
        }
        assert!(map("a", "a", "xY", &[["0", "1"]]).unwrap_err().contains("different types"));
        for (requested_map, cause) in
            [([["0", "1"], ["1", "1"]], "two GPUs on"), ([["0", "0"], ["0", "1"]], "two places")]
        {
            assert!(map("ab", "ab", "xy", &requested_map).unwrap_err().contains(cause));
        }
    }
}
