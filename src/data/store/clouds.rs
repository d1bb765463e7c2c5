//! Sets up each cloud's client from its usual variables, and sorts its errors.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use reqwest::StatusCode;

use crate::data::aws;
use crate::data::fault::{Attempt, Fault, explain};
use crate::data::limits::Limits;
use crate::data::location::Cloud;
use crate::data::net;
use crate::data::net::xml_element;
use crate::error::{Error, Result};
use crate::host::Facts;

/// An upload slower than this, in bytes a second, counts as stalled.
const SLOWEST_UPLOAD: u64 = 64 << 10;
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Client {
    /// The store, and for S3 the region that it signs for.
    current: Mutex<(Arc<dyn ObjectStore>, String)>,
    s3: Option<(AmazonS3Builder, Arc<aws::Credentials>)>,
    transport: Transport,
}

impl Client {
    pub fn new(
        cloud: Cloud,
        bucket: &str,
        sas: Option<&str>,
        uploading: bool,
        facts: &Facts,
        limits: Limits,
    ) -> Attempt<Self> {
        let transport = Transport::new(facts, limits)?;
        // Downloads are retried by their callers, which resume them. A part of an upload can be
        // retried only in here.
        let max_retries = if uploading { 4 } else { 0 };
        let retry = RetryConfig {
            max_retries,
            retry_timeout: limits.retry_timeout,
            ..RetryConfig::default()
        };
        let (mut s3, mut region) = (None, String::new());
        let store: Arc<dyn ObjectStore> = match cloud {
            Cloud::S3 => {
                let credentials = Arc::new(aws::Credentials::new(facts)?);
                region = credentials.region().into();
                let builder = amazon(bucket, &credentials, facts)
                    .with_retry(retry)
                    .with_http_connector(transport.clone());
                s3 = Some((builder.clone(), credentials));
                Arc::new(builder.with_region(&region).build().map_err(bad_settings)?)
            }
            Cloud::Google => {
                let builder =
                    google(bucket, facts).with_retry(retry).with_http_connector(transport.clone());
                Arc::new(builder.build().map_err(bad_settings)?)
            }
            Cloud::Azure => {
                let builder = azure(bucket, sas, facts)
                    .with_retry(retry)
                    .with_http_connector(transport.clone());
                Arc::new(builder.build().map_err(bad_settings)?)
            }
        };
        Ok(Self { current: Mutex::new((store, region)), s3, transport })
    }

    pub fn store(&self) -> Arc<dyn ObjectStore> {
        self.current.lock().0.clone()
    }

    pub fn fault(&self, error: object_store::Error) -> Fault {
        let causes = || {
            std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source())
        };
        if let Some(fault) = causes().find_map(|cause| cause.downcast_ref::<Fault>()) {
            return match fault {
                Fault::Fatal(error) => error.clone().into(),
                other => Fault::Passing(other.to_string()),
            };
        }
        let text = explain(&error);
        let answer = text.split_once("status code: ").map(|(_, answer)| answer);
        let status =
            answer.and_then(|answer| StatusCode::from_bytes(answer.get(..3)?.as_bytes()).ok());
        let misdirected =
            text.contains("redirect without LOCATION") || status == Some(StatusCode::BAD_REQUEST);
        if misdirected && let Some(region) = self.follow_region(&text) {
            return Fault::Passing(format!("the bucket is in {region}"));
        }
        match (status, answer) {
            (Some(StatusCode::FORBIDDEN), _)
                if self.s3.as_ref().is_some_and(|(_, credentials)| credentials.are_absent()) =>
            {
                aws::no_credentials().context("the bucket is not public").into()
            }
            (Some(status), Some(answer)) => net::status_fault(status, summary(answer)),
            _ if causes().any(|cause| cause.is::<HttpError>()) => net::connection_fault(
                text.rsplit_once("HTTP error: ").map_or(&*text, |(_, cause)| cause).into(),
            ),
            _ if text.contains("InternalError") || text.contains("SlowDown") => {
                Fault::Passing(text)
            }
            _ => Error::settings(text).into(),
        }
    }

    /// S3 names a bucket's region when it is asked in another.
    fn follow_region(&self, cause: &str) -> Option<&str> {
        let (region, (builder, _)) = self.transport.0.region.get().zip(self.s3.as_ref())?;
        let mut current = self.current.lock();
        if current.1 != *region {
            *current =
                (Arc::new(builder.clone().with_region(region).build().ok()?), region.clone());
            return Some(region);
        }
        // Requests that were under way at the switch.
        (cause.contains("redirect without LOCATION") && !cause.contains(region.as_str()))
            .then_some(region)
    }
}

fn bad_settings(error: object_store::Error) -> Error {
    Error::settings(explain(&error)).hint("docs/data.md lists the variables of each store")
}

/// The status, with the code and the message from an XML body but not the rest, which may echo
/// parts of the credentials.
fn summary(answer: &str) -> String {
    let element = |name| xml_element(answer, name);
    match element("Code") {
        Some(code) => {
            format!("{} {code}: {}", &answer[..3], element("Message").unwrap_or_default())
        }
        None => answer.trim_end_matches([':', ' ']).chars().take(300).collect(),
    }
}

/// The variables with this prefix that are settings of the client.
fn settings<'a, K: std::str::FromStr>(
    facts: &'a Facts,
    prefix: &'a str,
) -> impl Iterator<Item = (K, &'a str)> {
    let names = facts
        .env
        .keys()
        .filter_map(|name| name.to_str())
        .filter(move |name| name.starts_with(prefix));
    names
        .filter_map(|name| Some((name.to_ascii_lowercase().parse().ok()?, facts.var(name)?.trim())))
}

fn amazon(bucket: &str, credentials: &Arc<aws::Credentials>, facts: &Facts) -> AmazonS3Builder {
    let mut builder = AmazonS3Builder::new();
    for (key, value) in settings::<AmazonS3ConfigKey>(facts, "AWS_") {
        builder = builder.with_config(key, value);
    }
    let endpoint =
        credentials.endpoint("s3").or(facts.var("S3_ENDPOINT_URL")).or(facts.var("AWS_ENDPOINT"));
    let virtual_hosts = credentials.profile_value("s3.addressing_style") == Some("virtual");
    if let Some(endpoint) = endpoint {
        let (scheme, host) =
            endpoint.trim().split_once("://").unwrap_or(("https", endpoint.trim()));
        let bucket = if virtual_hosts { format!("{bucket}.") } else { String::new() };
        builder = builder
            .with_config(AmazonS3ConfigKey::S3Endpoint, format!("{scheme}://{bucket}{host}"));
    } else if credentials.region().starts_with("cn-") {
        builder =
            builder.with_endpoint(format!("https://s3.{}.amazonaws.com.cn", credentials.region()));
        return builder.with_bucket_name(bucket).with_credentials(credentials.clone());
    }
    // A name with dots does not match the certificate for bucket hosts.
    if virtual_hosts || (endpoint.is_none() && !bucket.contains(['.', '_'])) {
        builder = builder.with_virtual_hosted_style_request(true);
    }
    builder.with_bucket_name(bucket).with_credentials(credentials.clone())
}

fn google(bucket: &str, facts: &Facts) -> GoogleCloudStorageBuilder {
    let mut builder = GoogleCloudStorageBuilder::new();
    let mut token =
        facts.var("GOOGLE_OAUTH_ACCESS_TOKEN").or(facts.var("CLOUDSDK_AUTH_ACCESS_TOKEN"));
    if let Some(host) = facts.var("STORAGE_EMULATOR_HOST") {
        let url = if host.contains("://") { host.into() } else { format!("http://{host}") };
        builder = builder.with_config(GoogleConfigKey::BaseUrl, url.trim_end_matches('/'));
        token = token.or(Some("emulator"));
    }
    if let Some(token) = token {
        builder = builder.with_config(GoogleConfigKey::BearerToken, token.trim());
    }
    let builder = settings(facts, "GOOGLE_")
        .fold(builder, |builder, (key, value)| builder.with_config(key, value));
    builder.with_bucket_name(bucket)
}

/// `authority` is `CONTAINER` or `CONTAINER@ACCOUNT.blob.core.windows.net`.
fn azure(authority: &str, sas: Option<&str>, facts: &Facts) -> MicrosoftAzureBuilder {
    let mut builder = MicrosoftAzureBuilder::new();
    let connection = facts.var("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let part = |name: &str| {
        let mut pairs = connection.split(';').filter_map(|pair| pair.trim().split_once('='));
        pairs.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    };
    let (container, host) =
        authority.split_once('@').map_or((authority, None), |(name, host)| (name, Some(host)));
    let host_account = host.and_then(|host| host.split('.').next());
    let host_endpoint = host
        .filter(|host| host.contains('.'))
        .map(|host| format!("https://{}", host.replacen(".dfs.", ".blob.", 1)));
    let suffix_endpoint = part("AccountName")
        .zip(part("EndpointSuffix"))
        .map(|(account, suffix)| format!("https://{account}.blob.{suffix}"));
    for (key, value) in [
        (AzureConfigKey::AccountName, part("AccountName").or(facts.var("AZURE_STORAGE_ACCOUNT"))),
        (
            AzureConfigKey::AccessKey,
            part("AccountKey").or(facts.var("AZURE_STORAGE_KEY")).filter(|_| sas.is_none()),
        ),
        (AzureConfigKey::SasKey, part("SharedAccessSignature")),
        (
            AzureConfigKey::Endpoint,
            part("BlobEndpoint").or(host_endpoint.as_deref()).or(suffix_endpoint.as_deref()),
        ),
        (AzureConfigKey::MsiEndpoint, facts.var("IDENTITY_ENDPOINT")),
    ] {
        builder = value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    builder = settings(facts, "AZURE_")
        .fold(builder, |builder, (key, value)| builder.with_config(key, value));
    for (key, value) in [(AzureConfigKey::AccountName, host_account), (AzureConfigKey::SasKey, sas)]
    {
        builder = value.into_iter().fold(builder, |builder, value| builder.with_config(key, value));
    }
    builder.with_container_name(container)
}

/// Carries `object_store`'s requests over trainit's own HTTP clients.
#[derive(Debug, Clone)]
struct Transport(Arc<Clients>);

#[derive(Debug)]
struct Clients {
    usual: reqwest::Client,
    direct: reqwest::Client,
    idle_timeout: Duration,
    /// The region that S3 has named for the bucket.
    region: OnceLock<String>,
}

impl Transport {
    fn new(facts: &Facts, limits: Limits) -> Result<Self> {
        let (usual, direct) = (net::http_client(facts)?, net::direct_client()?);
        Ok(Self(Arc::new(Clients {
            usual,
            direct,
            idle_timeout: limits.idle_timeout,
            region: OnceLock::new(),
        })))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if aws::is_anonymous(request.headers()) {
            request.headers_mut().remove("authorization");
        }
        let headers = request.headers();
        let for_metadata = request.uri().scheme_str() == Some("http")
            && (headers.contains_key("metadata-flavor") || headers.contains_key("metadata"));
        let sending = Duration::from_secs(request.body().content_length() as u64 / SLOWEST_UPLOAD);
        let (client, limit) = match for_metadata {
            true => (&self.0.direct, METADATA_TIMEOUT),
            false => (&self.0.usual, self.0.idle_timeout + sending),
        };
        let only_reading = request.method().is_safe();
        let answer = async {
            let response = client.call(request).await?;
            if only_reading {
                return Ok(response);
            }
            // Nothing else would put a deadline on the body of the answer to a write.
            let (parts, body) = response.into_parts();
            Ok(HttpResponse::from_parts(parts, body.bytes().await?.into()))
        };
        let response: Result<HttpResponse, HttpError> =
            match crate::data::transfer::within(limit, answer).await {
                Ok(response) => response,
                Err(fault) => Err(HttpError::new(HttpErrorKind::Timeout, fault)),
            };
        match response {
            Err(error) if for_metadata => {
                let cause = format!(
                    "no credentials were found, and the metadata service cannot be reached: {}",
                    explain(&error)
                );
                Err(HttpError::new(HttpErrorKind::Connect, Fault::Passing(cause)))
            }
            Ok(response) if !response.status().is_success() => {
                let region = response
                    .headers()
                    .get("x-amz-bucket-region")
                    .and_then(|region| region.to_str().ok());
                let is_name = |region: &&str| {
                    region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
                };
                region.filter(is_name).map(|region| self.0.region.get_or_init(|| region.into()));
                Ok(response)
            }
            other => other,
        }
    }
}
