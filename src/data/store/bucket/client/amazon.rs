//! Where an S3 bucket is, and how a request to it is signed.

use std::net::Ipv4Addr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequest;
use parking_lot::Mutex;
use ring::digest;

use super::call::{Call, Headers, encode_path, unsigned};
use super::refusal::{NOT_PUBLIC, Refusal};
use super::variables::is_on;
use crate::base::error::{Context, Error, ErrorKind};
use crate::data::aws::{Credentials, Search};
use crate::data::fault::Fallible;
use crate::data::transfer::Session;
use crate::os::host::Facts;

const ENCRYPTION: &str = "x-amz-server-side-encryption";
const STYLE: &str = "AWS_S3_ADDRESSING_STYLE";

pub struct Amazon {
    bucket: String,
    pub wants_checksums: bool,
    credentials: Credentials,
    region: Mutex<String>,
    endpoint: Endpoint,
    signs: bool,
    signs_bodies: bool,
    requester_pays: bool,
    /// Headers for a new object.
    encryption: Headers,
    /// Headers for every use of an object.
    customer_key: Headers,
}

enum Endpoint {
    /// The bucket's own URL.
    Given(String),
    Regional,
    /// A directory bucket in this zone.
    Express(String),
}

/// How a request was sent.
pub struct Signed {
    region: String,
    credential: Option<Arc<AwsCredential>>,
}

impl Amazon {
    pub fn new(bucket: &str, session: &Session) -> Fallible<Self> {
        let (credentials, facts) = (Credentials::shared(session)?, &session.facts);
        let payer = facts.var("AWS_REQUEST_PAYER").unwrap_or_default().trim();
        let (encryption, customer_key) = encryption(facts)?;
        Ok(Self {
            bucket: bucket.into(),
            wants_checksums: facts.var("AWS_CHECKSUM_ALGORITHM").is_some(),
            region: Mutex::new(credentials.region().into()),
            endpoint: endpoint(bucket, &credentials, facts)?,
            credentials,
            signs: !is_on(facts, "AWS_SKIP_SIGNATURE")?,
            signs_bodies: !is_on(facts, "AWS_UNSIGNED_PAYLOAD")?,
            requester_pays: payer.eq_ignore_ascii_case("requester")
                || is_on(facts, "AWS_REQUEST_PAYER")?,
            encryption,
            customer_key,
        })
    }

    pub async fn sign(&self, call: &Call) -> Fallible<(HttpRequest, Signed)> {
        // Data that is only read may be public.
        let search = if call.method.is_safe() { Search::Quick } else { Search::Thorough };
        let credential = if self.signs { self.credentials.get(search).await? } else { None };
        let region = self.region.lock().clone();
        let mut request = unsigned(call, self.url(&region, &call.key), &self.headers(call))?;
        if let Some(credential) = &credential {
            let service =
                if matches!(self.endpoint, Endpoint::Express(_)) { "s3express" } else { "s3" };
            let sha256 = call.sha256.unwrap_or_else(|| digest::digest(&digest::SHA256, &call.body));
            AwsAuthorizer::new(credential, service, &region)
                .with_sign_payload(self.signs_bodies)
                .with_request_payer(self.requester_pays)
                .try_authorize(&mut request, Some(sha256.as_ref()))
                .or_error(ErrorKind::Settings, "cannot sign the request")?;
        }
        Ok((request, Signed { region, credential }))
    }

    /// Whether the request would now be sent differently.
    pub async fn learn_from(&self, refusal: &Refusal, signed: &Signed) -> Fallible<bool> {
        let is_name = |region: &&String| {
            !region.is_empty() && region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        if let Some(region) = refusal.region.as_ref().filter(is_name)
            && *region != signed.region
            && matches!(refusal.status.as_u16(), 300..=400)
        {
            *self.region.lock() = region.clone();
            return Ok(true);
        }
        let blames_keys =
            refusal.is_denial() || matches!(&*refusal.code, "ExpiredToken" | "InvalidToken");
        if !(self.signs && blames_keys) {
            return Ok(false);
        }
        // They may have been revoked since, or a set-up step may have signed in anew.
        self.credentials.forget_earlier_keys().await;
        Ok(self.credentials.get(Search::Thorough).await? != signed.credential)
    }

    pub async fn explain(&self, refusal: Refusal, signed: &Signed) -> Refusal {
        if !(self.signs && signed.credential.is_none() && refusal.is_denial()) {
            return refusal;
        }
        let why = self.credentials.why_absent().await.map(|why| format!(", and {why}"));
        let summary = format!("the bucket is not public{}", why.unwrap_or_default());
        Refusal { code: NOT_PUBLIC.into(), summary, ..refusal }
    }

    fn url(&self, region: &str, key: &str) -> String {
        let bucket = &self.bucket;
        let root = match &self.endpoint {
            Endpoint::Given(url) => url.clone(),
            Endpoint::Express(zone) => {
                format!("https://{bucket}.s3express-{zone}.{region}.amazonaws.com")
            }
            Endpoint::Regional if region.starts_with("cn-") => {
                format!("https://s3.{region}.amazonaws.com.cn/{bucket}")
            }
            // A name with dots does not match the certificate for bucket hosts.
            Endpoint::Regional if bucket.contains(['.', '_']) => {
                format!("https://s3.{region}.amazonaws.com/{bucket}")
            }
            Endpoint::Regional => format!("https://{bucket}.s3.{region}.amazonaws.com"),
        };
        if key.is_empty() { root } else { format!("{root}/{}", encode_path(key)) }
    }

    fn headers(&self, call: &Call) -> Headers {
        let mut headers = if call.creates { self.encryption.clone() } else { Vec::new() };
        if call.touches_content() {
            headers.extend(self.customer_key.iter().cloned());
        }
        if call.headers.iter().any(|(name, _)| name == "x-amz-copy-source") {
            headers.extend(self.customer_key.iter().map(|(name, value)| {
                (name.replacen("x-amz", "x-amz-copy-source", 1), value.clone())
            }));
        }
        headers
    }
}

fn endpoint(bucket: &str, credentials: &Credentials, facts: &Facts) -> Fallible<Endpoint> {
    let endpoint =
        credentials.endpoint("s3").or(facts.var("S3_ENDPOINT_URL")).or(facts.var("AWS_ENDPOINT"));
    let Some(endpoint) = endpoint.map(|url| url.trim().trim_end_matches('/')) else {
        let zoned = bucket.strip_suffix("--x-s3").or(bucket.strip_suffix("--xa-s3"));
        let zone = zoned.and_then(|name| name.rsplit_once("--"));
        return Ok(zone.map_or(Endpoint::Regional, |(_, zone)| Endpoint::Express(zone.into())));
    };
    let (scheme, host) = endpoint.split_once("://").unwrap_or(("https", endpoint));
    let style = facts.var(STYLE).map(str::trim);
    if let Some(other) = style.filter(|it| !matches!(*it, "virtual" | "path" | "auto")) {
        return Err(Error::settings(format!("{STYLE} is `{other}`"))
            .hint("give virtual or path")
            .into());
    }
    let is_hosted = is_on(facts, "AWS_VIRTUAL_HOSTED_STYLE_REQUEST")?;
    let style = style.or(credentials.profile_value("s3.addressing_style").filter(|_| !is_hosted));
    // Users of `object_store` set that variable, and write the bucket's own host as the endpoint.
    let name = host.split([':', '/']).next().unwrap_or_default();
    let is_own_host = format!("{name}.").starts_with(&format!("{bucket}."))
        || name.starts_with('[')
        || name.parse::<Ipv4Addr>().is_ok();
    Ok(Endpoint::Given(match style {
        None if is_hosted && is_own_host => format!("{scheme}://{host}"),
        None if is_hosted => format!("{scheme}://{bucket}.{host}"),
        Some("virtual") => format!("{scheme}://{bucket}.{host}"),
        _ => format!("{scheme}://{host}/{bucket}"),
    }))
}

/// The headers for a new object, and those for every use of one.
fn encryption(facts: &Facts) -> Fallible<(Headers, Headers)> {
    let var = |name| facts.var(name).map(str::trim);
    let header = |ending: &str, value: &str| (format!("{ENCRYPTION}{ending}"), value.to_owned());
    let Some(kind) = var("AWS_SERVER_SIDE_ENCRYPTION") else { return Ok(Default::default()) };
    if kind != "sse-c" {
        let mut headers = vec![header("", kind)];
        headers.extend(var("AWS_SSE_KMS_KEY_ID").map(|id| header("-aws-kms-key-id", id)));
        if var("AWS_SSE_BUCKET_KEY_ENABLED").is_some() {
            let enabled = is_on(facts, "AWS_SSE_BUCKET_KEY_ENABLED")?;
            headers.push(header("-bucket-key-enabled", &enabled.to_string()));
        }
        return Ok((headers, Vec::new()));
    }
    let key = var("AWS_SSE_CUSTOMER_KEY_BASE64");
    let (key, bytes) =
        key.zip(key.and_then(|key| BASE64_STANDARD.decode(key).ok())).ok_or_else(|| {
            Error::settings("`sse-c` needs a key").hint("set AWS_SSE_CUSTOMER_KEY_BASE64")
        })?;
    let md5 = BASE64_STANDARD.encode(Md5::digest(bytes));
    let values =
        [("-customer-algorithm", "AES256"), ("-customer-key", key), ("-customer-key-md5", &md5)];
    Ok((Vec::new(), values.map(|(ending, value)| header(ending, value)).into()))
}
