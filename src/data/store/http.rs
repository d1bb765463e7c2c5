//! One file behind an HTTP or HTTPS link.

use std::ops::Range;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use reqwest::header::{self, HeaderName};
use reqwest::{Client, Response, StatusCode};
use url::Url;

use super::{Body, Listing, Object, Store};
use crate::data::archive::names;
use crate::data::fault::{Attempt, Fault};
use crate::data::folders::Time;
use crate::data::limits::Limits;
use crate::data::net;
use crate::data::progress::Progress;
use crate::data::transfer::within;
use crate::host::Facts;

pub struct Http {
    client: Client,
    url: Url,
    limits: Limits,
    /// A server without ranges answers the first question with the whole file.
    first_answer: Mutex<Option<Response>>,
}

impl Http {
    pub fn new(url: &Url, facts: &Facts, limits: Limits) -> Attempt<Self> {
        Ok(Self {
            client: net::http_client(facts)?,
            url: url.clone(),
            limits,
            first_answer: Mutex::default(),
        })
    }

    async fn get(&self, range: Option<Range<u64>>) -> Attempt<Response> {
        let mut request =
            self.client.get(self.url.clone()).header(header::ACCEPT_ENCODING, "identity");
        if let Some(range) = range {
            request =
                request.header(header::RANGE, format!("bytes={}-{}", range.start, range.end - 1));
        }
        within(self.limits.idle_timeout, request.send()).await?.map_err(net::request_fault)
    }

    fn name(&self) -> PathBuf {
        let last = self.url.path().rsplit('/').next().unwrap_or_default();
        let name = percent_decode_str(last).decode_utf8_lossy().replace(['/', '\0'], "_");
        let name = Some(PathBuf::from(name))
            .filter(|name| names::is_plain(name) && !names::is_bookkeeping(name));
        name.unwrap_or_else(|| "download".into())
    }
}

#[async_trait]
impl Store for Http {
    /// Asks for the first byte, because a signed link is good for GET alone.
    async fn list(&self) -> Attempt<Listing> {
        let mut response = self.get(Some(0..1)).await?;
        let ranged = content_range(&response).is_some() && version(&response).is_some();
        if !ranged
            && matches!(
                response.status(),
                StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE
            )
        {
            response = self.get(None).await?;
        }
        let response = successful(response)?;
        let modified = text(&response, header::LAST_MODIFIED);
        let modified = modified.and_then(|date| chrono::DateTime::parse_from_rfc2822(date).ok());
        let object = Object {
            name: self.name(),
            size: size(&response),
            version: version(&response),
            ranged,
            time: modified.map(|date| Time::from_millis(date.timestamp_millis())),
            ..Object::default()
        };
        if !ranged {
            *self.first_answer.lock() = Some(response);
        }
        Ok(Listing::One(object))
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Attempt<Body> {
        let first_answer = self.first_answer.lock().take();
        let response = match first_answer {
            Some(response) => response,
            None => successful(self.get(object.ranged.then_some(range.clone())).await?)?,
        };
        let other_size =
            size(&response).zip(object.size).is_some_and(|(now, listed)| now != listed);
        if version(&response) != object.version || other_size {
            return Err(Fault::Changed);
        }
        // Any server may answer a request for a range with the whole.
        let start = content_range(&response).map_or(0, |(start, _)| start);
        let wanted = if object.ranged { range } else { 0..u64::MAX };
        if start > wanted.start {
            return Err(Fault::Passing("the server sent another range than was asked for".into()));
        }
        let body = response.bytes_stream().map_err(net::request_fault);
        Ok(body
            .scan(start, move |offset, bytes| {
                let at = *offset;
                *offset += bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
                let cut = |bytes: bytes::Bytes| {
                    let index =
                        |edge: u64| edge.saturating_sub(at).min(bytes.len() as u64) as usize;
                    bytes.slice(index(wanted.start)..index(wanted.end))
                };
                std::future::ready((at < wanted.end).then(|| bytes.map(cut)))
            })
            .boxed())
    }

    async fn put(&self, _file: &Path, _name: &Path, _progress: &Progress) -> Attempt<()> {
        Err(super::read_only().into())
    }
}

fn successful(response: Response) -> Attempt<Response> {
    match response.status() {
        StatusCode::OK
        | StatusCode::NON_AUTHORITATIVE_INFORMATION
        | StatusCode::PARTIAL_CONTENT => Ok(response),
        status => Err(net::status_fault(status, format!("the server answered {status}"))),
    }
}

fn text(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

fn version(response: &Response) -> Option<String> {
    let tag = text(response, header::ETAG).map(|tag| tag.trim_start_matches("W/"));
    tag.or(text(response, header::LAST_MODIFIED)).map(Into::into)
}

/// The start of a partial answer, and the size of the whole.
fn content_range(response: &Response) -> Option<(u64, u64)> {
    let range = text(response, header::CONTENT_RANGE)
        .filter(|_| response.status() == StatusCode::PARTIAL_CONTENT)?;
    let (range, size) = range.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.trim().parse().ok()?, size.trim().parse().ok()?))
}

fn size(response: &Response) -> Option<u64> {
    match response.status() {
        StatusCode::PARTIAL_CONTENT => content_range(response).map(|(_, size)| size),
        _ => response.content_length(),
    }
}
