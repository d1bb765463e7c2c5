//! Which Azure account a URL means, and how a request to it is signed.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use object_store::azure::AzureConfigKey::{
    self, AccessKey, AccountName, Endpoint, MsiEndpoint, SasKey,
};
use object_store::azure::{
    AzureAuthorizer, AzureCredential, AzureCredentialProvider, MicrosoftAzureBuilder,
};
use object_store::client::HttpRequest;
use reqwest::header::HeaderValue;
use ring::digest;
use url::{Host, Url};

use super::azure_ml::{self, AzureMl};
use super::call::{Call, Headers, encode_path, unsigned};
use super::tokens::{self, Transport};
use super::variables::{is_on, settings};
use crate::base::error::{Context, Error, ErrorKind};
use crate::data::fault::Fallible;
use crate::os::host::Facts;

const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
const API_VERSION: &str = "2023-11-03";
const EMULATED_ACCOUNT: &str = "devstoreaccount1";
/// Each asks for an identity, which is good for any account, or for none.
const IDENTITIES: [AzureConfigKey; 7] = [
    AzureConfigKey::ClientId,
    AzureConfigKey::ObjectId,
    AzureConfigKey::MsiResourceId,
    AzureConfigKey::Token,
    AzureConfigKey::FabricSessionToken,
    AzureConfigKey::CredentialType,
    MsiEndpoint,
];

pub struct Azure {
    account: String,
    /// The container's.
    url: String,
    credentials: Option<Credentials>,
    customer_key: Headers,
}

enum Credentials {
    Usual(AzureCredentialProvider),
    MachineLearning(Box<AzureMl>),
}

/// Settings that belong to one account.
#[derive(Default)]
struct Account {
    /// Where they come from.
    origin: &'static str,
    name: Option<String>,
    endpoint: Option<String>,
    key: Option<String>,
    sas: Option<String>,
}

impl Azure {
    /// `authority` is `CONTAINER` or `CONTAINER@ACCOUNT.blob.core.windows.net`.
    pub fn new(
        authority: &str,
        sas: Option<&str>,
        facts: &Facts,
        transport: Transport,
    ) -> Fallible<Self> {
        let (container, host) =
            authority.split_once('@').map_or((authority, None), |(name, host)| (name, Some(host)));
        let mut builder = MicrosoftAzureBuilder::new();
        let identity = facts.var("IDENTITY_ENDPOINT").map(|url| (MsiEndpoint, url));
        for (key, value) in identity.into_iter().chain(settings(facts, "AZURE_")) {
            if !matches!(key, AccountName | Endpoint | AccessKey | SasKey) {
                builder = builder.with_config(key, value);
            }
        }
        let (signs, emulated) =
            (!is_on(facts, "AZURE_SKIP_SIGNATURE")?, is_on(facts, "AZURE_STORAGE_USE_EMULATOR")?);
        let has_identity = IDENTITIES
            .iter()
            .any(|key| builder.get_config_value(key).is_some_and(|value| value != "auto"))
            || azure_ml::variables(facts).is_some()
            || is_on(facts, "AZURE_USE_AZURE_CLI")?;
        let mut account = choose(host, facts, has_identity || sas.is_some() || !signs)?;
        if let Some(sas) = sas {
            (account.key, account.sas) = (None, Some(sas.into()));
        }
        let name = account.name.or(emulated.then(|| EMULATED_ACCOUNT.into())).ok_or_else(|| {
            Error::settings("no Azure account is named").hint(format!(
                "write abfss://{container}@ACCOUNT.dfs.core.windows.net/, or set AZURE_STORAGE_ACCOUNT"
            ))
        })?;
        let server = match account.endpoint {
            _ if emulated => {
                let url = facts.var("AZURITE_BLOB_STORAGE_URL").unwrap_or("http://127.0.0.1:10000");
                format!("{}/{name}", url.trim_end_matches('/'))
            }
            Some(url) => url,
            None if is_on(facts, "AZURE_USE_FABRIC_ENDPOINT")? => {
                format!("https://{name}.blob.fabric.microsoft.com")
            }
            None => format!("https://{name}.blob.core.windows.net"),
        };
        for (key, value) in [(AccessKey, account.key), (SasKey, account.sas)] {
            builder = value.into_iter().fold(builder, |it, value| it.with_config(key, value));
        }
        let in_azure_ml = match !emulated && falls_to_usual_identity(&builder, facts)? {
            true => {
                AzureMl::find(facts, &transport)?.map(Box::new).map(Credentials::MachineLearning)
            }
            false => None,
        };
        let builder = builder.with_account(&name).with_container_name(container);
        let store = builder.with_retry(tokens::no_retries()).with_http_connector(transport).build();
        let store = store.map_err(tokens::bad_settings)?;
        Ok(Self {
            account: name,
            url: format!("{}/{container}", server.trim_end_matches('/')),
            credentials: signs
                .then(|| in_azure_ml.unwrap_or(Credentials::Usual(store.credentials().clone()))),
            customer_key: customer_key(facts).unwrap_or_default(),
        })
    }

    pub async fn sign(&self, call: &Call) -> Fallible<HttpRequest> {
        let headers = if call.touches_content() { &self.customer_key[..] } else { &[] };
        let slash = if call.key.is_empty() { "" } else { "/" };
        let url = format!("{}{slash}{}", self.url, encode_path(&call.key));
        let mut request = unsigned(call, url, headers)?;
        request.headers_mut().insert("x-ms-version", HeaderValue::from_static(API_VERSION));
        if let Some(credentials) = &self.credentials {
            let credential = match credentials {
                Credentials::Usual(it) => it.get_credential().await.map_err(tokens::fault)?,
                Credentials::MachineLearning(it) => {
                    Arc::new(AzureCredential::BearerToken(it.token().await?))
                }
            };
            // The signer panics on it.
            if matches!(&*credential, AzureCredential::BearerToken(token) if token.contains(char::is_control))
            {
                return Err(Error::settings("the Azure token holds a stray character").into());
            }
            AzureAuthorizer::new(&credential, &self.account)
                .try_authorize(&mut request)
                .or_error(ErrorKind::Settings, "cannot sign the request")?;
        }
        Ok(request)
    }
}

/// Whether the library would ask the metadata service of a virtual machine, for lack of all else.
fn falls_to_usual_identity(builder: &MicrosoftAzureBuilder, facts: &Facts) -> Fallible<bool> {
    use AzureConfigKey::{
        AuthorityId, ClientId, ClientSecret, CredentialType, FabricSessionToken,
        FederatedTokenFile, Token,
    };
    let has = |key| builder.get_config_value(&key).is_some();
    let is_application =
        has(ClientId) && has(AuthorityId) && (has(ClientSecret) || has(FederatedTokenFile));
    let has_other = is_application
        || [AccessKey, SasKey, Token, FabricSessionToken].into_iter().any(has)
        || is_on(facts, "AZURE_USE_AZURE_CLI")?;
    Ok(match builder.get_config_value(&CredentialType).as_deref() {
        _ if has(MsiEndpoint) => false,
        None | Some("auto") => !has_other,
        Some(kind) => kind == "managed_identity",
    })
}

/// The settings for the account on `host`, or for the configured one if the URL names none.
fn choose(host: Option<&str>, facts: &Facts, has_other_credentials: bool) -> Fallible<Account> {
    let all = [Account::in_variables, Account::in_connection, Account::in_cli_variables];
    let all = all.map(|read| read(facts));
    let Some(host) = host.map(|host| host.to_ascii_lowercase().replacen(".dfs.", ".blob.", 1))
    else {
        let mut account = all.into_iter().fold(Account::default(), Account::or);
        let in_endpoint = account.endpoint.as_deref().and_then(owner);
        account.name = account.name.or(in_endpoint.map(|(name, _)| name));
        return Ok(account);
    };
    let (name, suffix) = split_host(&host).unwrap_or((host.split('.').next().unwrap_or(""), ""));
    let stated: Vec<_> = all.iter().flat_map(Account::names).collect();
    let (own, foreign): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|account| account.belongs_to(name, suffix, &stated));
    if stated.is_empty() && !foreign.is_empty() {
        let cause =
            format!("the URL names the account `{name}`, but the Azure endpoint names none");
        let hint = format!("if it leads to that account, set AZURE_STORAGE_ACCOUNT={name}");
        return Err(Error::settings(cause).hint(hint).into());
    }
    let endpoint = host.contains('.').then(|| format!("https://{host}"));
    let mut account = own.into_iter().fold(Account::default(), Account::or);
    (account.name, account.endpoint) = (Some(name.into()), account.endpoint.or(endpoint));
    let has_credentials = has_other_credentials || account.key.is_some() || account.sas.is_some();
    match foreign.iter().find(|other| other.key.is_some() || other.sas.is_some()) {
        Some(other) if !has_credentials => {
            let theirs = other.names().chain(stated).find(|theirs| theirs != name);
            let whose = theirs.map_or("is for another cloud".into(), |it| format!("is for `{it}`"));
            let cause = format!("the URL names the account `{name}`, but {} {whose}", other.origin);
            Err(Error::settings(cause)
                .hint(format!(
                    "give a SAS in the URL, or a connection string with AccountName={name}; for \
                     the machine's identity, set AZURE_CREDENTIAL_TYPE=managed_identity"
                ))
                .into())
        }
        _ => Ok(account),
    }
}

impl Account {
    fn in_variables(facts: &Facts) -> Self {
        let get = |wanted: AzureConfigKey| {
            let set = settings::<AzureConfigKey>(facts, "AZURE_").filter(|(key, _)| *key == wanted);
            set.last().map(|(_, value)| value.to_owned())
        };
        Self {
            origin: "the key or SAS in the AZURE_STORAGE variables",
            name: get(AccountName),
            endpoint: get(Endpoint),
            key: get(AccessKey),
            sas: get(SasKey),
        }
    }

    /// The two that the `az` command reads.
    fn in_cli_variables(facts: &Facts) -> Self {
        let get = |name| facts.var(name).map(|value| value.trim().to_owned());
        let (name, key) = (get("AZURE_STORAGE_ACCOUNT"), get("AZURE_STORAGE_KEY"));
        Self { origin: "AZURE_STORAGE_KEY", name, key, ..Self::default() }
    }

    fn in_connection(facts: &Facts) -> Self {
        let text = facts.var(CONNECTION_STRING).unwrap_or_default();
        let part = |name: &str| {
            let mut pairs = text.split(';').filter_map(|pair| pair.trim().split_once('='));
            pairs.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_owned())
        };
        let usual = part("AccountName").zip(part("EndpointSuffix"));
        let usual = usual.map(|(account, suffix)| format!("https://{account}.blob.{suffix}"));
        Self {
            origin: CONNECTION_STRING,
            name: part("AccountName"),
            endpoint: part("BlobEndpoint").or(usual),
            key: part("AccountKey"),
            sas: part("SharedAccessSignature"),
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            origin: self.origin,
            name: self.name.or(other.name),
            endpoint: self.endpoint.or(other.endpoint),
            key: self.key.or(other.key),
            sas: self.sas.or(other.sas),
        }
    }

    /// The account's name, as stated and as the endpoint has it.
    fn names(&self) -> impl Iterator<Item = String> {
        let in_endpoint = self.endpoint.as_deref().and_then(owner).map(|(name, _)| name);
        self.name.iter().map(|name| name.to_ascii_lowercase()).chain(in_endpoint)
    }

    /// Azure's clouds each have their own accounts, so the `suffix` counts too.
    fn belongs_to(&self, name: &str, suffix: &str, stated: &[String]) -> bool {
        let cloud = self.endpoint.as_deref().and_then(owner).map(|(_, suffix)| suffix);
        if cloud.is_some_and(|it| !it.is_empty() && !suffix.is_empty() && it != suffix) {
            return false;
        }
        if self.names().next().is_some() {
            return self.names().all(|own| own == name);
        }
        // Settings that name no account go with the one that the others name. If there is none, a
        // domain of one's own could lead to any.
        match &self.endpoint {
            Some(endpoint) if stated.is_empty() => is_loopback(endpoint),
            Some(_) => stated.iter().all(|other| other == name),
            None => stated.is_empty() || stated.iter().any(|other| other == name),
        }
    }
}

/// The account and the cloud's suffix in a host such as `ACCOUNT.blob.core.windows.net`.
fn split_host(host: &str) -> Option<(&str, &str)> {
    let (front, suffix) = host.split_once(".blob.").or(host.split_once(".dfs."))?;
    Some((front.split('.').next()?.trim_end_matches("-secondary"), suffix))
}

/// The account that an endpoint names, in its host or, as emulators do, in its path.
fn owner(endpoint: &str) -> Option<(String, String)> {
    let url = Url::parse(endpoint).ok()?;
    let in_path = url.path_segments()?.rfind(|part| !part.is_empty()).map(|name| (name, ""));
    let (name, suffix) = split_host(url.host_str()?).or(in_path)?;
    Some((name.to_ascii_lowercase(), suffix.into()))
}

fn is_loopback(endpoint: &str) -> bool {
    Url::parse(endpoint).is_ok_and(|url| match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    })
}

/// The library has refused a malformed key by now.
fn customer_key(facts: &Facts) -> Option<Headers> {
    let key = facts.var("AZURE_STORAGE_ENCRYPTION_KEY")?.trim();
    let sha256 = digest::digest(&digest::SHA256, &BASE64_STANDARD.decode(key).ok()?);
    Some(vec![
        ("x-ms-encryption-key".into(), key.into()),
        ("x-ms-encryption-key-sha256".into(), BASE64_STANDARD.encode(sha256)),
        ("x-ms-encryption-algorithm".into(), "AES256".into()),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(host: &str, connection: &str) -> Result<(String, Option<String>), String> {
        let facts = Facts::default().with_env(&[(CONNECTION_STRING.into(), connection.into())]);
        let account = choose(Some(host), &facts, false).map_err(|fault| fault.to_string())?;
        Ok((account.endpoint.unwrap_or_default(), account.key))
    }

    #[test]
    fn a_connection_string_serves_only_its_own_account() {
        let (host, key) = ("two.dfs.core.windows.net", Some("k".to_owned()));
        let private = "https://two.privatelink.blob.core.windows.net";
        for (own, endpoint) in [
            ("AccountName=two".into(), "https://two.blob.core.windows.net"),
            (format!("BlobEndpoint={private}"), private),
            ("AccountName=two;BlobEndpoint=https://files.example".into(), "https://files.example"),
        ] {
            let found = chosen(host, &format!("{own};AccountKey=k"));
            assert_eq!(found, Ok((endpoint.into(), key.clone())));
        }
        for (other, why) in [
            ("AccountName=one", "is for `one`"),
            ("AccountName=two;BlobEndpoint=https://one.blob.core.windows.net", "is for `one`"),
            ("AccountName=two;EndpointSuffix=core.chinacloudapi.cn", "another cloud"),
        ] {
            assert!(chosen(host, &format!("{other};AccountKey=k")).unwrap_err().contains(why));
        }
    }
}
