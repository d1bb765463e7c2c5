//! The sources of credentials, in the order of the AWS tools.

use std::time::Duration;

use reqwest::{Method, Request, RequestBuilder};
use url::Url;

use super::grant::{Grant, sign};
use super::instance::{self, Found, Search};
use super::profiles::Profiles;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::data::fault::{Fallible, Fault, OnDisk, scrub};
use crate::data::transfer::{Child, child};
use crate::data::{net, xml};
use crate::os::host::{Facts, decode_lossy, read_text};

const CONTAINER_HOST: &str = "http://169.254.170.2";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const PROCESS_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_ROLE_CHAIN: u32 = 8;
/// STS and the container's agent report these with a status of 400.
const RETRYABLE_ERRORS: [&str; 7] = [
    "IDPCommunicationError",
    "Throttl",
    "RequestLimitExceeded",
    "TooManyRequests",
    "RequestTimeout",
    "Rate exceeded",
    // The issuer's keys could not be fetched, which STS calls an invalid token.
    "retrieve verification key",
];

pub struct Chain {
    facts: Facts,
    pub profiles: Profiles,
}

impl Chain {
    pub fn new(facts: &Facts) -> Result<Self> {
        Ok(Self { profiles: Profiles::load(facts)?, facts: facts.clone() })
    }

    pub fn region(&self) -> &str {
        let region = self.facts.var("AWS_REGION").or(self.facts.var("AWS_DEFAULT_REGION"));
        region.or(self.profiles.get(&self.profiles.chosen, "region")).unwrap_or("us-east-1").trim()
    }

    pub fn endpoint(&self, service: &str) -> Option<&str> {
        let own = self.facts.var(&format!("AWS_ENDPOINT_URL_{}", service.to_ascii_uppercase()));
        own.or(self.facts.var("AWS_ENDPOINT_URL")).or(self.profiles.endpoint(service))
    }

    pub async fn find(&self, search: Search) -> Fallible<Found> {
        let var = |name| self.facts.var(name);
        let grant = if let Some(grant) = Grant::in_variables(&self.facts)? {
            grant
        } else if let Some((file, role)) =
            var("AWS_WEB_IDENTITY_TOKEN_FILE").zip(var("AWS_ROLE_ARN"))
        {
            self.web_identity(file, role, var("AWS_ROLE_SESSION_NAME")).await?
        } else if let Some(grant) = self.profile(&self.profiles.chosen, 0).await? {
            grant
        } else if let Some(grant) = from_container(&self.facts).await? {
            grant
        } else {
            return instance::find(&self.facts, search).await;
        };
        Ok(Found::Keys(grant))
    }

    async fn profile(&self, name: &str, depth: u32) -> Fallible<Option<Grant>> {
        let (facts, get) = (&self.facts, |key| self.profiles.get(name, key));
        let own_keys = || {
            Grant::of(["aws_access_key_id", "aws_secret_access_key", "aws_session_token"].map(get))
        };
        let broken =
            |why: &str| Fault::from(Error::settings(format!("the AWS profile `{name}` {why}")));
        if let Some(role) = get("role_arn") {
            let session = get("role_session_name");
            if let Some(file) = get("web_identity_token_file") {
                return self.web_identity(file, role, session).await.map(Some);
            }
            let source = match (get("source_profile"), get("credential_source")) {
                _ if depth > LONGEST_ROLE_CHAIN => return Err(broken("is part of a loop")),
                (Some(source), _) if source == name => own_keys()?,
                (Some(source), _) => Box::pin(self.profile(source, depth + 1)).await?,
                (_, Some("Environment")) => Grant::in_variables(facts)?,
                (_, Some("EcsContainer")) => from_container(facts).await?,
                (_, Some("Ec2InstanceMetadata")) => {
                    let found = instance::find(facts, Search::Thorough).await?;
                    if let Found::Keys(grant) = found { Some(grant) } else { None }
                }
                _ => None,
            };
            let by = source.ok_or_else(|| broken("has no credentials to assume its role with"))?;
            let mut url = self.sts_url()?;
            url.query_pairs_mut().extend_pairs(role_query("AssumeRole", role, session));
            url.query_pairs_mut().extend_pairs(get("external_id").map(|id| ("ExternalId", id)));
            let mut request = Request::new(Method::GET, url);
            sign(&mut request, &by.keys, "sts", self.region())?;
            let request = RequestBuilder::from_parts(net::http_client(facts)?, request);
            return Grant::from_xml(&text(request, REQUEST_TIMEOUT).await?).map(Some);
        }
        if let Some(grant) = own_keys()? {
            return Ok(Some(grant));
        }
        let argv = match get("credential_process") {
            Some(line) => shlex::split(line).unwrap_or_default(),
            // Only the AWS CLI knows how to use its login.
            None if get("sso_session").or(get("sso_start_url")).is_some() => {
                let words = "aws configure export-credentials --format process --profile";
                words.split(' ').chain([name]).map(Into::into).collect()
            }
            None => return Ok(None),
        };
        let no_command = || broken("has a credential_process that is no command");
        let (program, args) = argv.split_first().ok_or_else(no_command)?;
        let mut command = child::command(program, facts);
        command.args(args);
        let failed = |said: &str| broken(&format!("ran {program}, which failed: {}", scrub(said)));
        let output = Child::spawn(command, PROCESS_TIMEOUT)?.output(failed).await?;
        Grant::from_json(&decode_lossy(&output)).map(Some)
    }

    async fn web_identity(&self, file: &str, role: &str, session: Option<&str>) -> Fallible<Grant> {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(role_query("AssumeRoleWithWebIdentity", role, session))
            .append_pair("WebIdentityToken", &read_token(file)?)
            .finish();
        let request = net::http_client(&self.facts)?.post(self.sts_url()?).body(form);
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        Grant::from_xml(&text(request, REQUEST_TIMEOUT).await?)
    }

    fn sts_url(&self) -> Result<Url> {
        let country = if self.region().starts_with("cn-") { ".cn" } else { "" };
        let usual = format!("https://sts.{}.amazonaws.com{country}/", self.region());
        Url::parse(self.endpoint("sts").unwrap_or(&usual))
            .or_error(ErrorKind::Settings, "the endpoint of STS is no URL")
    }
}

fn role_query<'a>(
    action: &'a str,
    role: &'a str,
    name: Option<&'a str>,
) -> [(&'a str, &'a str); 4] {
    let name = name.unwrap_or("trainit");
    [("Action", action), ("Version", "2011-06-15"), ("RoleArn", role), ("RoleSessionName", name)]
}

/// Read at each renewal, since the platform replaces the file.
fn read_token(file: &str) -> Fallible<String> {
    let token = read_text(file.as_ref()).reading(file);
    token
        .map(|token| token.trim().into())
        .map_err(|fault| Error { kind: ErrorKind::Settings, ..fault.into_error() }.into())
}

async fn from_container(facts: &Facts) -> Fallible<Option<Grant>> {
    let relative = facts
        .var("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
        .map(|path| format!("{CONTAINER_HOST}{path}"));
    let Some(url) = relative.as_deref().or(facts.var("AWS_CONTAINER_CREDENTIALS_FULL_URI")) else {
        return Ok(None);
    };
    let limit = instance::chosen_timeout(facts)?.unwrap_or_default().max(REQUEST_TIMEOUT);
    let client = if url.starts_with("https:") {
        net::http_client(facts)?
    } else {
        net::direct_client(limit)?
    };
    let from_file =
        facts.var("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").map(read_token).transpose()?;
    let token = from_file.as_deref().or(facts.var("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
    let request = token
        .into_iter()
        .fold(client.get(url), |request, token| request.header("authorization", token));
    Grant::from_json(&text(request, limit).await?).map(Some)
}

async fn text(request: RequestBuilder, limit: Duration) -> Fallible<String> {
    let response = request.timeout(limit).send().await.map_err(net::request_fault)?;
    let status = response.status();
    let text = response.text().await.map_err(net::request_fault)?;
    if status.is_success() {
        return Ok(text);
    }
    let message = xml::text_of(&text, "Message").unwrap_or_default();
    let cause = scrub(&format!("the credential service answered {status} {message}"));
    match status.is_server_error()
        || matches!(status.as_u16(), 408 | 429)
        || RETRYABLE_ERRORS.iter().any(|words| text.contains(words))
    {
        true => Err(Fault::Retryable(cause)),
        false => Err(Error::settings(cause).hint("check the role and its trust policy").into()),
    }
}
