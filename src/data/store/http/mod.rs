//! One file behind an HTTP or HTTPS link.

mod link_name;
mod web_page;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use reqwest::header::{self, HeaderMap, HeaderName};
use reqwest::{Client, StatusCode};
use url::Url;

use self::web_page::is_stray_page;
use super::object::{Listing, Object};
use super::reading::{Body, Store, cut};
use super::sink::Sink;
use super::url::{ENCODE_PASSWORD, StoreUrl, read_only};
use crate::base::error::Error;
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::folders::Time;
use crate::data::format::encoding::{self, Decoder};
use crate::data::format::sniff::{Format, Sniffer};
use crate::data::net;
use crate::data::request::{Request, Unpack};
use crate::data::transfer::{Limits, Session, within};

/// Enough of the first bytes to tell a page from data.
const HEAD: usize = 2048;
/// Encodings that are neither asked for nor undone, and the ending of a file that is meant so.
const OTHER_ENCODINGS: [(&str, &str); 4] =
    [("br", "br"), ("zstd", "zst"), ("deflate", "zz"), ("compress", "Z")];

struct Http {
    client: Client,
    url: Url,
    limits: Limits,
    unpacks: bool,
    /// A digest vouches for the content, whatever it looks like.
    has_digest: bool,
    encoded: AtomicBool,
    /// What the server called the listed version.
    tag: Mutex<Option<String>>,
    /// A server without ranges answers the first question with the whole file.
    first_answer: Mutex<Option<Answer>>,
}

struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    /// Where the redirects ended.
    url: Url,
    length: Option<u64>,
    body: Body,
}

pub fn parse(text: &str) -> Result<Box<dyn StoreUrl>, Error> {
    Ok(Box::new(Url::parse(text).map_err(|why| {
        let error = Error::settings(format!("`{}` is no URL: {why}", redact_url(text)));
        if text.contains('@') { error.hint(ENCODE_PASSWORD) } else { error }
    })?))
}

impl StoreUrl for Url {
    fn identity(&self) -> String {
        let query = Vec::from_iter(self.query_pairs().filter(|(name, _)| !is_signature(name)));
        format!("{}{}{query:?}", self.origin().ascii_serialization(), self.path())
    }

    fn open(&self, request: &Request, session: &Session) -> Fallible<Box<dyn Store>> {
        Ok(Box::new(Http {
            client: net::shared_client(session)?,
            url: self.clone(),
            limits: session.limits,
            unpacks: request.unpack != Unpack::Never,
            has_digest: request.sha256.is_some(),
            encoded: AtomicBool::new(false),
            tag: Mutex::default(),
            first_answer: Mutex::default(),
        }))
    }

    fn sink(&self, _session: &Session) -> Fallible<Box<dyn Sink>> {
        Err(read_only().into())
    }

    fn is_writable(&self) -> bool {
        false
    }
}

fn is_signature(parameter: &str) -> bool {
    const NAMES: &str = "signature expires awsaccesskeyid googleaccessid key-pair-id policy token \
        sig se st sp sv sr spr sip si ss srt skoid sktid skt ske sks skv";
    let name = parameter.to_ascii_lowercase();
    name.starts_with("x-amz-") || name.starts_with("x-goog-") || NAMES.split(' ').any(|n| n == name)
}

impl Http {
    async fn get(&self, range: Option<Range<u64>>) -> Fallible<Answer> {
        let mut request =
            self.client.get(self.url.clone()).header(header::ACCEPT_ENCODING, "identity");
        if let Some(range) = range {
            request = request.header(header::RANGE, net::byte_range(&range));
        }
        let response =
            within(self.limits.idle_timeout, request.send()).await?.map_err(net::request_fault)?;
        Ok(Answer {
            status: response.status(),
            headers: response.headers().clone(),
            url: response.url().clone(),
            length: response.content_length(),
            body: response.bytes_stream().map_err(net::request_fault).boxed(),
        })
    }

    /// The first bytes, decoded. They stay in the answer's body.
    async fn head(&self, answer: &mut Answer) -> Fallible<Vec<u8>> {
        let mut body = std::mem::replace(&mut answer.body, stream::empty().boxed()).fuse();
        let mut head = Vec::new();
        while head.len() < HEAD
            && let Some(bytes) = within(self.limits.idle_timeout, body.next()).await?
        {
            head.extend_from_slice(&bytes?);
        }
        let sent = Bytes::from(head);
        answer.body = stream::iter([Ok(sent.clone())]).chain(body).boxed();
        if !encoding::is_gzip(answer.encoding()) {
            return Ok(sent.into());
        }
        let mut decoder = Decoder::default();
        decoder.feed(sent);
        // Damage is reported when the file is read.
        Ok(decoder.next().ok().flatten().unwrap_or_default().into())
    }

    fn name(&self, answer: &Answer) -> PathBuf {
        let name = link_name::in_url(&self.url);
        let offered = answer.headers.get(header::CONTENT_DISPOSITION);
        let offered = offered.filter(|_| !link_name::has_extension(&name));
        offered.and_then(|header| link_name::offered(header.as_bytes())).unwrap_or(name)
    }

    fn refuse_page(&self, answer: &Answer, head: &[u8], name: &Path) -> Fallible<()> {
        let content_type = answer.text(header::CONTENT_TYPE).unwrap_or_default();
        if self.has_digest || !is_stray_page(&self.url, &answer.url, content_type, head, name) {
            return Ok(());
        }
        // The query of a sign-in page holds tokens.
        let origin = answer.url.origin().ascii_serialization();
        let path = answer.url.path().split(';').next().unwrap_or_default();
        Err(Error::data(format!("a web page ({origin}{path}) came in place of {}", shown(name)))
            .hint(
                "it may ask to sign in or to confirm: use a direct or signed link to the file; \
                 if the page itself is wanted, give its `sha256`",
            )
            .into())
    }
}

#[async_trait]
impl Store for Http {
    /// Asks for the first bytes, because a signed link is good for GET alone.
    async fn list(&self) -> Fallible<Listing> {
        let mut answer = self.get(Some(0..HEAD as u64)).await?;
        let ranged = answer.is_true_range() && answer.version().is_some();
        let about_range = [StatusCode::PARTIAL_CONTENT, StatusCode::RANGE_NOT_SATISFIABLE];
        if !ranged && about_range.contains(&answer.status) {
            answer = self.get(None).await?;
        }
        let mut answer = answer.successful()?;
        let (mut name, mut version) = (self.name(&answer), answer.version());
        let head = self.head(&mut answer).await?;
        self.refuse_page(&answer, &head, &name)?;
        let mut encoded = encoding::must_be_undone(&name, answer.encoding());
        if self.unpacks && is_tar(&head, &name) {
            // Neither its name nor its packing shows in what it unpacks to, so its id ignores both.
            name = link_name::in_url(&self.url);
            encoded = encoding::must_be_undone(&name, answer.encoding());
        } else {
            refuse_other_encodings(answer.encoding(), &name)?;
            version = version.map(|tag| if encoded { tag + " decoded" } else { tag });
        }
        self.encoded.store(encoded, Relaxed);
        *self.tag.lock() = answer.version();
        let modified = answer.text(header::LAST_MODIFIED);
        let modified = modified.and_then(|date| chrono::DateTime::parse_from_rfc2822(date).ok());
        let time = modified.map(|date| Time::from_millis(date.timestamp_millis()));
        let size = answer.size();
        if !ranged {
            *self.first_answer.lock() = Some(answer);
        }
        Ok(Listing::One(Object { name, size, version, ranged, time, ..Object::default() }))
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let first_answer = self.first_answer.lock().take();
        let listed = first_answer.is_some();
        let mut answer = match first_answer {
            Some(answer) => answer,
            None => self.get(object.ranged.then_some(range.clone())).await?.successful()?,
        };
        let other_size = answer.size().zip(object.size).is_some_and(|(now, listed)| now != listed);
        let encoded = encoding::must_be_undone(&object.name, answer.encoding());
        if answer.version() != *self.tag.lock() || other_size || encoded != self.is_encoded(object)
        {
            return Err(Fault::Changed);
        }
        // With no tag, nothing else would show that a session has run out since the listing.
        if !listed && object.version.is_none() {
            let head = self.head(&mut answer).await?;
            self.refuse_page(&answer, &head, &self.name(&answer))?;
        }
        // Any server may answer a request for a range with the whole.
        let start = answer.content_range().map_or(0, |(range, _)| range.start);
        let wanted = if object.ranged { range } else { 0..u64::MAX };
        if start > wanted.start {
            let cause = "the server sent another range than was asked for";
            return Err(Fault::Retryable(cause.into()));
        }
        if object.size.is_none() && answer.ends_unmarked() && encoding::is_gzip(answer.encoding()) {
            return Ok(up_to_gzip_trailer(answer.body));
        }
        Ok(cut(answer.body, start, wanted))
    }

    fn is_encoded(&self, _object: &Object) -> bool {
        self.encoded.load(Relaxed)
    }
}

impl Answer {
    fn successful(self) -> Fallible<Self> {
        match self.status {
            StatusCode::OK
            | StatusCode::NON_AUTHORITATIVE_INFORMATION
            | StatusCode::PARTIAL_CONTENT => Ok(self),
            status => Err(net::status_fault(status, format!("the server answered {status}"))),
        }
    }

    fn text(&self, name: HeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn encoding(&self) -> &str {
        self.text(header::CONTENT_ENCODING).unwrap_or_default()
    }

    fn version(&self) -> Option<String> {
        let tag = self.text(header::ETAG).map(|tag| tag.trim_start_matches("W/"));
        tag.or(self.text(header::LAST_MODIFIED)).map(Into::into)
    }

    /// The range of a partial answer, and the size of the whole.
    fn content_range(&self) -> Option<(Range<u64>, u64)> {
        net::content_range(&self.headers).filter(|_| self.status == StatusCode::PARTIAL_CONTENT)
    }

    /// Some proxies compress a range after it was cut, and such pieces cannot be joined.
    fn is_true_range(&self) -> bool {
        self.content_range().is_some_and(|(range, _)| {
            !encoding::is_gzip(self.encoding()) || self.length == range.end.checked_sub(range.start)
        })
    }

    fn size(&self) -> Option<u64> {
        match self.status {
            StatusCode::PARTIAL_CONTENT => self.content_range().map(|(_, size)| size),
            _ => self.length,
        }
    }

    /// Whether a dropped connection would look like the end.
    fn ends_unmarked(&self) -> bool {
        self.length.is_none() && !self.headers.contains_key(header::TRANSFER_ENCODING)
    }
}

/// The first bytes of bzip2 or zstd decode to nothing yet, so there the name decides.
fn is_tar(head: &[u8], name: &Path) -> bool {
    let mut sniffer = Sniffer::default();
    let name = name.to_string_lossy();
    match sniffer.feed(head).unwrap_or_else(|| sniffer.finish()) {
        Format::Tar(_) => true,
        Format::Doubtful(Some(_)) => name.contains(".tar.") || name.ends_with(".tgz"),
        _ => false,
    }
}

fn refuse_other_encodings(content_encoding: &str, name: &Path) -> Fallible<()> {
    for (encoding, ending) in OTHER_ENCODINGS {
        let sent_so =
            content_encoding.split(',').any(|it| it.trim().eq_ignore_ascii_case(encoding));
        if sent_so && name.extension().is_none_or(|own| own != ending) {
            let cause = format!("it is sent with `Content-Encoding: {encoding}`, unasked");
            return Err(Error::data(cause).hint("serve it plain, or encoded with gzip").into());
        }
    }
    Ok(())
}

/// Passes the bytes on as they are, and takes an end before gzip's own for a dropped connection.
fn up_to_gzip_trailer(body: Body) -> Body {
    let pieces = stream::try_unfold((body, Decoder::default()), |(mut body, mut decoder)| async {
        let Some(bytes) = body.try_next().await? else {
            let early = |_| Fault::closed_early();
            return decoder.finish().map(|_| None).map_err(early);
        };
        decoder.feed(bytes.clone());
        while decoder.next()?.is_some() {}
        Ok(Some((bytes, (body, decoder))))
    });
    pieces.boxed()
}
