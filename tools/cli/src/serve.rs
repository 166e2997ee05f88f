//! `gpuckpt serve`: reads the file and the environment for the router.

use crate::{
    nvml,
    service::{allow_all_descriptors, runtime_folder, start_log},
};
use gpuckpt_protocol::units;
use std::{env, fs, io::Read, path::Path};

const MAX_CONFIG: u64 = 1 << 20;

pub fn run(file: &Path) -> Result<(), String> {
    let in_file = |why: String| format!("{}: {why}", file.display());
    let mut config =
        read_text(file).and_then(|text| gpuckpt_serve::Config::parse(&text)).map_err(in_file)?;
    let key = env::var("GPUCKPT_API_KEY").unwrap_or_default();
    config.api_key =
        Some(units::unquote(&key).to_owned()).filter(|key| !key.is_empty()).or(config.api_key);
    let gpus = match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => units::unquote(&list)
            .split(',')
            .map(|it| it.trim().to_owned())
            .filter(|it| !it.is_empty())
            .collect(),
        Err(_) => Vec::from_iter(nvml::list_cards()?.iter().map(|card| card.index.to_string())),
    };
    start_log();
    allow_all_descriptors();
    gpuckpt_serve::serve(&config, &runtime_folder()?, &gpus).map_err(in_file)
}

fn read_text(file: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    fs::File::open(file)
        .and_then(|it| it.take(MAX_CONFIG + 1).read_to_end(&mut bytes))
        .map_err(|it| it.to_string())?;
    if bytes.len() as u64 > MAX_CONFIG {
        return Err(format!("it is larger than {}", units::Bytes(MAX_CONFIG)));
    }
    String::from_utf8(bytes).or(Err("it is not UTF-8 text; save it as that".into()))
}
