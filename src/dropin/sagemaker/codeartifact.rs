//! pip's index in a CodeArtifact repository.

use std::time::Duration;

use reqwest::{Client, Method, StatusCode};
use url::Url;

use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::Secret;
use crate::data::{self, aws};
use crate::os::host::Facts;

const VARIABLE: &str = "CA_REPOSITORY_ARN";
const SERVICE: &str = "codeartifact";
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The pause before each retry. Every host of a job calls at once, and may be throttled.
const PAUSES_IN_SECONDS: [u64; 4] = [1, 2, 4, 8];

/// The index's URL with its password in it, if the job names a repository.
pub async fn index_url(facts: &Facts) -> Result<Option<Secret>> {
    let Some(arn) = facts.var(VARIABLE) else { return Ok(None) };
    let repository = Repository::parse(arn.trim()).ok_or_else(|| {
        Error::settings(format!(
            "{VARIABLE} is not of the form \
             arn:PARTITION:codeartifact:REGION:ACCOUNT:repository/DOMAIN/REPOSITORY"
        ))
    })?;
    let index = async {
        let (credentials, client) = (aws::Credentials::new(facts)?, data::http_client(facts)?);
        Api { repository, credentials, client }.index_url().await
    };
    let doing = format!("cannot use the CodeArtifact repository in {VARIABLE}");
    index.await.map(Some).map_err(|error| error.context(doing))
}

/// The public address of an AWS service.
pub fn regional_endpoint(service: &str, region: &str) -> String {
    let partitions = [
        ("cn-", "amazonaws.com.cn"),
        ("eusc-", "amazonaws.eu"),
        ("us-iso-", "c2s.ic.gov"),
        ("us-isob-", "sc2s.sgov.gov"),
        ("eu-isoe-", "cloud.adc-e.uk"),
        ("us-isof-", "csp.hci.ic.gov"),
    ];
    let partition = partitions.into_iter().find(|(prefix, _)| region.starts_with(prefix));
    let domain = partition.map_or("amazonaws.com", |(_, domain)| domain);
    format!("https://{service}.{region}.{domain}")
}

struct Repository<'a> {
    region: &'a str,
    account: &'a str,
    domain: &'a str,
    name: &'a str,
}

impl<'a> Repository<'a> {
    fn parse(arn: &'a str) -> Option<Self> {
        let parts: Vec<_> = arn.split([':', '/']).collect();
        let ["arn", _, SERVICE, region, account, "repository", domain, name] = parts[..] else {
            return None;
        };
        // The region becomes part of the host name that receives the job's signature.
        let is_label = region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        (is_label && !parts.contains(&"")).then_some(Self { region, account, domain, name })
    }
}

struct Api<'a> {
    repository: Repository<'a>,
    credentials: aws::Credentials,
    client: Client,
}

impl Api<'_> {
    async fn index_url(&self) -> Result<Secret> {
        let token =
            self.ask(Method::POST, "authorization-token", &[], "authorizationToken").await?;
        let query = [("repository", self.repository.name), ("format", "pypi")];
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
        let Repository { region, account, domain, .. } = self.repository;
        let server = self.credentials.endpoint(SERVICE).map(String::from);
        let server = server.unwrap_or_else(|| regional_endpoint(SERVICE, region));
        let query = [&[("domain", domain), ("domain-owner", account)], query].concat();
        let url = format!("{}/v1/{path}", server.trim_end_matches('/'));
        let url = Url::parse_with_params(&url, query).or_error(ErrorKind::Settings, &server)?;
        let mut pauses = PAUSES_IN_SECONDS.into_iter();
        loop {
            let answer = self.call(method.clone(), url.clone(), field);
            let timed_out = |_| Err(Error::infrastructure(format!("{server} did not answer")));
            match (
                tokio::time::timeout(CALL_TIMEOUT, answer).await.unwrap_or_else(timed_out),
                pauses.next(),
            ) {
                (Err(error), Some(pause)) if error.kind == ErrorKind::Infrastructure => {
                    tracing::warn!("CodeArtifact: {}; trying again", error.message);
                    tokio::time::sleep(Duration::from_secs(pause)).await;
                }
                (result, _) => return result,
            }
        }
    }

    async fn call(&self, method: Method, url: Url, field: &str) -> Result<String> {
        let path = url.path().to_owned();
        let mut request = reqwest::Request::new(method, url);
        self.credentials.sign(&mut request, SERVICE, self.repository.region).await?;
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
