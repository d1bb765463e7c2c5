//! AWS credentials, found as the AWS tools find them and renewed before they expire.

mod profiles;
mod providers;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use object_store::aws::AwsAuthorizer;
pub use object_store::aws::AwsCredential;
use object_store::client::{HttpRequest, HttpRequestBody};
use reqwest::header::HeaderMap;
use tokio::sync::Mutex;

use self::profiles::Profiles;
use super::fault::{Attempt, Fault};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::host::Facts;

const RENEWAL_MARGIN: Duration = Duration::from_secs(5 * 60);
/// `object_store` always signs. With this key, the transport takes the signature off again.
const ANONYMOUS: &str = "trainit-anonymous";

pub struct Credentials {
    facts: Facts,
    profiles: Profiles,
    cached: Mutex<Option<Cached>>,
    absent: AtomicBool,
}

struct Cached {
    credential: Option<Arc<AwsCredential>>,
    expires: Option<SystemTime>,
    renew_at: Option<SystemTime>,
}

/// Keys, and when they expire.
type Grant = (AwsCredential, Option<SystemTime>);

impl Credentials {
    /// Reads the profiles, but asks nobody yet.
    pub fn new(facts: &Facts) -> Result<Self> {
        let profiles = Profiles::load(facts)?;
        Ok(Self {
            facts: facts.clone(),
            profiles,
            cached: Mutex::new(None),
            absent: AtomicBool::new(false),
        })
    }

    /// Signs a request that has no body, with Signature Version 4.
    pub async fn sign(
        &self,
        request: &mut reqwest::Request,
        service: &str,
        region: &str,
    ) -> Result<()> {
        let credential =
            self.current().await.map_err(Fault::into_error)?.ok_or_else(no_credentials)?;
        sign(request, &credential, service, region)
    }

    pub fn region(&self) -> &str {
        let region = self.facts.var("AWS_REGION").or(self.facts.var("AWS_DEFAULT_REGION"));
        region.or(self.profile_value("region")).unwrap_or("us-east-1").trim()
    }

    /// The endpoint that the user has configured for a service.
    pub fn endpoint(&self, service: &str) -> Option<&str> {
        let own = self.facts.var(&format!("AWS_ENDPOINT_URL_{}", service.to_ascii_uppercase()));
        own.or(self.facts.var("AWS_ENDPOINT_URL")).or(self.profiles.endpoint(service))
    }

    pub fn profile_value(&self, key: &str) -> Option<&str> {
        self.profiles.get(self.profiles.chosen(), key)
    }

    pub(super) fn are_absent(&self) -> bool {
        self.absent.load(Relaxed)
    }

    async fn current(&self) -> Attempt<Option<Arc<AwsCredential>>> {
        let mut cached = self.cached.lock().await;
        let now = SystemTime::now();
        if let Some(cached) =
            cached.as_ref().filter(|cached| cached.renew_at.is_none_or(|time| now < time))
        {
            return Ok(cached.credential.clone());
        }
        let renewal = match (providers::find(self).await, &*cached) {
            (Ok(None), Some(_)) => {
                Err(Fault::Passing("the AWS credentials could not be renewed".into()))
            }
            (renewal, _) => renewal,
        };
        let (credential, expires) = match (renewal, &*cached) {
            (Ok(Some((credential, expires))), _) => (Some(Arc::new(credential)), expires),
            (Ok(None), _) => (None, None),
            (Err(_), Some(old)) if old.expires.is_some_and(|time| now < time) => {
                (old.credential.clone(), old.expires)
            }
            (Err(fault), _) => return Err(fault.context("cannot get AWS credentials")),
        };
        let life = expires.map(|time| time.duration_since(now).unwrap_or_default());
        let renew_at = life.map(|life| now + (life - (life / 2).min(RENEWAL_MARGIN)));
        self.absent.store(credential.is_none(), Relaxed);
        Ok(cached.insert(Cached { credential, expires, renew_at }).credential.clone())
    }
}

#[async_trait]
impl object_store::CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let anonymous = || {
            Arc::new(AwsCredential {
                key_id: ANONYMOUS.into(),
                secret_key: String::new(),
                token: None,
            })
        };
        let found = self.current().await.map(|found| found.unwrap_or_else(anonymous));
        found.map_err(|fault| object_store::Error::Generic { store: "S3", source: fault.into() })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

pub(super) fn is_anonymous(headers: &HeaderMap) -> bool {
    let signature = headers.get("authorization").and_then(|value| value.to_str().ok());
    signature.is_some_and(|signature| signature.contains(ANONYMOUS))
}

pub(super) fn no_credentials() -> Error {
    Error::settings("no AWS credentials were found")
        .hint("attach a role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
}

fn sign(
    request: &mut reqwest::Request,
    credential: &AwsCredential,
    service: &str,
    region: &str,
) -> Result<()> {
    let doing = "cannot sign the request";
    let mut signed = HttpRequest::new(HttpRequestBody::empty());
    *signed.method_mut() = request.method().clone();
    *signed.uri_mut() = request.url().as_str().parse().or_error(ErrorKind::Settings, doing)?;
    *signed.headers_mut() = request.headers().clone();
    AwsAuthorizer::new(credential, service, region)
        .try_authorize(&mut signed, None)
        .or_error(ErrorKind::Settings, doing)?;
    *request.headers_mut() = signed.headers().clone();
    Ok(())
}
