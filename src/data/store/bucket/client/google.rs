//! Where a Google Cloud Storage bucket is, and the token for it.

use object_store::client::HttpRequest;
use object_store::gcp::{GcpCredentialProvider, GoogleCloudStorageBuilder, GoogleConfigKey};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::call::{Call, unsigned};
use super::tokens::{self, Transport};
use super::variables::{is_on, settings};
use crate::data::fault::Fallible;
use crate::os::host::Facts;

pub struct Google {
    url: String,
    credentials: Option<GcpCredentialProvider>,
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
            builder = builder.with_config(GoogleConfigKey::BearerToken, token.trim());
        }
        let builder = settings(facts, "GOOGLE_")
            .fold(builder, |builder, (key, value)| builder.with_config(key, value));
        let server = builder.get_config_value(&GoogleConfigKey::BaseUrl);
        let server = server.or_else(|| server_of_service_account(&builder));
        let server = server.as_deref().unwrap_or("https://storage.googleapis.com");
        let url = format!("{}/{bucket}", server.trim_end_matches('/'));
        let credentials = if is_on(facts, "GOOGLE_SKIP_SIGNATURE")? {
            None
        } else {
            let builder = builder.with_bucket_name(bucket).with_retry(tokens::no_retries());
            let store = builder.with_http_connector(transport).build();
            Some(store.map_err(tokens::bad_settings)?.credentials().clone())
        };
        Ok(Self { url, credentials })
    }

    pub async fn sign(&self, call: &Call) -> Fallible<HttpRequest> {
        let mut headers = Vec::new();
        if let Some(credentials) = &self.credentials {
            let token = &credentials.get_credential().await.map_err(tokens::fault)?.bearer;
            if !token.is_empty() {
                headers.push(("authorization".into(), format!("Bearer {token}")));
            }
        }
        let url = match call.key.as_str() {
            "" => self.url.clone(),
            key => format!("{}/{}", self.url, utf8_percent_encode(key, NON_ALPHANUMERIC)),
        };
        unsigned(call, url, &headers)
    }
}

/// The contents of the files that the library reads its keys from.
pub fn key_files(facts: &Facts) -> Vec<Option<Vec<u8>>> {
    use GoogleConfigKey::{ApplicationCredentials, ServiceAccount};
    let named = settings(facts, "GOOGLE_")
        .filter(|(key, _)| matches!(key, ApplicationCredentials | ServiceAccount));
    let usual = ".config/gcloud/application_default_credentials.json";
    let usual = std::env::home_dir().map(|home| home.join(usual));
    named.map(|(_, path)| path.into()).chain(usual).map(|path| std::fs::read(path).ok()).collect()
}

/// The key file for an emulator names it.
fn server_of_service_account(builder: &GoogleCloudStorageBuilder) -> Option<String> {
    let in_file = || {
        std::fs::read_to_string(builder.get_config_value(&GoogleConfigKey::ServiceAccount)?).ok()
    };
    let key = builder.get_config_value(&GoogleConfigKey::ServiceAccountKey).or_else(in_file)?;
    Some(serde_json::from_str::<serde_json::Value>(&key).ok()?["gcs_base_url"].as_str()?.into())
}
