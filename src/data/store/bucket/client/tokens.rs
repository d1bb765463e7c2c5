//! Carries `object_store`'s requests for Google's and Azure's tokens, and sorts their failures.

use std::time::Duration;

use async_trait::async_trait;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, RetryConfig};

use crate::base::error::{Error, Result};
use crate::data::fault::{Fallible, Fault, explain, scrub};
use crate::data::net;
use crate::data::transfer::within;

/// A metadata service is next door, so it connects at once. Its answer may take longer.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Transport {
    usual: reqwest::Client,
    direct: reqwest::Client,
    timeout: Duration,
}

impl Transport {
    pub fn new(usual: &reqwest::Client, idle_timeout: Duration) -> Result<Self> {
        let direct = net::direct_client(METADATA_CONNECT_TIMEOUT)?;
        Ok(Self { usual: usual.clone(), direct, timeout: idle_timeout.max(SHORTEST_TIMEOUT) })
    }

    async fn exchange(&self, request: HttpRequest) -> Fallible<HttpResponse> {
        let headers = request.headers();
        let for_identity = headers.contains_key("metadata");
        let for_metadata = request.uri().scheme_str() == Some("http")
            && (for_identity || headers.contains_key("metadata-flavor"));
        let client = if for_metadata { &self.direct } else { &self.usual };
        let answer = async {
            let (head, body) = client.call(request).await?.into_parts();
            Ok::<_, HttpError>((head, body.bytes().await?))
        };
        let (head, body) = within(self.timeout, answer).await?.map_err(|error| {
            let what = match for_metadata {
                true => "no credentials were found, and the metadata service",
                false => "the credential service",
            };
            net::connection_fault(&error, format!("{what} cannot be reached: {}", explain(&error)))
        })?;
        if head.status.is_success() {
            return Ok(HttpResponse::from_parts(head, body.into()));
        }
        let said = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        let why = said["error_description"].as_str().or(said["error"].as_str());
        let (status, why) = (head.status, why.unwrap_or(""));
        let cause = scrub(&format!("the credential service answered {status} {why}"));
        Err(match status.as_u16() {
            408 | 429 | 500.. => Fault::Retryable(cause),
            // Azure's service answers so while it is being updated.
            404 | 410 if for_identity => Fault::Retryable(cause),
            _ if said["error"] == "temporarily_unavailable" => Fault::Retryable(cause),
            _ => Error::settings(cause)
                .hint("check the credentials, or the identity that the machine was given")
                .into(),
        })
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.exchange(request).await.map_err(|fault| HttpError::new(HttpErrorKind::Unknown, fault))
    }
}

/// The callers retry.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Takes the transport's verdict out of the library's error again.
pub fn fault(error: object_store::Error) -> Fault {
    let mut causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref::<Fault>()) {
        Some(Fault::Fatal(error)) => error.clone().into(),
        Some(other) => Fault::Retryable(other.to_string()),
        None => bad_settings(error).into(),
    }
}

pub fn bad_settings(error: object_store::Error) -> Error {
    Error::settings(explain(&error)).hint("docs/buckets.md lists the variables of each store")
}
