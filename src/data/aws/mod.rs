//! AWS credentials, found as the AWS tools find them and renewed before they expire.

mod instance;
mod profiles;
mod providers;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use object_store::aws::AwsAuthorizer;
pub use object_store::aws::AwsCredential;
use object_store::client::{HttpRequest, HttpRequestBody};
use tokio::sync::Mutex;

use self::instance::{Found, Look};
use self::profiles::Profiles;
use super::fault::{Fallible, Fault};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::os::host::Facts;

const RENEWAL_MARGIN: Duration = Duration::from_secs(5 * 60);
/// How soon a renewal that failed is tried again, while the old keys last.
const RENEWAL_PAUSE: Duration = Duration::from_secs(30);

pub struct Credentials {
    facts: Facts,
    profiles: Profiles,
    cached: Mutex<Option<Cached>>,
    why_absent: OnceLock<&'static str>,
}

struct Cached {
    credential: Option<Arc<AwsCredential>>,
    expires: Option<SystemTime>,
    renew_at: Option<SystemTime>,
    /// There were none, but the look was hasty.
    in_doubt: bool,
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
            why_absent: OnceLock::new(),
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

    pub(super) fn why_absent(&self) -> Option<&str> {
        self.why_absent.get().copied()
    }

    /// `None` only if there are surely none.
    pub(super) async fn current(&self) -> Fallible<Option<Arc<AwsCredential>>> {
        self.get(Look::Patient).await
    }

    /// Does not wait long for a metadata service that may not exist.
    pub(super) async fn for_public_data(&self) -> Fallible<Option<Arc<AwsCredential>>> {
        self.get(Look::Hasty).await
    }

    async fn get(&self, look: Look) -> Fallible<Option<Arc<AwsCredential>>> {
        let mut cached = self.cached.lock().await;
        let now = SystemTime::now();
        let (mut look, mut still_good) = (look, None);
        if let Some(old) = &mut *cached {
            let due = old.renew_at.is_some_and(|time| time <= now);
            if !(due || (old.in_doubt && look == Look::Patient)) {
                return Ok(old.credential.clone());
            }
            look = Look::Patient;
            // Set before the renewal, which its caller may give up on.
            if let Some(left) = old.expires.and_then(|time| time.duration_since(now).ok()) {
                old.renew_at = Some(now + (left / 2).min(RENEWAL_PAUSE));
                still_good = old.credential.clone().zip(old.expires);
            }
        }
        let had_keys = cached.as_ref().is_some_and(|old| old.credential.is_some());
        let found = providers::find(self, look).await;
        let now = SystemTime::now();
        let (credential, expires, in_doubt) = match found {
            Ok(Found::Keys((keys, expires))) => (Some(Arc::new(keys)), expires, false),
            _ if still_good.as_ref().is_some_and(|(_, expires)| now < *expires) => {
                return Ok(still_good.map(|(keys, _)| keys));
            }
            Err(fault) => return Err(fault.context("cannot get AWS credentials")),
            Ok(_) if had_keys => {
                return Err(Fault::Retryable("the AWS credentials could not be renewed".into()));
            }
            Ok(Found::Nothing(why)) => {
                why.map(|why| self.why_absent.get_or_init(|| why));
                (None, None, false)
            }
            Ok(Found::Doubt) => (None, None, true),
        };
        let life = expires.map(|time| time.duration_since(now).unwrap_or_default());
        let renew_at = life.map(|life| now + (life - (life / 2).min(RENEWAL_MARGIN)));
        Ok(cached.insert(Cached { credential, expires, renew_at, in_doubt }).credential.clone())
    }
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
