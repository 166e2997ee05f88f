//! `gpuckpt serve`: one OpenAI-compatible endpoint in front of servers that share GPUs.
//!
//! The `router` finds a request's model, and waits in that model's `queue` until the daemon has granted a lease
//! on its server. The `supervisor` keeps the servers and the daemon running. Who leaves a GPU, and when, is
//! the daemon's decision alone.

#![forbid(unsafe_code)]

mod config;
mod errors;
mod launch;
mod payload;
mod placement;
mod queue;
mod router;
mod supervisor;
mod upstream;

pub use config::{Config, socket_address};
pub use upstream::answers;

use axum::serve::ListenerExt;
use queue::Queue;
use std::{io, net::SocketAddr, path::Path, sync::Arc, thread};
use supervisor::Supervisor;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};
use upstream::Upstream;

const BACKLOG: u32 = 4096;

/// Serves until `SIGTERM`, `SIGINT` or `SIGHUP`, and returns once all that it has started has ended.
///
/// `folder` is the runtime folder. `gpus` are those that models may be placed on, as `CUDA_VISIBLE_DEVICES`
/// names them.
pub fn serve(config: &Config, folder: &Path, gpus: &[String]) -> Result<(), String> {
    let places = placement::place(&config.models, gpus)?;
    let runtime = tokio::runtime::Runtime::new().map_err(|error| error.to_string())?;
    let listener = runtime.block_on(async { listen(config.listen) });
    let listener =
        listener.map_err(|error| format!("cannot listen on {}: {error}", config.listen))?;
    let queues = Vec::from_iter(config.models.iter().map(|_| Arc::new(Queue::new(config.queue))));
    let upstream = Upstream::new();
    let supervisor = Supervisor::new(config, folder, upstream.clone(), runtime.handle().clone());
    let router = router::new(config, &queues, upstream);
    thread::scope(|scope| {
        scope.spawn(|| supervisor.run(&queues, &places));
        let served = runtime.block_on(listen_until_stopped(listener, router, config, &queues));
        supervisor.stop();
        served.map_err(|error| error.to_string())
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// After a signal, the requests under way may finish for as long as `drain`, or until a second signal.
async fn listen_until_stopped(
    listener: TcpListener,
    router: axum::Router,
    config: &Config,
    queues: &[Arc<Queue>],
) -> io::Result<()> {
    let [terminate, interrupt, hangup] =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);
    let mut next_signal = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, _ = hangup.recv() => {} }
    };
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
    let server = axum::serve(listener, router).with_graceful_shutdown(async { _ = stopped.await });
    let server = tokio::spawn(server.into_future());
    next_signal().await;
    tracing::info!("stopping");
    drop(stop);
    queues.iter().for_each(|queue| queue.close());
    tokio::select! { _ = tokio::time::timeout(config.drain, server) => {}, () = next_signal() => {} }
    Ok(())
}
