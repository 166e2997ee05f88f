//! What brings gpuckpt into containers: `gpuckpt cdi` with its hook, and `gpuckpt device-plugin`.

pub mod cdi;
pub mod hook;

use crate::{
    nvml, service,
    values::{cdi_kind, cdi_name, path, shares},
};
use clap::Args;
use std::{convert::Infallible, path::PathBuf};

#[derive(Args)]
pub struct CdiArguments {
    /// The spec's file, in a folder that the runtime reads
    #[arg(long, value_name = "FILE", value_parser = path(), default_value = "/var/run/cdi/gpuckpt.json")]
    pub output: PathBuf,
    /// Where the files that containers get are copied to
    #[arg(long, value_name = "DIR", value_parser = path(), default_value = "/var/lib/gpuckpt/cdi")]
    pub dir: PathBuf,
    /// Add the device gpuckpt.io/runtime=scope-NAME, whose containers have snapshots of their own
    #[arg(long, value_name = "NAME", value_parser = cdi_name, value_delimiter = ',')]
    pub scope: Vec<String>,
}

#[derive(Args)]
pub struct PluginArguments {
    /// How many containers may have one GPU
    #[arg(long, value_name = "N", value_parser = shares, default_value = "8")]
    shares: u32,
    /// Give a container its GPUs as CDI devices of this kind, such as nvidia.com/gpu [default: by NVIDIA_VISIBLE_DEVICES]
    #[arg(long, value_name = "KIND", value_parser = cdi_kind)]
    gpu_kind: Option<String>,
    /// The kubelet's folder for device plugins
    #[arg(long, value_name = "DIR", value_parser = path(), default_value = "/var/lib/kubelet/device-plugins")]
    kubelet_dir: PathBuf,
}

pub fn run_plugin(
    PluginArguments { shares, gpu_kind, kubelet_dir }: PluginArguments,
) -> Result<Infallible, String> {
    service::become_a_service()?;
    let _nvml = nvml::hold_open()?;
    let config = gpuckpt_kubelet::Config {
        folder: kubelet_dir,
        shares,
        cdi_device: format!("{}={}", cdi::KIND, cdi::SHARE),
        gpu_kind,
        list_gpus: || Ok(nvml::list_cards()?.into_iter().map(|card| card.uuid).collect()),
    };
    gpuckpt_kubelet::serve(config).map_err(|error| format!("{error:#}"))
}
