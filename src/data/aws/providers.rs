//! The sources of credentials, in the order of the AWS tools.

use std::time::Duration;

use reqwest::{Method, Request, RequestBuilder};
use serde::Deserialize;
use url::Url;

use super::instance::{self, Found, Look};
use super::{AwsCredential, Credentials, Grant};
use crate::base::error::{Context, Error, ErrorKind};
use crate::data::fault::{Fallible, Fault, OnDisk, scrub};
use crate::data::transfer::child::{self, Child};
use crate::data::{net, xml};
use crate::os::host::{Facts, decode_lossy, read_text};

const CONTAINER_HOST: &str = "http://169.254.170.2";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const PROCESS_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_ROLE_CHAIN: u32 = 8;
/// STS and the container's agent report these with a status of 400.
const HICCUPS: [&str; 7] = [
    "IDPCommunicationError",
    "Throttl",
    "RequestLimitExceeded",
    "TooManyRequests",
    "RequestTimeout",
    "Rate exceeded",
    // The issuer's keys could not be fetched, which STS calls an invalid token.
    "retrieve verification key",
];

pub async fn find(chain: &Credentials, look: Look) -> Fallible<Found> {
    match configured(chain).await? {
        Some(grant) => Ok(Found::Keys(grant)),
        None => instance::find(&chain.facts, look).await,
    }
}

async fn configured(chain: &Credentials) -> Fallible<Option<Grant>> {
    let facts = &chain.facts;
    if let Some(grant) = from_variables(facts)? {
        return Ok(Some(grant));
    }
    if let (Some(file), Some(role)) =
        (facts.var("AWS_WEB_IDENTITY_TOKEN_FILE"), facts.var("AWS_ROLE_ARN"))
    {
        return web_identity(chain, file, role, facts.var("AWS_ROLE_SESSION_NAME")).await.map(Some);
    }
    if let Some(grant) = from_profile(chain, chain.profiles.chosen(), 0).await? {
        return Ok(Some(grant));
    }
    from_container(facts).await
}

fn keys(id: Option<&str>, secret: Option<&str>, token: Option<&str>) -> Fallible<Option<Grant>> {
    let (id, secret) = match (id, secret) {
        (None, None) => return Ok(None),
        (Some(id), Some(secret)) => (id.trim(), secret.trim()),
        _ => {
            return Err(Error::settings("only one of the access key's id and its secret is set")
                .hint("set both")
                .into());
        }
    };
    let token = token.map(str::trim).filter(|token| !token.is_empty());
    // They go into headers.
    if !id.bytes().chain(token.unwrap_or_default().bytes()).all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::settings(
            "the access key's id or the session token holds a stray character",
        )
        .into());
    }
    Ok(Some((
        AwsCredential {
            key_id: id.into(),
            secret_key: secret.into(),
            token: token.map(Into::into),
        },
        None,
    )))
}

fn from_variables(facts: &Facts) -> Fallible<Option<Grant>> {
    keys(
        facts.var("AWS_ACCESS_KEY_ID"),
        facts.var("AWS_SECRET_ACCESS_KEY"),
        facts.var("AWS_SESSION_TOKEN"),
    )
}

async fn from_profile(chain: &Credentials, name: &str, depth: u32) -> Fallible<Option<Grant>> {
    let (facts, get) = (&chain.facts, |key| chain.profiles.get(name, key));
    let own_keys =
        || keys(get("aws_access_key_id"), get("aws_secret_access_key"), get("aws_session_token"));
    let broken =
        |why: &str| Fault::from(Error::settings(format!("the AWS profile `{name}` {why}")));
    if let Some(role) = get("role_arn") {
        if let Some(file) = get("web_identity_token_file") {
            return web_identity(chain, file, role, get("role_session_name")).await.map(Some);
        }
        let source = match (get("source_profile"), get("credential_source")) {
            _ if depth > LONGEST_ROLE_CHAIN => return Err(broken("is part of a loop")),
            (Some(source), _) if source == name => own_keys()?,
            (Some(source), _) => Box::pin(from_profile(chain, source, depth + 1)).await?,
            (_, Some("Environment")) => from_variables(facts)?,
            (_, Some("EcsContainer")) => from_container(facts).await?,
            (_, Some("Ec2InstanceMetadata")) => match instance::find(facts, Look::Patient).await? {
                Found::Keys(grant) => Some(grant),
                Found::Nothing(_) | Found::Doubt => None,
            },
            _ => None,
        };
        let (source, _) =
            source.ok_or_else(|| broken("has no credentials to assume its role with"))?;
        let mut url = sts_url(chain)?;
        url.query_pairs_mut().extend_pairs(role_parameters(
            "AssumeRole",
            role,
            get("role_session_name"),
        ));
        url.query_pairs_mut().extend_pairs(get("external_id").map(|id| ("ExternalId", id)));
        let mut request = Request::new(Method::GET, url);
        super::sign(&mut request, &source, "sts", chain.region())?;
        return from_xml(
            &text(RequestBuilder::from_parts(net::http_client(facts)?, request), REQUEST_TIMEOUT)
                .await?,
        )
        .map(Some);
    }
    if let Some(grant) = own_keys()? {
        return Ok(Some(grant));
    }
    let argv = match get("credential_process") {
        Some(line) => shlex::split(line).unwrap_or_default(),
        // Only the AWS CLI knows how to use its login.
        None if get("sso_session").or(get("sso_start_url")).is_some() => {
            ["aws", "configure", "export-credentials", "--format", "process", "--profile", name]
                .map(Into::into)
                .into()
        }
        None => return Ok(None),
    };
    let (program, args) =
        argv.split_first().ok_or_else(|| broken("has a credential_process that is no command"))?;
    let mut command = child::command(program, facts);
    command.args(args);
    let child = Child::spawn(command, PROCESS_TIMEOUT)?;
    let output = child
        .output(|stderr| broken(&format!("ran {program}, which failed: {}", scrub(stderr))))
        .await?;
    from_json(&decode_lossy(&output)).map(Some)
}

fn sts_url(chain: &Credentials) -> Fallible<Url> {
    let region = chain.region();
    let usual = format!(
        "https://sts.{region}.amazonaws.com{}/",
        if region.starts_with("cn-") { ".cn" } else { "" }
    );
    Ok(Url::parse(chain.endpoint("sts").unwrap_or(&usual))
        .or_error(ErrorKind::Settings, "the endpoint of STS is no URL")?)
}

fn role_parameters<'a>(
    action: &'a str,
    role: &'a str,
    session: Option<&'a str>,
) -> [(&'a str, &'a str); 4] {
    [
        ("Action", action),
        ("Version", "2011-06-15"),
        ("RoleArn", role),
        ("RoleSessionName", session.unwrap_or("trainit")),
    ]
}

async fn web_identity(
    chain: &Credentials,
    file: &str,
    role: &str,
    session: Option<&str>,
) -> Fallible<Grant> {
    let token = read_token(file)?;
    let form = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(role_parameters("AssumeRoleWithWebIdentity", role, session))
        .append_pair("WebIdentityToken", &token)
        .finish();
    let request = net::http_client(&chain.facts)?.post(sts_url(chain)?);
    from_xml(
        &text(
            request.header("content-type", "application/x-www-form-urlencoded").body(form),
            REQUEST_TIMEOUT,
        )
        .await?,
    )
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
    from_json(&text(request, limit).await?).map(Some)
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
        || HICCUPS.iter().any(|words| text.contains(words))
    {
        true => Err(Fault::Retryable(cause)),
        false => Err(Error::settings(cause).hint("check the role and its trust policy").into()),
    }
}

fn from_xml(answer: &str) -> Fallible<Grant> {
    let [id, secret, token, expiry] =
        ["AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"]
            .map(|name| xml::text_of(answer, name));
    expiring(keys(id.as_deref(), secret.as_deref(), token.as_deref())?, expiry.as_deref())
}

pub fn from_json(json: &str) -> Fallible<Grant> {
    #[derive(Deserialize, Default)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        access_key_id: Option<String>,
        secret_access_key: Option<String>,
        #[serde(alias = "SessionToken")]
        token: Option<String>,
        expiration: Option<String>,
    }
    // The parser's message could quote a secret.
    let answer: Answer = serde_json::from_str(json).unwrap_or_default();
    let keys = keys(
        answer.access_key_id.as_deref(),
        answer.secret_access_key.as_deref(),
        answer.token.as_deref(),
    )?;
    expiring(keys, answer.expiration.as_deref())
}

fn expiring(keys: Option<Grant>, expiry: Option<&str>) -> Fallible<Grant> {
    let (credential, _) =
        keys.ok_or_else(|| Error::settings("the credential source's answer holds no keys"))?;
    Ok((
        credential,
        expiry.and_then(|time| chrono::DateTime::parse_from_rfc3339(time).ok()).map(Into::into),
    ))
}
