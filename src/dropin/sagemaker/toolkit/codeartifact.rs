//! pip's index in a CodeArtifact repository.

use std::time::Duration;

use reqwest::{Client, Method, StatusCode};
use url::Url;

use super::aws::{call, regional_endpoint};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::Secret;
use crate::data::aws;
use crate::os::host::Facts;

const VARIABLE: &str = "CA_REPOSITORY_ARN";
const ARN_FORM: &str = "arn:PARTITION:codeartifact:REGION:ACCOUNT:repository/DOMAIN/REPOSITORY";
const SERVICE: &str = "codeartifact";
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The pause before each retry. Every host of a job calls at once, and may be throttled.
const PAUSES_IN_SECONDS: [u64; 4] = [1, 2, 4, 8];

/// The index's URL with its password in it, if the job names a repository.
pub async fn index_url(facts: &Facts) -> Result<Option<Secret>> {
    let Some(arn) = facts.var(VARIABLE) else { return Ok(None) };
    let parts: Vec<_> = arn.trim().split([':', '/']).collect();
    // The region becomes part of the host name that receives the job's signature.
    let is_label = |region: &str| region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let [region, account, domain, name] = match parts[..] {
        ["arn", _, SERVICE, region, account, "repository", domain, name]
            if is_label(region) && !parts.contains(&"") =>
        {
            [region, account, domain, name].map(String::from)
        }
        _ => return Err(Error::settings(format!("{VARIABLE} is not of the form {ARN_FORM}"))),
    };
    let index = call(facts, async move |credentials, client| {
        Api { region, account, domain, credentials, client }.index_url(&name).await
    });
    let doing = format!("cannot use the CodeArtifact repository in {VARIABLE}");
    index.await.map(Some).map_err(|error| error.context(doing))
}

struct Api {
    region: String,
    account: String,
    domain: String,
    credentials: aws::Credentials,
    client: Client,
}

impl Api {
    async fn index_url(&self, repository: &str) -> Result<Secret> {
        let token =
            self.ask(Method::POST, "authorization-token", &[], "authorizationToken").await?;
        let query = [("repository", repository), ("format", "pypi")];
        let endpoint =
            self.ask(Method::GET, "repository/endpoint", &query, "repositoryEndpoint").await?;
        let index = format!("{}/simple/", endpoint.trim_end_matches('/'));
        let mut index = Url::parse(&index).or_infrastructure("its endpoint is no URL")?;
        let login = index.set_username("aws").and_then(|()| index.set_password(Some(&token)));
        login.map_err(|()| Error::infrastructure("its endpoint has no host"))?;
        Ok(Secret::new(index))
    }

    /// One field of the answer to a call.
    async fn ask(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        field: &str,
    ) -> Result<String> {
        let Self { region, account, domain, .. } = self;
        let server = self.credentials.endpoint(SERVICE).map(String::from);
        let server = server.unwrap_or_else(|| regional_endpoint(SERVICE, region));
        let query = [&[("domain", domain.as_str()), ("domain-owner", account)], query].concat();
        let url = format!("{}/v1/{path}", server.trim_end_matches('/'));
        let url = Url::parse_with_params(&url, query).or_error(ErrorKind::Settings, &server)?;
        let mut pauses = PAUSES_IN_SECONDS.into_iter();
        loop {
            let answer = self.send(method.clone(), url.clone(), field);
            let timed_out = |_| Err(Error::infrastructure(format!("{server} did not answer")));
            let answer = tokio::time::timeout(CALL_TIMEOUT, answer).await.unwrap_or_else(timed_out);
            match (answer, pauses.next()) {
                (Err(error), Some(pause)) if error.kind == ErrorKind::Infrastructure => {
                    tracing::warn!("CodeArtifact: {}; trying again", error.message);
                    tokio::time::sleep(Duration::from_secs(pause)).await;
                }
                (result, _) => return result,
            }
        }
    }

    async fn send(&self, method: Method, url: Url, field: &str) -> Result<String> {
        let path = url.path().to_owned();
        let mut request = reqwest::Request::new(method, url);
        self.credentials.sign(&mut request, SERVICE, &self.region).await?;
        let response = self.client.execute(request).await.or_infrastructure(&path)?;
        let status = response.status();
        let body = response.bytes().await.or_infrastructure(&path)?;
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        if let Some(value) = body[field].as_str().filter(|_| status.is_success()) {
            return Ok(value.to_owned());
        }
        let why = body["message"].as_str().or(body["Message"].as_str());
        let message = format!("{path} answered {status}: {}", why.unwrap_or("no reason is given"));
        if status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS {
            return Err(Error::settings(message).hint(
                "the job's role needs codeartifact:GetAuthorizationToken, GetRepositoryEndpoint \
                 and ReadFromRepository, and sts:GetServiceBearerToken",
            ));
        }
        Err(Error::infrastructure(message))
    }
}
