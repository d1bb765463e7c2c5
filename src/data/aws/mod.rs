//! AWS credentials, found as the AWS tools find them and renewed before they expire.
//!
//! No crate does this job. `aws-config` 1.8 (35 more crates) reads only the process's variables,
//! not a source's own, and never falls back to IMDSv1. `reqsign-aws-v4` 4.1 (7 more) skips a
//! provider that fails, so a throttled request would go unsigned, and assumes a profile's role at
//! the public STS whatever endpoint is set. `object_store` reads no profiles.

mod grant;
mod instance;
mod profiles;
pub(super) mod proof;
mod providers;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

pub(super) use self::grant::Grant;
use self::instance::Found;
pub(super) use self::instance::Search;
use self::providers::Chain;
use super::fault::{Fallible, Fault};
use super::transfer::Session;
use crate::base::error::{Error, Result};
use crate::os::host::Facts;

const RENEWAL_MARGIN: Duration = Duration::from_secs(5 * 60);
/// How soon a renewal that failed is tried again, while the old keys last.
const RENEWAL_PAUSE: Duration = Duration::from_secs(30);

pub struct Credentials {
    chain: Chain,
    created: SystemTime,
    cached: Arc<Mutex<Option<Cached>>>,
}

struct Cached {
    found: Found,
    found_at: SystemTime,
    renew_at: Option<SystemTime>,
}

impl Credentials {
    /// Reads the profiles, but asks nobody yet.
    pub fn new(facts: &Facts) -> Result<Self> {
        Ok(Self { chain: Chain::new(facts)?, created: SystemTime::now(), cached: Arc::default() })
    }

    /// Starts with the keys of earlier operations, if those are temporary and still good.
    pub(super) fn shared(session: &Session) -> Fallible<Self> {
        let own = Self::new(&session.facts)?;
        Ok(Self { cached: session.cached((), &own.chain.profiles, || Ok(own.cached))?, ..own })
    }

    /// Signs a request that has no body.
    pub async fn sign(
        &self,
        request: &mut reqwest::Request,
        service: &str,
        region: &str,
    ) -> Result<()> {
        let keys = self.get(Search::Thorough).await.map_err(Fault::into_error)?;
        grant::sign(request, &*keys.ok_or_else(no_credentials)?, service, region)
    }

    pub fn region(&self) -> &str {
        self.chain.region()
    }

    /// The endpoint that the user has configured for a service.
    pub fn endpoint(&self, service: &str) -> Option<&str> {
        self.chain.endpoint(service)
    }

    pub fn profile_value(&self, key: &str) -> Option<&str> {
        self.chain.profiles.get(&self.chain.profiles.chosen, key)
    }

    pub(super) async fn why_absent(&self) -> Option<&'static str> {
        if let Found::Nothing(why) = self.cached.lock().await.as_ref()?.found { why } else { None }
    }

    /// Makes the next `get` search again, unless the keys were found for this operation.
    pub(super) async fn forget_earlier_keys(&self) {
        self.cached.lock().await.take_if(|old| old.found_at < self.created);
    }

    /// After a thorough search, `None` means that there are surely none.
    pub(super) async fn get(&self, mut search: Search) -> Fallible<Option<Arc<AwsCredential>>> {
        let mut cached = self.cached.lock().await;
        // Lasting keys, or their absence, come from files that may have changed since.
        cached.take_if(|old| old.expires().unwrap_or(old.found_at) < self.created);
        let now = SystemTime::now();
        if let Some(old) = &mut *cached {
            let is_unsure = matches!(old.found, Found::Unsure) && search == Search::Thorough;
            if !is_unsure && old.renew_at.is_none_or(|time| now < time) {
                return Ok(old.keys());
            }
            search = Search::Thorough;
            // Set before the renewal, which its caller may give up on.
            if let Some(left) = old.expires().and_then(|time| time.duration_since(now).ok()) {
                old.renew_at = Some(now + (left / 2).min(RENEWAL_PAUSE));
            }
        }
        let found = self.chain.find(search).await;
        let now = SystemTime::now();
        let found = match (found, cached.as_ref().filter(|old| old.keys().is_some())) {
            (Ok(keys @ Found::Keys(_)), _) => keys,
            (_, Some(old)) if old.expires().is_some_and(|time| now < time) => return Ok(old.keys()),
            (Err(fault), _) => return Err(fault.context("cannot get AWS credentials")),
            (Ok(_), Some(_)) => {
                return Err(Fault::Retryable("the AWS credentials could not be renewed".into()));
            }
            (Ok(none), None) => none,
        };
        let new = cached.insert(Cached { found, found_at: now, renew_at: None });
        let life = new.expires().map(|time| time.duration_since(now).unwrap_or_default());
        new.renew_at = life.map(|life| now + (life - (life / 2).min(RENEWAL_MARGIN)));
        Ok(new.keys())
    }
}

impl Cached {
    fn keys(&self) -> Option<Arc<AwsCredential>> {
        if let Found::Keys(grant) = &self.found { Some(grant.keys.clone()) } else { None }
    }

    fn expires(&self) -> Option<SystemTime> {
        if let Found::Keys(grant) = &self.found { grant.expires } else { None }
    }
}

pub(super) fn no_credentials() -> Error {
    Error::settings("no AWS credentials were found")
        .hint("attach a role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::transfer::Engine;

    #[tokio::test]
    async fn only_temporary_keys_outlast_an_operation() {
        let dir = tempfile::tempdir().unwrap();
        let (config, keys) = (dir.path().join("config"), dir.path().join("keys"));
        let env =
            [("AWS_CONFIG_FILE", config.to_str().unwrap()), ("AWS_EC2_METADATA_DISABLED", "true")];
        let facts = Facts::default().with_env(&env.map(|(name, it)| (name.into(), it.into())));
        let engine = Arc::new(Engine::new(&facts, Default::default()));
        let find = async |region: &'static str| {
            let found = engine.detach(move |session| {
                let session = session.with_env(&[("AWS_REGION".into(), region.into())])?;
                session.block_on(Credentials::shared(&session)?.get(Search::Thorough))
            });
            found.await.unwrap().map_or("none".into(), |keys| keys.key_id.clone())
        };
        let grant = |id: &str, more: &str| {
            let json = format!(r#"{{"AccessKeyId": "{id}", "SecretAccessKey": "s"{more}}}"#);
            std::fs::write(&keys, json).unwrap();
        };
        let temporary = r#", "Expiration": "2999-01-01T00:00:00Z""#;
        assert_eq!(find("a").await, "none");
        let process = format!("[default]\ncredential_process = /bin/cat {}\n", keys.display());
        std::fs::write(&config, &process).unwrap();
        for (id, more, found) in [("1", "", "1"), ("2", temporary, "2"), ("3", temporary, "2")] {
            grant(id, more);
            assert_eq!(find("a").await, found);
        }
        assert_eq!(find("other variables").await, "3");
        std::fs::write(&config, process + "output = json").unwrap();
        assert_eq!(find("a").await, "3");
    }
}
