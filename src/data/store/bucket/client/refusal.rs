//! What a bucket says when it refuses a request, and whether to try again.

use reqwest::header::HeaderMap;
use reqwest::{Response, StatusCode};

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, scrub};
use crate::data::net::{self, header_text};
use crate::data::xml;

/// Our own code, for the denial of a request that went without credentials.
pub const NOT_PUBLIC: &str = "NotPublic";
/// These are worth a retry, whichever status they come with.
const RETRYABLE_CODES: [&str; 11] = [
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "Md5Mismatch",
    "OperationAborted",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "XAmzContentSHA256Mismatch",
];

/// The outer error is for a request that got no answer.
pub type Answer<T = Response> = Fallible<Result<T, Refusal>>;

/// An answer that is no success.
pub struct Refusal {
    pub status: StatusCode,
    pub code: String,
    /// The status, the code and the message, but not the rest, which may echo credentials.
    pub(super) summary: String,
    /// The bucket's region, where S3 names it.
    pub(super) region: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, headers: &HeaderMap, body: &str) -> Self {
        let header = |name| header_text(headers, name).map(String::from);
        let code = xml::text_of(body, "Code").or(header("x-ms-error-code"));
        let summary = match &code {
            Some(code) => {
                let message = xml::text_of(body, "Message").unwrap_or_default();
                scrub(&format!("{} {code}: {message}", status.as_u16()))
            }
            None => status.to_string(),
        };
        let region = header("x-amz-bucket-region").or_else(|| xml::text_of(body, "Region"));
        Self { status, code: code.unwrap_or_default(), summary, region }
    }

    /// An error in the body of an answer that began as a success.
    pub fn in_body(body: &str) -> Option<Self> {
        xml::opens(body, "Error").then(|| Self::new(StatusCode::OK, &HeaderMap::new(), body))
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
    }
}

impl From<Refusal> for Fault {
    fn from(Refusal { status, code, summary, .. }: Refusal) -> Self {
        match code.as_str() {
            code if RETRYABLE_CODES.contains(&code) => Self::Retryable(summary),
            NOT_PUBLIC => crate::data::aws::no_credentials().context(summary).into(),
            "InvalidObjectState" | "BlobArchived" => {
                Error::settings(summary).hint("restore it from the archive tier first").into()
            }
            _ => net::status_fault(status, summary),
        }
    }
}
