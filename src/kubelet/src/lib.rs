//! `gpuckpt device-plugin`: offers the kubelet shares of the node's GPUs as a resource.
//!
//! It keeps no state. The kubelet remembers who has which share, and the daemon decides who runs.

#![forbid(unsafe_code)]

mod api;
mod service;
mod shares;

use anyhow::{Context, Result};
use std::{
    convert::Infallible,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};
use tokio::{net::UnixListener, time::sleep};
use tonic::{Request, Response, client::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;

/// What a pod asks for.
pub const RESOURCE: &str = "gpuckpt.io/gpu-share";
const SOCKET: &str = "gpuckpt.sock";
const KUBELETS_SOCKET: &str = "kubelet.sock";
const TICK: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(10);

/// What the plugin is started with.
pub struct Config {
    /// The kubelet's folder for device plugins.
    pub folder: PathBuf,
    /// How many containers may have one GPU.
    pub shares: u32,
    /// The CDI device that brings gpuckpt.
    pub cdi_device: String,
    /// The kind of the CDI devices that bring a GPU by its UUID. Without one, NVIDIA's runtime does that.
    pub gpu_kind: Option<String>,
    /// Lists the GPUs' UUIDs.
    pub list_gpus: fn() -> Result<Vec<String>, String>,
}

/// Runs the plugin, and returns only if it cannot go on.
pub fn serve(config: Config) -> Result<Infallible> {
    let gpus = (config.list_gpus)().map_err(anyhow::Error::msg)?;
    let plugin = &*Box::leak(Box::new(service::Plugin { config, gpus }));
    let [own, kubelets] = [SOCKET, KUBELETS_SOCKET].map(|name| plugin.config.folder.join(name));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        loop {
            let _ = fs::remove_file(&own);
            let listener = UnixListener::bind(&own).with_context(|| {
                format!("cannot listen on {own:?}; name the kubelet's folder with --kubelet-dir")
            })?;
            let server = tokio::spawn(service::serve(plugin, listener));
            let (mut registered_at, mut said) = (None, String::new());
            // A kubelet that starts removes every plugin's socket, and makes a new one of its own.
            while own.exists() {
                let now =
                    fs::metadata(&kubelets).ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()));
                if now.is_none() || now != registered_at {
                    let line = match register(&kubelets).await {
                        Ok(()) => {
                            registered_at = now;
                            format!(
                                "offering {} of {RESOURCE}",
                                plugin.gpus.len() as u32 * plugin.config.shares
                            )
                        }
                        Err(error) => format!("waiting for the kubelet at {kubelets:?}: {error:#}"),
                    };
                    if line != said {
                        tracing::info!("{line}");
                        said = line;
                    }
                }
                sleep(TICK).await;
            }
            server.abort();
        }
    })
}

async fn register(kubelet: &Path) -> Result<()> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", kubelet.display()))?;
    let mut client = Grpc::new(endpoint.timeout(PATIENCE).connect().await?);
    let request = Request::new(api::RegisterRequest {
        version: api::VERSION.into(),
        endpoint: SOCKET.into(),
        resource_name: RESOURCE.into(),
        options: Some(service::OPTIONS),
    });
    client.ready().await?;
    let path = format!("/{}.Registration/Register", api::VERSION).parse()?;
    Ok(client.unary(request, path, ProstCodec::default()).await.map(Response::into_inner)?)
}
