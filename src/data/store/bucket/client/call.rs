//! A request to a bucket, before it is signed.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use object_store::client::{HttpRequest, HttpRequestBody};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use reqwest::header::{self, HeaderName, HeaderValue};
use ring::digest::Digest;

use crate::base::error::{Context, Error, ErrorKind};
use crate::data::fault::{Fallible, shown};
use crate::data::store::sink::Outgoing;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');

pub type Headers = Vec<(String, String)>;

#[derive(Clone, Default)]
pub struct Call {
    pub(super) method: Method,
    /// Empty for the bucket itself.
    pub(super) key: String,
    query: Vec<(&'static str, String)>,
    pub(super) headers: Headers,
    pub body: Bytes,
    /// Stands for a body that is not kept in memory, but read as it is sent.
    pub body_on_disk: Option<(Arc<Outgoing>, Range<u64>)>,
    /// Of the body, if it is known already.
    pub sha256: Option<Digest>,
    /// Whether it makes an object, and so says how that is to be encrypted.
    pub creates: bool,
    pub accepts_gzip: bool,
    /// Whether its connection is not to be used again.
    pub ends_connection: bool,
    /// How many idle timeouts may pass with nothing moving.
    pub idle_timeouts: u32,
}

impl Call {
    pub fn new(method: Method, key: &str) -> Self {
        Self { method, key: key.into(), idle_timeouts: 1, ..Self::default() }
    }

    pub fn query(mut self, name: &'static str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub fn header(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub fn headers(mut self, headers: &[(String, String)]) -> Self {
        self.headers.extend_from_slice(headers);
        self
    }

    pub(super) fn length(&self) -> u64 {
        self.body_on_disk.as_ref().map_or(self.body.len() as u64, |(_, it)| it.end - it.start)
    }

    /// Whether it reads or writes an object's bytes, and so needs the customer's key for them.
    pub(super) fn touches_content(&self) -> bool {
        !self.key.is_empty() && self.method != Method::DELETE
    }
}

pub const NO_URL: &str = "the store's endpoint is no URL";

/// The call as a request for `url`, without its body and not yet signed.
pub fn unsigned(call: &Call, mut url: String, more: &[(String, String)]) -> Fallible<HttpRequest> {
    for (index, (name, value)) in call.query.iter().enumerate() {
        let separator = if index == 0 { '?' } else { '&' };
        url += &format!("{separator}{name}={}", utf8_percent_encode(value, RESERVED));
    }
    // The signers panic on what is no URL.
    let url = url::Url::parse(&url).or_error(ErrorKind::Settings, NO_URL)?;
    let mut request = HttpRequest::new(HttpRequestBody::empty());
    *request.method_mut() = call.method.clone();
    *request.uri_mut() = url.as_str().parse().or_error(ErrorKind::Settings, NO_URL)?;
    for (name, value) in call.headers.iter().chain(more) {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        let (name, value) = header.filter(|_| value.is_ascii()).ok_or_else(|| {
            Error::settings(format!("the setting for `{name}` holds a stray character"))
        })?;
        request.headers_mut().insert(name, value);
    }
    if matches!(call.method, Method::PUT | Method::POST) {
        request.headers_mut().insert(header::CONTENT_LENGTH, call.length().into());
    }
    Ok(request)
}

pub fn encode_path(key: &str) -> String {
    utf8_percent_encode(key, RESERVED_IN_PATH).to_string()
}

/// HTTP clients and proxies resolve such parts, and would ask for another key.
pub fn refuse_dots(key: &str) -> Fallible<()> {
    if !key.split('/').any(|part| matches!(part, "." | "..")) {
        return Ok(());
    }
    let cause = format!("the key {} has a `.` or `..` part", shown(key.as_ref()));
    Err(Error::settings(cause).hint("name it without such parts").into())
}
