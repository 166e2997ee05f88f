//! The gRPC service that the kubelet calls.

use crate::{Config, api, shares};
use axum::{extract::Request, http, routing::post};
use futures_util::{Stream, stream};
use prost::Message;
use std::{future::ready, time::Duration};
use tokio::{net::UnixListener, time::sleep};
use tonic::{Response, Status, body::Body, server::Grpc, transport::Server};
use tonic_prost::ProstCodec;
use tower::service_fn;

pub const OPTIONS: api::Options = api::Options { has_preferred_allocation: true };
/// How often it looks whether the GPUs still answer.
const HEALTH_PAUSE: Duration = Duration::from_secs(2);

pub struct Plugin {
    pub config: Config,
    /// The UUIDs of the GPUs that were there at its start.
    pub gpus: Vec<String>,
}

pub async fn serve(plugin: &'static Plugin, listener: UnixListener) {
    let path = |method| format!("/{}.DevicePlugin/{method}", api::VERSION);
    let prefer = |wishes: api::Wishes| {
        Ok(api::IdLists { containers: wishes.containers.into_iter().map(shares::prefer).collect() })
    };
    let watch = move |request: Request| async move {
        let devices = service_fn(|_: tonic::Request<()>| ready(Ok(Response::new(plugin.watch()))));
        Grpc::new(ProstCodec::default()).server_streaming(devices, request).await
    };
    let router = axum::Router::new()
        .route(&path("GetDevicePluginOptions"), post(|it| unary(it, |()| Ok(OPTIONS))))
        .route(&path("ListAndWatch"), post(watch))
        .route(&path("GetPreferredAllocation"), post(move |it| unary(it, prefer)))
        .route(&path("Allocate"), post(|it| unary(it, |lists| plugin.allocate(&lists))))
        .route(&path("PreStartContainer"), post(|it| unary(it, |()| Ok(()))));
    let connections =
        stream::poll_fn(|context| listener.poll_accept(context).map_ok(|it| it.0).map(Some));
    if let Err(error) = Server::builder().serve_with_incoming(router, connections).await {
        tracing::warn!("cannot serve the kubelet: {error}");
    }
}

async fn unary<In, Out>(
    request: Request,
    answer: impl Fn(In) -> Result<Out, Status>,
) -> http::Response<Body>
where
    In: Message + Default + 'static,
    Out: Message + 'static,
{
    let answer =
        service_fn(move |it: tonic::Request<In>| ready(answer(it.into_inner()).map(Response::new)));
    Grpc::new(ProstCodec::default()).unary(answer, request).await
}

impl Plugin {
    /// Gives the list at once, and again whenever it changes.
    fn watch(&'static self) -> impl Stream<Item = Result<api::Devices, Status>> {
        stream::unfold(None, move |told| async move {
            loop {
                let present = (self.config.list_gpus)().unwrap_or_default();
                let now =
                    api::Devices { devices: shares::list(&self.config, &self.gpus, &present) };
                if Some(&now) != told.as_ref() {
                    return Some((Ok(now.clone()), Some(now)));
                }
                sleep(HEALTH_PAUSE).await;
            }
        })
    }

    fn allocate(&self, lists: &api::IdLists) -> Result<api::Grants, Status> {
        let grants =
            lists.containers.iter().map(|it| shares::grant(&self.config, &self.gpus, &it.ids));
        let containers = grants.collect::<Result<_, _>>();
        let unknown = |share| Status::invalid_argument(format!("this node has no share {share:?}"));
        Ok(api::Grants { containers: containers.map_err(unknown)? })
    }
}
