//! Sends one signed request to S3, Google Cloud Storage or Azure Blob Storage.
//!
//! `object_store` finds tokens and signs. Its own requests are not used: they refuse some keys,
//! need a length in every answer, and cannot tell a slow upload from a stalled one.

mod amazon;
mod azure;
mod google;
mod tokens;
mod uplink;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::client::{HttpRequest, HttpRequestBody};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Response, StatusCode};
use ring::digest::Digest;

use self::amazon::Amazon;
use self::azure::Azure;
use self::google::Google;
use crate::base::error::{Context, Error, ErrorKind};
use crate::data::fault::{Fallible, Fault, scrub, shown};
use crate::data::location::{Address, Cloud};
use crate::data::transfer::limits::Limits;
use crate::data::transfer::progress::Progress;
use crate::data::transfer::retry::{retry, within};
use crate::data::{net, xml};
use crate::os::host::Facts;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');
/// Failures that pass, whichever status they come with.
const PASSING_CODES: [&str; 11] = [
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "Md5Mismatch",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "XAmzContentSHA256Mismatch",
];

pub struct Client {
    pub cloud: Cloud,
    /// The bucket's URL, fit for a log.
    pub name: String,
    pub limits: Limits,
    /// Spaces out the warnings of retries.
    pub warnings: Progress,
    service: Service,
    http: reqwest::Client,
}

enum Service {
    Amazon(Box<Amazon>),
    Google(Google),
    Azure(Azure),
}

#[derive(Clone)]
pub struct Call {
    method: Method,
    /// Empty for the bucket itself.
    key: String,
    query: Vec<(&'static str, String)>,
    headers: Vec<(String, String)>,
    pub body: Bytes,
    /// Of the body, if it is known already.
    pub sha256: Option<Digest>,
    /// Whether it makes an object, and so says how that is to be encrypted.
    pub creates: bool,
    pub accepts_gzip: bool,
    /// How many idle timeouts may pass with nothing moving.
    pub patience: u32,
}

/// An answer that is no success.
pub struct Refusal {
    pub status: StatusCode,
    pub code: String,
    /// The status, the code and the message, but not the rest, which may echo credentials.
    summary: String,
    /// The bucket's region, where S3 names it.
    region: Option<String>,
}

impl Call {
    pub fn new(method: Method, key: &str) -> Self {
        Self {
            method,
            key: key.into(),
            query: Vec::new(),
            headers: Vec::new(),
            body: Bytes::new(),
            sha256: None,
            creates: false,
            accepts_gzip: false,
            patience: 1,
        }
    }

    pub fn query(mut self, name: &'static str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub fn header(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub fn headers(mut self, headers: &[(String, String)]) -> Self {
        self.headers.extend_from_slice(headers);
        self
    }

    /// Whether it reads or writes an object's bytes, and so needs the customer's key for them.
    fn touches_content(&self) -> bool {
        !self.key.is_empty() && self.method != Method::DELETE
    }
}

impl Client {
    /// Returns the client, and the URL's path without its signature.
    pub fn open(
        cloud: Cloud,
        at: &Address,
        facts: &Facts,
        limits: Limits,
    ) -> Fallible<(Arc<Self>, String)> {
        let (path, sas) = match at.path.split_once('?') {
            Some((path, query)) if cloud == Cloud::Azure && query.contains("sig=") => {
                (path, Some(query))
            }
            _ => (at.path.as_str(), None),
        };
        let (bucket, http) = (&at.authority, net::http_client(facts)?);
        let tokens = || tokens::Transport::new(&http, limits.idle_timeout);
        let service = match cloud {
            Cloud::S3 => Service::Amazon(Amazon::new(bucket, facts)?.into()),
            Cloud::Google => Service::Google(Google::new(bucket, facts, tokens()?)?),
            Cloud::Azure => Service::Azure(Azure::new(bucket, sas, facts, tokens()?)?),
        };
        let (name, warnings) = (format!("{}://{bucket}", at.scheme), Progress::default());
        Ok((Arc::new(Self { cloud, name, limits, warnings, service, http }), path.into()))
    }

    /// What the store's own headers start with.
    pub fn prefix(&self) -> &'static str {
        match self.cloud {
            Cloud::S3 => "x-amz",
            Cloud::Google => "x-goog",
            Cloud::Azure => "x-ms",
        }
    }

    /// How a copy names its source. For Azure this may hold a signature.
    pub async fn copy_source(&self, key: &str) -> Fallible<String> {
        match &self.service {
            Service::Amazon(amazon) => Ok(format!("{}/{}", amazon.bucket, encode_path(key))),
            Service::Google(google) => Ok(format!("{}/{}", google.bucket, encode_path(key))),
            Service::Azure(azure) => azure.signed_url(key).await,
        }
    }

    /// Whether the store insists on a checksum of each body, as S3 does under Object Lock.
    pub fn wants_checksums(&self) -> bool {
        matches!(&self.service, Service::Amazon(amazon) if amazon.wants_checksums)
    }

    /// Retries one request of many, so that its failure does not cost the others.
    pub async fn retry<T, F>(&self, attempt: impl FnMut() -> F) -> Fallible<T>
    where
        F: Future<Output = Fallible<T>>,
    {
        retry(&self.name, &self.limits, &self.warnings, attempt).await
    }

    /// The outer error is for a request that got no answer.
    pub async fn ask(&self, call: &Call) -> Fallible<Result<Response, Refusal>> {
        refuse_dots(&call.key)?;
        let mut may_repeat = 2;
        loop {
            let (request, signed) = self.request(call).await?;
            let silence = self.limits.idle_timeout.saturating_mul(call.patience);
            let response = uplink::send(&self.http, request, call, silence).await?;
            if response.status().is_success() {
                return Ok(Ok(response));
            }
            let (status, headers) = (response.status(), response.headers().clone());
            // The status says enough if the body is lost.
            let body = self.text(response).await.unwrap_or_default();
            let refusal = Refusal::new(status, &headers, &body);
            let Some((amazon, signed)) = self.amazon().zip(signed) else { return Ok(Err(refusal)) };
            if may_repeat == 0 || !amazon.learn_from(&refusal, &signed).await? {
                return Ok(Err(amazon.explain(refusal, &signed)));
            }
            may_repeat -= 1;
        }
    }

    pub async fn send(&self, call: &Call) -> Fallible<Response> {
        Ok(self.ask(call).await??)
    }

    /// The body of an answer, for as long as it keeps coming.
    pub async fn text(&self, response: Response) -> Fallible<String> {
        read_text(response, self.limits.idle_timeout).await
    }

    fn amazon(&self) -> Option<&Amazon> {
        if let Service::Amazon(amazon) = &self.service { Some(amazon) } else { None }
    }

    async fn request(&self, call: &Call) -> Fallible<(reqwest::Request, Option<amazon::Signed>)> {
        let (mut request, signed) = match &self.service {
            Service::Amazon(amazon) => amazon.sign(call).await.map(|(it, how)| (it, Some(how)))?,
            Service::Google(google) => (google.sign(call).await?, None),
            Service::Azure(azure) => (azure.sign(call).await?, None),
        };
        // After the signing, since Google's front end rewrites it.
        let accepted = if call.accepts_gzip { "gzip" } else { "identity" };
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static(accepted));
        let url = request.uri().to_string().parse().or_error(ErrorKind::Settings, NO_URL)?;
        let mut sendable = reqwest::Request::new(call.method.clone(), url);
        *sendable.headers_mut() = std::mem::take(request.headers_mut());
        Ok((sendable, signed))
    }
}

const NO_URL: &str = "the store's endpoint is no URL";

/// The call as a request for `url`, without its body and not yet signed.
fn unsigned(call: &Call, mut url: String, more: &[(String, String)]) -> Fallible<HttpRequest> {
    for (index, (name, value)) in call.query.iter().enumerate() {
        let separator = if index == 0 { '?' } else { '&' };
        url += &format!("{separator}{name}={}", utf8_percent_encode(value, RESERVED));
    }
    // The signers panic on what is no URL.
    let url = url::Url::parse(&url).or_error(ErrorKind::Settings, NO_URL)?;
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.method_mut() = call.method.clone();
    *request.uri_mut() = url.as_str().parse().or_error(ErrorKind::Settings, NO_URL)?;
    for (name, value) in call.headers.iter().chain(more) {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let (name, value) = header.filter(|_| value.is_ascii()).ok_or_else(|| {
            Error::settings(format!("the setting for `{name}` holds a stray character"))
        })?;
        request.headers_mut().insert(name, value);
    }
    if matches!(call.method, Method::PUT | Method::POST) {
        request.headers_mut().insert(header::CONTENT_LENGTH, call.body.len().into());
    }
    Ok(request)
}

fn encode_path(key: &str) -> String {
    utf8_percent_encode(key, RESERVED_IN_PATH).to_string()
}

/// HTTP clients and proxies resolve such parts, and would ask for another key.
pub fn refuse_dots(key: &str) -> Fallible<()> {
    if !key.split('/').any(|part| matches!(part, "." | "..")) {
        return Ok(());
    }
    let cause = format!("the key {} has a `.` or `..` part", shown(key.as_ref()));
    Err(Error::settings(cause).hint("name it without such parts").into())
}

pub async fn read_text(mut response: Response, silence: Duration) -> Fallible<String> {
    /// A page of 5,000 of the longest keys fits.
    const LONGEST: usize = 64 << 20;
    let mut body = Vec::new();
    while let Some(bytes) = within(silence, response.chunk()).await?.map_err(net::request_fault)? {
        body.extend_from_slice(&bytes);
        if body.len() > LONGEST {
            return Err(Error::settings("the answer is too long to be a store's")
                .hint("check the endpoint")
                .into());
        }
    }
    Ok(String::from_utf8_lossy(&body).into_owned())
}

pub fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl Refusal {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let header = |name| header_text(headers, name).map(String::from);
        let code = xml::text_of(body, "Code").or(header("x-ms-error-code"));
        let summary = match &code {
            Some(code) => {
                let message = xml::text_of(body, "Message").unwrap_or_default();
                scrub(&format!("{} {code}: {message}", status.as_u16()))
            }
            None => status.to_string(),
        };
        let region = header("x-amz-bucket-region").or_else(|| xml::text_of(body, "Region"));
        Self { status, code: code.unwrap_or_default(), summary, region }
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
    }
}

impl From<Refusal> for Fault {
    fn from(Refusal { status, code, summary, .. }: Refusal) -> Self {
        match code.as_str() {
            code if PASSING_CODES.contains(&code) => Self::Retryable(summary),
            amazon::NOT_PUBLIC => crate::data::aws::no_credentials().context(summary).into(),
            "InvalidObjectState" | "BlobArchived" => {
                Error::settings(summary).hint("restore it from the archive tier first").into()
            }
            _ => net::status_fault(status, summary),
        }
    }
}

/// A variable that is on or off.
fn is_on(facts: &Facts, name: &str) -> Fallible<bool> {
    match facts.var(name).map(|value| value.trim().to_ascii_lowercase()).as_deref() {
        Some("1" | "true" | "on" | "yes" | "y") => Ok(true),
        None | Some("0" | "false" | "off" | "no" | "n") => Ok(false),
        Some(other) => {
            Err(Error::settings(format!("{name} is `{other}`")).hint("give true or false").into())
        }
    }
}

/// The variables with this prefix that are settings of `object_store`.
fn settings<'a, K: std::str::FromStr>(
    facts: &'a Facts,
    prefix: &'a str,
) -> impl Iterator<Item = (K, &'a str)> {
    let named = facts.vars().filter(move |(name, _)| name.starts_with(prefix));
    named.filter_map(|(name, value)| Some((name.to_ascii_lowercase().parse().ok()?, value.trim())))
}
