//! Where a Google Cloud Storage bucket is, and the token for it.

mod external;
mod metadata;
mod subject;

use std::path::PathBuf;

use object_store::client::HttpRequest;
use object_store::gcp::GoogleConfigKey::{
    self, ApplicationCredentials, BearerToken, ServiceAccount, ServiceAccountKey,
};
use object_store::gcp::{GcpCredentialProvider, GoogleCloudStorageBuilder};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use self::external::External;
use self::metadata::Metadata;
use super::call::{Call, unsigned};
use super::tokens::{self, Transport};
use super::variables::{is_on, settings};
use crate::data::fault::{Fallible, Fault};
use crate::os::host::{Facts, read_text};

const NOT_PUBLIC: &str = "the bucket is not public";

pub struct Google {
    url: String,
    credentials: Credentials,
    /// Who pays for the requests, if not the bucket's owner.
    project: Option<String>,
}

enum Credentials {
    None,
    /// A token or a key file.
    Given(GcpCredentialProvider),
    External(Box<External>),
    Metadata(Metadata),
}

impl Google {
    pub fn new(bucket: &str, facts: &Facts, transport: Transport) -> Fallible<Self> {
        let mut builder = GoogleCloudStorageBuilder::new();
        let mut token =
            facts.var("GOOGLE_OAUTH_ACCESS_TOKEN").or(facts.var("CLOUDSDK_AUTH_ACCESS_TOKEN"));
        if let Some(host) = facts.var("STORAGE_EMULATOR_HOST") {
            let url = if host.contains("://") { host.into() } else { format!("http://{host}") };
            builder = builder.with_config(GoogleConfigKey::BaseUrl, url);
            token = token.or(Some("emulator"));
        }
        if let Some(token) = token {
            builder = builder.with_config(BearerToken, token.trim());
        }
        let builder = settings(facts, "GOOGLE_")
            .fold(builder, |builder, (key, value)| builder.with_config(key, value));
        let server = builder.get_config_value(&GoogleConfigKey::BaseUrl);
        let server = server.or_else(|| server_of_service_account(&builder));
        let server = server.as_deref().unwrap_or("https://storage.googleapis.com");
        let url = format!("{}/{bucket}", server.trim_end_matches('/'));
        let credentials = match is_on(facts, "GOOGLE_SKIP_SIGNATURE")? {
            true => Credentials::None,
            false => Credentials::find(builder.with_bucket_name(bucket), facts, transport)?,
        };
        let project = facts.var("GOOGLE_CLOUD_QUOTA_PROJECT").map(|it| it.trim().into());
        Ok(Self { url, credentials, project })
    }

    /// Also returns whether the request goes without a token in the hope that the data is public.
    pub async fn sign(&self, call: &Call) -> Fallible<(HttpRequest, bool)> {
        let token = match &self.credentials {
            Credentials::None => Some(String::new()),
            Credentials::Given(provider) => {
                Some(provider.get_credential().await.map_err(tokens::fault)?.bearer.clone())
            }
            Credentials::External(account) => Some(account.token().await?),
            Credentials::Metadata(it) if call.method.is_safe() => it.token_for_reading().await?,
            Credentials::Metadata(it) => Some(it.token().await?),
        };
        let mut headers = Vec::new();
        if let Some(token) = token.as_ref().filter(|token| !token.is_empty()) {
            headers.push(("authorization".into(), format!("Bearer {token}")));
            headers.extend(self.project.clone().map(|it| ("x-goog-user-project".into(), it)));
        }
        let url = match call.key.as_str() {
            "" => self.url.clone(),
            key => format!("{}/{}", self.url, utf8_percent_encode(key, NON_ALPHANUMERIC)),
        };
        Ok((unsigned(call, url, &headers)?, token.is_none()))
    }

    /// For when the data has turned out not to be public. All later requests carry the token.
    pub async fn insist_on_token(&self) -> Fallible<()> {
        let Credentials::Metadata(server) = &self.credentials else { return Ok(()) };
        server.token().await.map(drop).map_err(|fault| match fault {
            Fault::Retryable(cause) => Fault::Retryable(format!("{NOT_PUBLIC}: {cause}")),
            fault => fault.context(NOT_PUBLIC),
        })
    }
}

impl Credentials {
    fn find(
        builder: GoogleCloudStorageBuilder,
        facts: &Facts,
        transport: Transport,
    ) -> Fallible<Self> {
        let get = |key| builder.get_config_value(&key);
        let is_given =
            [BearerToken, ServiceAccount, ServiceAccountKey].map(get).iter().any(Option::is_some);
        let file = get(ApplicationCredentials).map(PathBuf::from);
        let file = file.or(usual_file().filter(|path| path.exists())).filter(|_| !is_given);
        // The library says what is wrong with a file that cannot be read.
        let account =
            file.as_ref().and_then(|path| serde_json::from_str(&read_text(path).ok()?).ok());
        if let Some(account) = account.filter(|it: &Value| it["type"] == "external_account") {
            return Ok(Self::External(External::new(account, facts, transport).into()));
        }
        let builder =
            builder.with_retry(tokens::no_retries()).with_http_connector(transport.clone());
        let provider = builder.build().map_err(tokens::bad_settings)?.credentials().clone();
        Ok(match is_given || file.is_some() {
            true => Self::Given(provider),
            false => Self::Metadata(Metadata::new(provider, transport)),
        })
    }
}

/// Where `gcloud auth application-default login` leaves its file.
fn usual_file() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".config/gcloud/application_default_credentials.json"))
}

/// The contents of the files that the library reads its keys from.
pub fn key_files(facts: &Facts) -> Vec<Option<Vec<u8>>> {
    let named = settings(facts, "GOOGLE_")
        .filter(|(key, _)| matches!(key, ApplicationCredentials | ServiceAccount));
    named
        .map(|(_, path)| path.into())
        .chain(usual_file())
        .map(|path| std::fs::read(path).ok())
        .collect()
}

/// The key file for an emulator names it.
fn server_of_service_account(builder: &GoogleCloudStorageBuilder) -> Option<String> {
    let in_file = || std::fs::read_to_string(builder.get_config_value(&ServiceAccount)?).ok();
    let key = builder.get_config_value(&ServiceAccountKey).or_else(in_file)?;
    Some(serde_json::from_str::<Value>(&key).ok()?["gcs_base_url"].as_str()?.into())
}
