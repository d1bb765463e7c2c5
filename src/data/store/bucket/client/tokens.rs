//! Carries the requests for Google's and Azure's tokens, and sorts their failures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, RetryConfig};
use reqwest::Method;
use reqwest::header::{CONTENT_LENGTH, HeaderName, HeaderValue};

use crate::base::error::{Error, Result};
use crate::data::fault::{Fallible, Fault, explain, scrub};
use crate::data::net;
use crate::data::transfer::within;
use crate::os::host::decode_lossy;

/// A metadata service is next door, so it connects at once. Its answer may take longer.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct Transport {
    usual: reqwest::Client,
    direct: reqwest::Client,
    timeout: Duration,
    was_busy: Arc<AtomicBool>,
}

impl Transport {
    pub fn new(usual: &reqwest::Client, idle_timeout: Duration) -> Result<Self> {
        let direct = net::direct_client(METADATA_CONNECT_TIMEOUT)?;
        let timeout = idle_timeout.max(SHORTEST_TIMEOUT);
        Ok(Self { usual: usual.clone(), direct, timeout, was_busy: Arc::default() })
    }

    /// Whether the last request met a service that is there, but has asked to be tried later.
    pub fn was_busy(&self) -> bool {
        self.was_busy.load(Relaxed)
    }

    /// The body of the answer to a request of trainit's own. A service without TLS is next door.
    pub async fn ask(
        &self,
        method: Method,
        url: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> Fallible<String> {
        let unfit = |what: &str| {
            Error::settings(format!("the credential service's {what}")).hint("check its settings")
        };
        let url = url::Url::parse(url).ok().filter(|url| url.scheme().starts_with("http"));
        let (length, mut request) = (body.len(), HttpRequest::new(body.into()));
        *request.uri_mut() = url
            .and_then(|url| url.as_str().parse().ok())
            .ok_or_else(|| unfit("address is no URL"))?;
        for &(name, value) in headers {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let stray = || unfit(&format!("header `{name}` holds a stray character"));
            let (name, value) = header.ok_or_else(stray)?;
            request.headers_mut().insert(name, value);
        }
        if method != Method::GET {
            request.headers_mut().insert(CONTENT_LENGTH, length.into());
        }
        *request.method_mut() = method;
        let client = if is_plain(&request) { &self.direct } else { &self.usual };
        let (_, body) = self.exchange(client, request, "the credential service").await?;
        Ok(decode_lossy(&body).into())
    }

    /// `what` names the service. Returns the answer without its body, and the body.
    async fn exchange(
        &self,
        client: &reqwest::Client,
        request: HttpRequest,
        what: &str,
    ) -> Fallible<(HttpResponse, Bytes)> {
        let for_identity = request.headers().contains_key("metadata");
        self.was_busy.store(false, Relaxed);
        let answer = async {
            let (head, body) = client.call(request).await?.into_parts();
            Ok::<_, HttpError>((head, body.bytes().await?))
        };
        let (head, body) = within(self.timeout, answer).await?.map_err(|error| {
            net::connection_fault(&error, format!("{what} cannot be reached: {}", explain(&error)))
        })?;
        if head.status.is_success() {
            return Ok((HttpResponse::from_parts(head, Bytes::new().into()), body));
        }
        let said = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
        let why = said["error_description"].as_str().or(said["error"].as_str());
        let why = why.or(said["error"]["message"].as_str());
        let (status, why) = (head.status, why.unwrap_or(""));
        let cause = scrub(&format!("the credential service answered {status} {why}"));
        // A proxy's way to say that nothing is there.
        let is_proxy = matches!(status.as_u16(), 502 | 504)
            || head.headers.get("server").is_some_and(|name| name == "envoy");
        self.was_busy.store(matches!(status.as_u16(), 408 | 429 | 500..) && !is_proxy, Relaxed);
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
        let has = |name| request.headers().contains_key(name);
        let (client, what) = match is_plain(&request) && (has("metadata") || has("metadata-flavor"))
        {
            true => (&self.direct, "no credentials were found, and the metadata service"),
            false => (&self.usual, "the credential service"),
        };
        match self.exchange(client, request, what).await {
            Ok((answer, body)) => Ok(answer.map(|_| body.into())),
            Err(fault) => Err(HttpError::new(HttpErrorKind::Unknown, fault)),
        }
    }
}

fn is_plain(request: &HttpRequest) -> bool {
    request.uri().scheme_str() == Some("http")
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
