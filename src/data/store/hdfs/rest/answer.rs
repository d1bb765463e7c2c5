//! Reads what WebHDFS answers.

use std::time::{Duration, SystemTime};

use reqwest::header::{DATE, WWW_AUTHENTICATE};
use reqwest::{Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::base::error::Error;
use crate::base::secret::HIDDEN;
use crate::data::fault::{Fallible, Fault, scrub};
use crate::data::net::{request_fault, status_fault};
use crate::data::store::hdfs::faults::{clock_skew, exception, kerberos_required};
use crate::data::transfer::within;

/// Hadoop 2.7 lists a folder, which may have a million entries, in one answer.
const LONGEST_ANSWER: usize = 1 << 30;
const LONGEST_ERROR: usize = 1 << 20;
/// What Kerberos allows by default.
const TOLERATED_SKEW: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
struct Failure {
    #[serde(rename = "RemoteException")]
    exception: Exception,
}

#[derive(Deserialize)]
struct Exception {
    exception: String,
    message: Option<String>,
}

async fn body(mut response: Response, longest: usize, silence: Duration) -> Fallible<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < longest
        && let Some(bytes) = within(silence, response.chunk()).await?.map_err(request_fault)?
    {
        body.extend(bytes);
    }
    Ok(body)
}

pub async fn json<T: DeserializeOwned>(response: Response, silence: Duration) -> Fallible<T> {
    let server = response.url().origin().ascii_serialization();
    let body = body(response, LONGEST_ANSWER, silence).await?;
    // The parser's own words would quote the answer, which may hold a token.
    serde_json::from_slice(&body).map_err(|error| match error.is_eof() {
        true => Fault::closed_early(),
        false => not_webhdfs(&server, "its answer cannot be read"),
    })
}

/// Why a request failed.
pub enum Refusal {
    /// HDFS itself has answered.
    ByHdfs(Fault),
    /// Another NameNode may answer.
    ByServer(Fault),
}

impl From<Refusal> for Fault {
    fn from((Refusal::ByHdfs(fault) | Refusal::ByServer(fault)): Refusal) -> Self {
        fault
    }
}

/// Passes a success or a redirect on.
pub async fn accepted(response: Response, silence: Duration) -> Result<Response, Refusal> {
    let (status, url) = (response.status(), response.url().clone());
    if status.is_success() || status == StatusCode::TEMPORARY_REDIRECT {
        return Ok(response);
    }
    let (server, headers) = (url.origin().ascii_serialization(), response.headers().clone());
    let body = body(response, LONGEST_ERROR, silence).await.map_err(Refusal::ByServer)?;
    let mut text = String::from_utf8_lossy(&body).into_owned();
    for (_, token) in url.query_pairs().filter(|(name, _)| name == "delegation" || name == "token")
    {
        text = text.replace(&*token, HIDDEN);
    }
    let mut challenges = headers.get_all(WWW_AUTHENTICATE).iter();
    let wants_kerberos = challenges.any(|it| it.as_bytes().starts_with(b"Negotiate"));
    if let Ok(Failure { exception: it }) = serde_json::from_str(&text) {
        let message = it.message.unwrap_or_default();
        let is_standby = it.exception == "StandbyException" || message.contains("StandbyException");
        return Err(match is_standby {
            true => Refusal::ByServer(Fault::Retryable(format!("{server} is on standby"))),
            false => Refusal::ByHdfs(exception(&it.exception, &message)),
        });
    }
    let date = headers.get(DATE).and_then(|it| it.to_str().ok());
    let date =
        date.and_then(|it| chrono::DateTime::parse_from_rfc2822(it).ok()).map(SystemTime::from);
    let is_far = |it: &SystemTime| it.elapsed().unwrap_or_else(|it| it.duration()) > TOLERATED_SKEW;
    let title = text.split_once("<title>").and_then(|(_, rest)| rest.split_once("</title>"));
    let said = title.map_or(status.to_string(), |(title, _)| scrub(title));
    Err(Refusal::ByServer(match (status.as_u16(), date.filter(is_far)) {
        _ if text.contains("Hadoop IPC port") => not_webhdfs(&server, "that is the RPC port"),
        (401 | 403, Some(date)) if said.contains("skew") => clock_skew(&server, date),
        (401 | 403, _) if said.contains("InvalidToken") => exception("InvalidToken", &said),
        (401, _) if wants_kerberos => kerberos_required(),
        (300..=399 | 404 | 405 | 410, _) => not_webhdfs(&server, &format!("it answers {status}")),
        (412 | 416, _) => Error::settings(format!("{server} answers {said}")).into(),
        _ => status_fault(status, format!("{server} answers {said}")),
    }))
}

fn not_webhdfs(server: &str, sign: &str) -> Fault {
    Error::settings(format!("WebHDFS is off at {server}: {sign}"))
        .hint("check the NameNode's web port (often 9870 or 50070), and dfs.webhdfs.enabled")
        .into()
}
