//! A place in S3, reached with the usual `AWS_*` variables.

use anyhow::{Context, Result, bail, ensure};
use object_store::{
    ClientOptions, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

const SCHEME: &str = "s3://";
const RETRIES: usize = 7;
/// How long one part may take at first. It shares the line with many.
const FIRST_PATIENCE: Duration = Duration::from_secs(20);
/// How often a request that takes too long is made. Each time, all requests get twice as long.
const ATTEMPTS: u32 = 5;
/// For the one request that is not repeated, which joins the parts of a file.
const TIMEOUT: Duration = Duration::from_secs(600);

/// Whether `text` names a place in S3.
pub fn is_url(text: &str) -> bool {
    text.get(..SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(SCHEME))
}

pub(crate) struct Bucket {
    pub store: AmazonS3,
    prefix: String,
    /// How often the patience has doubled.
    doublings: AtomicU32,
}

impl Bucket {
    pub fn open(url: &str) -> Result<Self> {
        let (name, prefix) = split(url)?;
        let mut builder =
            AmazonS3Builder::new().with_client_options(ClientOptions::new().with_timeout(TIMEOUT));
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy().to_lowercase();
            let value = value.to_string_lossy();
            let value = gpuckpt_protocol::units::unquote(&value);
            if let (true, Ok(key)) = (name.starts_with("aws_") && !value.is_empty(), name.parse()) {
                let is_endpoint =
                    matches!(key, AmazonS3ConfigKey::Endpoint | AmazonS3ConfigKey::S3Endpoint);
                if is_endpoint && value.starts_with("http://") {
                    builder = builder.with_allow_http(true);
                }
                builder = builder.with_config(key, value);
            }
        }
        let retry = RetryConfig { max_retries: RETRIES, ..RetryConfig::default() };
        let store = builder.with_bucket_name(name).with_retry(retry).build()?;
        Ok(Self { store, prefix: prefix.into(), doublings: AtomicU32::new(0) })
    }

    /// Makes a request, and makes it again if it stalls. `object_store` repeats those that fail, but with
    /// one time limit it could not tell a stalled part from a slow line.
    pub async fn unless_stalled<T>(
        &self,
        request: impl AsyncFn() -> object_store::Result<T>,
    ) -> Result<T> {
        let mut patience = FIRST_PATIENCE;
        for _ in 0..ATTEMPTS {
            let doublings = self.doublings.load(Relaxed);
            patience = FIRST_PATIENCE * (1 << doublings);
            if let Ok(answer) = tokio::time::timeout(patience, request()).await {
                return Ok(answer?);
            }
            self.doublings.fetch_max((doublings + 1).min(ATTEMPTS - 1), Relaxed);
        }
        bail!("the server has not finished a request in {ATTEMPTS} tries, the last of {patience:?}")
    }

    /// The object with this name under the prefix.
    pub fn at(&self, name: &str) -> Result<Path> {
        Path::parse(format!("{}/{name}", self.prefix)).context("the prefix is not usable")
    }
}

fn split(url: &str) -> Result<(&str, &str)> {
    let rest = url.get(SCHEME.len()..).filter(|_| is_url(url)).unwrap_or_default();
    let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    ensure!(!name.is_empty() && name.chars().all(is_allowed), "expected s3://BUCKET/PREFIX");
    Ok((name, prefix.trim_matches('/')))
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn a_url_is_read_with_or_without_its_slashes() {
        assert_eq!(split("s3://models").unwrap(), ("models", ""));
        assert_eq!(split("S3://models//a b/c/").unwrap(), ("models", "a b/c"));
        assert!(
            ["s3://", "s3:///a", "models/a", "s3://a@b/c"].iter().all(|url| split(url).is_err())
        );
    }
}
