//! `gpuckpt daemon`, and its metrics over HTTP.

use crate::{
    arguments::DaemonArguments,
    installation, metrics, nvml,
    service::{allow_all_descriptors, become_a_service, runtime_folder},
    snapshots::{
        arguments::{BROKER_COMMAND, Keeping},
        broker, repo,
    },
};
use axum::{
    Router,
    http::{StatusCode, header},
    routing::get,
};
use gpuckpt_protocol::Failure;
use gpuckpt_repo::Place;
use gpuckpt_snapshot::check_criu;
use rustix::process::geteuid;
use std::{
    convert::Infallible,
    ffi::OsString,
    io,
    net::{SocketAddr, TcpListener},
    thread,
};

pub fn run(
    DaemonArguments { turn, host_budget, metrics, no_keeper, keeping }: DaemonArguments,
) -> Result<Infallible, String> {
    become_a_service()?;
    allow_all_descriptors();
    // While one handle is open, the next costs nothing.
    let _nvml = nvml::hold_open()?;
    if let Some(address) = metrics {
        serve_metrics(address)
            .map_err(|error| format!("cannot serve the metrics on {address}: {error}"))?;
    }
    gpuckpt_daemon::serve(gpuckpt_daemon::Config {
        folder: runtime_folder()?,
        user: geteuid().as_raw(),
        turn,
        host_budget,
        keeper: (!no_keeper).then(|| vec!["keeper".into()]),
        broker: broker_words(&keeping)?,
        list_cards: nvml::list_cards,
        list_gpus: nvml::list_gpus,
    })
}

/// The arguments of a broker, if it is to have any. Fails at once for what each of them would fail for.
fn broker_words(keeping: &Keeping) -> Result<Option<Vec<OsString>>, String> {
    let Keeping { repo: Some(place), caching, pod_logs } = keeping else { return Ok(None) };
    check_criu()
        .and_then(|_| installation::criu_plugin())
        .map_err(|why| format!("--repo takes snapshots, but {why}"))?;
    broker::make_cache(keeping).map_err(|it| it.to_string())?;
    // A bucket may be out of reach for now, and the cache then serves.
    if !matches!(place, Place::Url(_)) {
        // The daemon never trusts others.
        let without_the_flag = |it: Failure| it.to_string().replace(", or give --trust-others", "");
        repo::open(place, true, false).map_err(without_the_flag)?;
    }
    let mut words = vec![BROKER_COMMAND.into(), format!("--repo={place}").into()];
    words.extend(caching.cache_limit.map(|limit| format!("--cache-limit={limit}").into()));
    words.extend([
        "--cache".into(),
        caching.cache.clone().into(),
        "--pod-logs".into(),
        pod_logs.into(),
    ]);
    Ok(Some(words))
}

fn serve_metrics(address: SocketAddr) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    tracing::info!("the metrics are at http://{}/metrics", listener.local_addr()?);
    // One scrape at a time, so that many cannot keep the daemon from its work.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .build()?;
    let scrape = async || match tokio::task::spawn_blocking(metrics::collect).await {
        Ok(Ok(text)) => Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)),
        Ok(Err(failure)) => Err((StatusCode::INTERNAL_SERVER_ERROR, failure.to_string())),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    let router = Router::new().route("/metrics", get(scrape));
    thread::spawn(move || {
        runtime.block_on(async {
            axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await
        })
    });
    Ok(())
}
