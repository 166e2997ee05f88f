//! The HTTP endpoint.

use crate::{
    Config,
    errors::{ApiError, json_response},
    payload::Payload,
    queue::{Queue, Refusal},
    upstream::Upstream,
};
use axum::{
    Router,
    body::{Body, Bytes, HttpBody},
    extract::{Path, Request, State},
    http::{Method, StatusCode, header},
    middleware::{self, Next},
    response::Response,
    routing::get,
};
use constant_time_eq::constant_time_eq;
use gpuckpt_protocol::{daemon::MAX_NAME, units};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

struct Endpoint {
    models: Vec<(String, Arc<Queue>)>,
    api_key: Option<String>,
    max_body: usize,
    started: u64,
    upstream: Upstream,
}

type Shared = State<Arc<Endpoint>>;

/// `queues` are in the order of the models.
pub(crate) fn new(config: &Config, queues: &[Arc<Queue>], upstream: Upstream) -> Router {
    let endpoint = Arc::new(Endpoint {
        models: config
            .models
            .iter()
            .map(|model| model.name.clone())
            .zip(queues.iter().cloned())
            .collect(),
        api_key: config.api_key.clone(),
        max_body: config.max_body,
        started: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        upstream,
    });
    Router::new()
        .route("/v1/models", get(list_models).fallback(no_such_route))
        .route("/v1/models/{*name}", get(show_model).fallback(no_such_route))
        .fallback(forward)
        .layer(middleware::from_fn_with_state(endpoint.clone(), authorize))
        .route("/health", get(async || ()))
        .with_state(endpoint)
}

async fn authorize(
    State(endpoint): Shared,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if let Some(key) = &endpoint.api_key {
        // The key is the endpoint's, and no server gets to see it.
        let given = request.headers_mut().remove(header::AUTHORIZATION);
        let given =
            given.as_ref().and_then(|value| str::from_utf8(value.as_bytes()).ok()?.split_once(' '));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        if !given
            .is_some_and(|(_, token)| constant_time_eq(token.trim().as_bytes(), key.as_bytes()))
        {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message));
        }
    }
    Ok(next.run(request).await)
}

impl Endpoint {
    fn find(&self, name: &str) -> Result<&(String, Arc<Queue>), ApiError> {
        self.models.iter().find(|(known, _)| known == name.trim()).ok_or_else(|| {
            let name = String::from_iter(name.chars().take(MAX_NAME));
            let known = Vec::from_iter(self.models.iter().map(|(known, _)| &**known)).join(", ");
            let message = format!("the model `{name}` does not exist; the models are: {known}");
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
        })
    }

    fn describe(&self, name: &str) -> Value {
        json!({ "id": name, "object": "model", "created": self.started, "owned_by": "gpuckpt" })
    }

    async fn read(&self, body: Body) -> Result<Bytes, ApiError> {
        let too_large = || {
            let message = format!(
                "the body is larger than `max_body`, {}",
                units::Bytes(self.max_body as u64)
            );
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
        };
        if body.size_hint().lower() > self.max_body as u64 {
            return Err(too_large());
        }
        match Limited::new(body, self.max_body).collect().await {
            Ok(all) => Ok(all.to_bytes()),
            Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
            Err(error) => {
                Err(ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", error.to_string()))
            }
        }
    }
}

async fn list_models(State(endpoint): Shared) -> Response {
    let models = Vec::from_iter(endpoint.models.iter().map(|(name, _)| endpoint.describe(name)));
    json_response(&json!({ "object": "list", "data": models }))
}

async fn show_model(
    State(endpoint): Shared,
    Path(name): Path<String>,
) -> Result<Response, ApiError> {
    Ok(json_response(&endpoint.describe(&endpoint.find(&name)?.0)))
}

async fn no_such_route() -> ApiError {
    let message =
        "the routes are GET /v1/models, and POST to any path under /v1/ with a `model` in the body";
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn forward(State(endpoint): Shared, request: Request) -> Result<Response, ApiError> {
    let (parts, body) = request.into_parts();
    if parts.method != Method::POST || !parts.uri.path().starts_with("/v1/") {
        return Err(no_such_route().await);
    }
    let payload = Payload::parse(&parts.headers, endpoint.read(body).await?).await?;
    let (name, queue) = endpoint.find(&payload.model)?;
    let (server, place) = queue.enter().await.map_err(|refusal| match refusal {
        Refusal::Full(limit) => {
            let message = format!("{limit} requests already wait for `{name}`; try again later");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        }
        Refusal::Outage(why) => ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "unavailable",
            format!("`{name}` is not available: {why}"),
        ),
    })?;
    let body = payload.naming(server.own_name.as_ref().unwrap_or(name));
    let response =
        endpoint.upstream.forward(server.port, parts, body.into()).await.map_err(|error| {
            let message = format!("the server of `{name}` has not answered: {error}");
            ApiError::new(StatusCode::BAD_GATEWAY, "bad_gateway", message)
        })?;
    // The request is under way for as long as the response's body lives.
    Ok(response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _under_way = &place;
            frame
        }))
    }))
}
