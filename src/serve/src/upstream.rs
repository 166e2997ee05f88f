//! HTTP to the servers, on the loopback interface.

use axum::{
    body::{Body, to_bytes},
    http::{HeaderMap, Request, header, request::Parts},
    response::Response,
};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use serde_json::Value;
use std::{error::Error, time::Duration};

/// Shorter than the 5 s after which uvicorn closes a connection, so that no request meets that.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LISTING: usize = 1 << 20;

pub(crate) type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Upstream(Client<HttpConnector, Body>);

impl Upstream {
    pub fn new() -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let mut client = Client::builder(TokioExecutor::new());
        Self(client.pool_timer(TokioTimer::new()).pool_idle_timeout(KEEP_ALIVE).build(connector))
    }

    /// Sends a request on. Dropping the future or the response's body closes the connection, which is how a
    /// server learns of a cancellation.
    pub async fn forward(
        &self,
        port: u16,
        mut parts: Parts,
        body: Body,
    ) -> Result<Response, Failure> {
        let path = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        parts.uri = format!("http://127.0.0.1:{port}{path}").parse()?;
        drop_hop_headers(&mut parts.headers);
        for name in [header::HOST, header::CONTENT_LENGTH, header::EXPECT] {
            parts.headers.remove(name);
        }
        let mut response = self.0.request(Request::from_parts(parts, body)).await?;
        drop_hop_headers(response.headers_mut());
        Ok(response.map(Body::new))
    }

    async fn get(&self, port: u16, path: &str) -> Option<Response> {
        let (parts, body) = Request::get(path).body(Body::empty()).ok()?.into_parts();
        let response = tokio::time::timeout(PROBE_TIMEOUT, self.forward(port, parts, body)).await;
        response.ok()?.ok().filter(|response| response.status().is_success())
    }

    pub async fn is_ready(&self, port: u16, path: &str) -> bool {
        self.get(port, path).await.is_some()
    }

    /// What a server calls its model, if it does not know it as `name`. vLLM refuses any other name.
    pub async fn own_name(&self, port: u16, name: &str) -> Option<String> {
        let body = to_bytes(self.get(port, "/v1/models").await?.into_body(), MAX_LISTING);
        let listing: Value =
            serde_json::from_slice(&tokio::time::timeout(PROBE_TIMEOUT, body).await.ok()?.ok()?)
                .ok()?;
        let names = Vec::from_iter(
            listing["data"].as_array()?.iter().filter_map(|model| model["id"].as_str()),
        );
        names.first().filter(|_| !names.contains(&name)).map(|&first| first.into())
    }
}

/// Whether a `GET` of this HTTP address succeeds. Its connection is closed by the time that this returns.
pub fn answers(url: &str) -> bool {
    let ask = async || {
        let request =
            Request::get(url).header(header::CONNECTION, "close").body(Body::empty()).ok()?;
        let response =
            tokio::time::timeout(PROBE_TIMEOUT, Upstream::new().0.request(request)).await;
        Some(response.ok()?.ok()?.status().is_success())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.is_ok_and(|runtime| runtime.block_on(ask()) == Some(true))
}

/// Drops the headers that describe one connection.
fn drop_hop_headers(headers: &mut HeaderMap) {
    for name in
        ["connection", "keep-alive", "proxy-authorization", "te", "transfer-encoding", "upgrade"]
    {
        headers.remove(name);
    }
}
