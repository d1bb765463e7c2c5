//! The role of an EC2 instance, from its metadata service.
//!
//! Off EC2 nothing answers, and a public bucket should not wait for that. On EC2 a late answer must
//! not be taken for none. So the first search is quick. If it is unsure, a thorough one follows as
//! soon as credentials turn out to be needed.

use std::time::Duration;

use futures::future::{Either, select};
use reqwest::{Client, RequestBuilder, StatusCode};

use super::grant::Grant;
use crate::base::error::{Error, Result};
use crate::data::fault::{Fallible, Fault};
use crate::data::net;
use crate::os::host::Facts;

const HOST: &str = "http://169.254.169.254";
const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
const TIMEOUT: &str = "AWS_METADATA_SERVICE_TIMEOUT";
const ATTEMPTS: &str = "AWS_METADATA_SERVICE_NUM_ATTEMPTS";
const FIRST_TIMEOUT: Duration = Duration::from_secs(1);
/// For a service that took the connection, and is only slow.
const QUICK_TIMEOUT: Duration = Duration::from_secs(3);
const THOROUGH_TIMEOUT: Duration = Duration::from_secs(10);
const THOROUGH_ATTEMPTS: u32 = 2;
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Search {
    Quick,
    Thorough,
}

pub enum Found {
    Keys(Grant),
    /// With what the user should know, if anything.
    Nothing(Option<&'static str>),
    /// A thorough search might find keys.
    Unsure,
}

enum Reply {
    Text(String),
    Refused(StatusCode),
    Busy(Fault),
    /// It took the connection, and no answer came.
    Silent,
    Unreachable,
}

struct Service<'a> {
    client: Client,
    host: &'a str,
    /// How long to wait before anything shows that a service is there, and after.
    first_timeout: Duration,
    timeout: Duration,
    /// Once it has answered.
    last_timeout: Duration,
}

pub async fn find(facts: &Facts, search: Search) -> Fallible<Found> {
    if facts.var("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
        return Ok(Found::Nothing(None));
    }
    let chosen = chosen_timeout(facts)?;
    let (timeout, attempts) = match search {
        Search::Quick => (QUICK_TIMEOUT, 1),
        Search::Thorough => (THOROUGH_TIMEOUT, THOROUGH_ATTEMPTS),
    };
    let attempts = setting(facts, ATTEMPTS, |it| it.parse().ok())?.unwrap_or(attempts).max(1);
    let first_timeout = chosen.unwrap_or(FIRST_TIMEOUT);
    let service = Service {
        // Less than the request's own limit, so that the two failures can be told apart.
        client: net::direct_client(first_timeout.mul_f32(0.9))?,
        host: facts.var("AWS_EC2_METADATA_SERVICE_ENDPOINT").unwrap_or(HOST).trim_end_matches('/'),
        first_timeout,
        timeout: chosen.unwrap_or(timeout),
        last_timeout: chosen.unwrap_or(THOROUGH_TIMEOUT),
    };
    let mut left = attempts;
    loop {
        left -= 1;
        match service.ask(search).await {
            Ok(Found::Unsure) | Err(Fault::Retryable(_)) if left > 0 => {
                tokio::time::sleep(PAUSE).await
            }
            Ok(Found::Unsure) if search == Search::Thorough => return Ok(Found::Nothing(None)),
            found => return found,
        }
    }
}

pub fn chosen_timeout(facts: &Facts) -> Result<Option<Duration>> {
    let seconds = |text: &str| Duration::try_from_secs_f32(text.parse().ok()?).ok();
    setting(facts, TIMEOUT, |text| {
        seconds(text).filter(|it| !it.is_zero() && it.as_secs() < 1 << 20)
    })
}

fn setting<T>(facts: &Facts, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let parsed = |text: &str| {
        parse(text.trim()).ok_or_else(|| {
            Error::settings(format!("{name} is `{text}`")).hint("give a number, such as 5")
        })
    };
    facts.var(name).map(parsed).transpose()
}

impl Service<'_> {
    async fn ask(&self, search: Search) -> Fallible<Found> {
        let token = match self.token(self.first_timeout).await {
            // The token cannot reach a container that is one hop too far. The older protocol may.
            Reply::Silent => {
                let asking = (self.token(self.timeout), self.get("", None, self.timeout));
                let (token, role) = (std::pin::pin!(asking.0), std::pin::pin!(asking.1));
                let (token, role) = match select(token, role).await {
                    Either::Left((token @ Reply::Text(_), _)) => (token, Reply::Silent),
                    Either::Left((token, role)) => (token, role.await),
                    Either::Right((role @ Reply::Text(_), _)) => (Reply::Silent, role),
                    Either::Right((role, token)) => (token.await, role),
                };
                match (token, role) {
                    (_, role @ (Reply::Text(_) | Reply::Refused(StatusCode::NOT_FOUND))) => {
                        return self.keys(role, None).await;
                    }
                    (Reply::Silent, _) if search == Search::Quick => return Ok(Found::Unsure),
                    (Reply::Silent, Reply::Refused(StatusCode::UNAUTHORIZED)) => {
                        return Ok(Found::Nothing(Some(
                            "the metadata service's token does not arrive (in a container, the \
                             instance needs a hop limit of 2)",
                        )));
                    }
                    (token, _) => token,
                }
            }
            token => token,
        };
        match token {
            Reply::Text(token) => {
                let role = self.get("", Some(&token), self.last_timeout).await;
                self.keys(role, Some(&token)).await
            }
            Reply::Unreachable => Ok(Found::Unsure),
            Reply::Silent => Err(silent()),
            // Only the older protocol may be there, or the token alone may be throttled.
            token => match (token, self.get("", None, self.timeout).await) {
                (Reply::Busy(fault), role) if !matches!(role, Reply::Text(_)) => Err(fault),
                (_, role) => self.keys(role, None).await,
            },
        }
    }

    async fn keys(&self, role: Reply, token: Option<&str>) -> Fallible<Found> {
        let role = match role {
            Reply::Text(roles) => roles.lines().next().unwrap_or_default().trim().to_owned(),
            Reply::Refused(StatusCode::UNAUTHORIZED) if token.is_some() => return Err(silent()),
            Reply::Refused(_) => String::new(),
            Reply::Busy(fault) => return Err(fault),
            Reply::Silent | Reply::Unreachable => return Err(silent()),
        };
        // Another kind of server may answer every request with a page.
        if role.is_empty() || role.contains(['<', '{', ' ']) {
            return Ok(Found::Nothing(None));
        }
        match self.get(&role, token, self.last_timeout).await {
            Reply::Text(json) => Grant::from_json(&json).map(Found::Keys),
            Reply::Busy(fault) => Err(fault),
            Reply::Refused(status) if status != StatusCode::UNAUTHORIZED => {
                let cause = format!("the metadata service answered {status} for the role `{role}`");
                Err(Error::settings(cause).hint("check the role and its trust policy").into())
            }
            _ => Err(silent()),
        }
    }

    async fn token(&self, limit: Duration) -> Reply {
        let request = self.client.put(format!("{}/latest/api/token", self.host));
        reply(request.header("x-aws-ec2-metadata-token-ttl-seconds", "600"), limit).await
    }

    async fn get(&self, role: &str, token: Option<&str>, limit: Duration) -> Reply {
        let mut request = self.client.get(format!("{}{ROLES}{role}", self.host));
        if let Some(token) = token {
            request = request.header("x-aws-ec2-metadata-token", token.trim());
        }
        reply(request, limit).await
    }
}

async fn reply(request: RequestBuilder, limit: Duration) -> Reply {
    let response = match request.timeout(limit).send().await {
        Ok(response) => response,
        Err(error) if error.is_connect() || error.is_builder() => return Reply::Unreachable,
        Err(_) => return Reply::Silent,
    };
    let status = response.status();
    let from_mesh = response.headers().get("server").is_some_and(|name| name == "envoy");
    match status.as_u16() {
        200..300 => response.text().await.map_or(Reply::Silent, Reply::Text),
        // A proxy's way to say that nothing is there.
        502 | 504 => Reply::Unreachable,
        503 if from_mesh => Reply::Unreachable,
        408 | 429 | 500.. => {
            Reply::Busy(Fault::Retryable(format!("the metadata service answered {status}")))
        }
        _ => Reply::Refused(status),
    }
}

fn silent() -> Fault {
    Fault::Retryable("the metadata service does not answer".into())
}
