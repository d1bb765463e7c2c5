//! What the hub means when it refuses a request.

use std::time::Duration;

use reqwest::{Response, StatusCode};

use crate::base::error::Error;
use crate::data::fault::{Fault, scrub};
use crate::data::net::{self, header_text};

const INVALID_TOKEN: &str = "Invalid credentials";

fn code(answer: &Response) -> &str {
    header_text(answer.headers(), "x-error-code").unwrap_or_default()
}

/// Whether the repository and the revision are there, but not the path. A mirror may give no code.
pub fn lacks_entry(answer: &Response) -> bool {
    answer.status() == StatusCode::NOT_FOUND && matches!(code(answer), "EntryNotFound" | "")
}

pub fn of_hub(answer: &Response, has_token: bool) -> Fault {
    let said = header_text(answer.headers(), "x-error-message").unwrap_or_default();
    let (status, code) = (answer.status(), code(answer));
    let summary = scrub(&format!("the hub answered {status} {said}"));
    let error = match (code, status.as_u16()) {
        ("GatedRepo", _) => Error::settings("the repository is gated").hint(match has_token {
            true => {
                "accept its terms on the hub as the token's owner, and wait for any approval; \
                     a fine-grained token needs the permission for gated repositories"
            }
            false => "accept its terms on the hub, and set HF_TOKEN",
        }),
        ("RevisionNotFound", _) => Error::data("the repository has no such revision")
            .hint("check the branch, tag or commit; write a slash in its name as %2F"),
        ("EntryNotFound", _) => {
            Error::data("the repository has no such file").hint("check the path")
        }
        ("EgressLimitReached", _) => {
            Error::settings(summary).hint("check the limits of the account on the hub")
        }
        (_, 401) if said.starts_with(INVALID_TOKEN) => Error::settings("the hub refused the token")
            .hint("it may have expired or been revoked: put a valid one in HF_TOKEN"),
        // The hub does not tell strangers which private repositories exist.
        ("RepoNotFound", _) | ("", 401) => {
            let remedy = if has_token { "let the token read it" } else { "set HF_TOKEN" };
            Error::data("the hub has no such repository, or it is private").hint(format!(
                "check the name, which starts with hf://datasets/ for a data set; \
                 if it is private, {remedy}"
            ))
        }
        (_, 404) => Error::data(summary).hint("check the repository, the revision and HF_ENDPOINT"),
        (_, 403) => Error::settings(summary).hint("check the token's permissions"),
        _ => return net::status_fault(status, summary),
    };
    error.into()
}

/// For a link that the hub has only just given.
pub fn of_cdn(answer: &Response) -> Fault {
    let (host, status) = (answer.url().host_str().unwrap_or_default(), answer.status());
    let cause = format!("the hub keeps it at {host}, which answered {status}");
    match net::status_fault(status, cause.clone()) {
        Fault::Fatal(_) => {
            Error::settings(cause).hint("check that the proxy or firewall allows that host").into()
        }
        fault => fault,
    }
}

/// How long a rate limit lasts, if the answer is one and says so.
pub fn asked_pause(answer: &Response) -> Option<Duration> {
    let header = |name| header_text(answer.headers(), name);
    // Such as `"api";r=0;t=55`. Every answer has it, so only a limit that is used up counts.
    let limits = header("ratelimit").unwrap_or_default().replace(' ', "");
    let used_up = limits.split(',').find(|limit| limit.split(';').any(|part| part == "r=0"));
    let reset = used_up.and_then(|limit| limit.split(';').find_map(|it| it.strip_prefix("t=")));
    let seconds: u32 = reset.or(header("retry-after"))?.trim().parse().ok()?;
    let is_limit = answer.status() == StatusCode::TOO_MANY_REQUESTS;
    // The seconds may have been rounded down.
    is_limit.then(|| Duration::from_secs(u64::from(seconds) + 1))
}
