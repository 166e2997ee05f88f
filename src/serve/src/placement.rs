//! Gives each model its GPUs.

use crate::config::{Gpus, Model};

/// The value of `CUDA_VISIBLE_DEVICES` for each model, or `None` if its `env` has one.
///
/// A model that names no GPUs gets those with the fewest models, once all that do are placed.
pub(crate) fn place(models: &[Model], gpus: &[String]) -> Result<Vec<Option<String>>, String> {
    let (mut loads, mut places) = (vec![0; gpus.len()], vec![None; models.len()]);
    let own = |model: &Model| model.env.get("CUDA_VISIBLE_DEVICES").cloned();
    let mut order = Vec::from_iter(models.iter().zip(&mut places));
    order.sort_by_key(|(model, _)| own(model).is_none() && matches!(model.gpus, Gpus::Count(_)));
    for (model, place) in order {
        let lacking = || {
            model.complain(&format!("needs a GPU that is not there; gpuckpt sees {}", gpus.len()))
        };
        let mut chosen = Vec::from_iter(0..gpus.len());
        match (own(model), &model.gpus) {
            (Some(named), _) => {
                chosen.retain(|&index| named.split(',').any(|it| it.trim() == gpus[index]))
            }
            (_, Gpus::Indices(indices)) if indices.iter().all(|&index| index < gpus.len()) => {
                chosen.clone_from(indices)
            }
            (_, &Gpus::Count(count)) if count <= gpus.len() => {
                chosen.sort_by_key(|&index| loads[index]);
                chosen.truncate(count);
                chosen.sort();
            }
            _ => return Err(lacking()),
        }
        chosen.iter().for_each(|&index| loads[index] += 1);
        *place = own(model)
            .is_none()
            .then(|| Vec::from_iter(chosen.iter().map(|&index| &*gpus[index])).join(","));
    }
    Ok(places)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    fn places(settings: &[&str]) -> Result<Vec<Option<String>>, String> {
        let table =
            |(number, setting)| format!("[models.m{number}]\ncommand = ['{{port}}']\n{setting}\n");
        let config = Config::parse(&String::from_iter(settings.iter().enumerate().map(table)))?;
        place(&config.models, &["4", "5", "6"].map(String::from))
    }

    #[test]
    fn models_go_where_the_fewest_are() {
        let placed =
            places(&["", "gpus = [0]", "gpus = 2", "env.CUDA_VISIBLE_DEVICES = '5'", ""]).unwrap();
        let placed = Vec::from_iter(placed.iter().map(Option::as_deref));
        assert_eq!(placed, [Some("6"), Some("4"), Some("4,5"), None, Some("6")]);
    }

    #[test]
    fn a_gpu_that_is_not_there_is_refused() {
        for setting in ["gpus = 4", "gpus = [3]"] {
            assert!(
                places(&["", setting]).unwrap_err().starts_with("line 4: model \"m1\" needs a GPU")
            );
        }
    }
}
