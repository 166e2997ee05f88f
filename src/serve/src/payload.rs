//! A request's body: finds the `model` in it, and changes that name alone.

use crate::errors::ApiError;
use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, StatusCode, header},
};
use serde::Deserialize;
use serde_json::{json, value::RawValue};
use std::{fmt::Display, ops::Range};

pub(crate) struct Payload {
    /// The name that the client has asked for.
    pub model: String,
    bytes: Bytes,
    layout: Layout,
}

enum Layout {
    /// With where the model's text stands.
    Json(Range<usize>),
    /// `multipart/form-data`, as for audio and images. `model` is an index into `fields`.
    Form { boundary: String, fields: Vec<(HeaderMap, Bytes)>, model: usize },
}

fn model_required(what: &str, why: impl Display) -> ApiError {
    let message = format!("the body must be {what} with a text as its `model`: {why}");
    ApiError::new(StatusCode::BAD_REQUEST, "model_required", message)
}

impl Payload {
    pub async fn parse(headers: &HeaderMap, bytes: Bytes) -> Result<Self, ApiError> {
        let kind = headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
        match kind.and_then(|it| multer::parse_boundary(it).ok()) {
            Some(boundary) => {
                Self::form(bytes, boundary).await.map_err(|why| model_required("a form", why))
            }
            None => Self::json(bytes).map_err(|why| model_required("a JSON object", why)),
        }
    }

    fn json(bytes: Bytes) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Named<'a> {
            #[serde(borrow)]
            model: &'a RawValue,
        }
        let bytes = if bytes.starts_with("\u{feff}".as_bytes()) { bytes.slice(3..) } else { bytes };
        let text = serde_json::from_slice::<Named>(&bytes)?.model.get();
        let start = text.as_ptr().addr() - bytes.as_ptr().addr();
        let layout = Layout::Json(start..start + text.len());
        Ok(Self { model: serde_json::from_str(text)?, layout, bytes })
    }

    async fn form(bytes: Bytes, boundary: String) -> Result<Self, String> {
        /// It bounds the memory that a body of many empty fields takes here.
        const MAX_FIELDS: usize = 1000;
        let mut form =
            multer::Multipart::new(Body::from(bytes.clone()).into_data_stream(), &boundary);
        let (mut fields, mut model) = (Vec::new(), None);
        while let Some(field) = form.next_field().await.map_err(|it| it.to_string())? {
            if fields.len() == MAX_FIELDS {
                return Err(format!("it has more than {MAX_FIELDS} fields"));
            }
            if field.name() == Some("model") && model.replace(fields.len()).is_some() {
                return Err("it has two such fields".into());
            }
            let headers = field.headers().clone();
            fields.push((headers, field.bytes().await.map_err(|it| it.to_string())?));
        }
        let model = model.ok_or("it has no such field")?;
        let name = String::from_utf8_lossy(&fields[model].1).into_owned();
        Ok(Self { model: name, bytes, layout: Layout::Form { boundary, fields, model } })
    }

    /// The body for a server that knows the model as `name`.
    pub fn naming(self, name: &str) -> Bytes {
        match self.layout {
            _ if name == self.model => self.bytes,
            // Writing the JSON again could change a number, or the order of a schema's fields.
            Layout::Json(span) => {
                let name = json!(name).to_string();
                [&self.bytes[..span.start], name.as_bytes(), &self.bytes[span.end..]]
                    .concat()
                    .into()
            }
            Layout::Form { boundary, mut fields, model } => {
                fields[model].0.remove(header::CONTENT_LENGTH);
                fields[model].1 = Bytes::copy_from_slice(name.as_bytes());
                let mut pieces: Vec<&[u8]> = Vec::new();
                for (headers, value) in &fields {
                    pieces.extend([b"--", boundary.as_bytes(), b"\r\n"]);
                    for (key, value) in headers {
                        pieces.extend([key.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
                    }
                    pieces.extend([b"\r\n", &value[..], b"\r\n"]);
                }
                pieces.extend([b"--", boundary.as_bytes(), b"--\r\n"]);
                pieces.concat().into()
            }
        }
    }
}
