//! Asks the hub: follows its redirects, keeps the token for the hub alone, and obeys its rate limits.

use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reqwest::header::{self, HeaderValue};
use reqwest::{Response, StatusCode};
use url::Url;

use super::{refusal, settings};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::net::{self, header_text};
use crate::data::transfer::limits::RETRY_TIMEOUT;
use crate::data::transfer::{Limits, Session, within};

const MOST_REDIRECTS: usize = 10;
/// In retry timeouts. With the default, that outlasts the hub's window of five minutes.
const LONGEST_PAUSE: u32 = 2;

pub struct Client {
    pub limits: Limits,
    http: reqwest::Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    /// When the rate limit ends.
    resumes_at: Mutex<Instant>,
}

impl Client {
    pub fn new(session: &Session) -> Fallible<Self> {
        Ok(Self {
            limits: session.limits,
            http: net::client_without_redirects(session)?,
            endpoint: settings::endpoint(&session.facts)?,
            authorization: settings::authorization(&session.facts)?,
            resumes_at: Mutex::new(Instant::now()),
        })
    }

    /// A URL on the hub. Each part is encoded, slashes included.
    pub fn url(&self, parts: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(parts);
        }
        url
    }

    /// The answer at the end of the redirects, whether or not it is a success.
    pub async fn ask(&self, mut url: Url, range: Option<&Range<u64>>) -> Fallible<Response> {
        for _ in 0..=MOST_REDIRECTS {
            let answer = self.ask_once(&url, range).await?;
            let next = header_text(answer.headers(), "location").and_then(|it| url.join(it).ok());
            let Some(next) = next.filter(|_| answer.status().is_redirection()) else {
                return Ok(answer);
            };
            // Reading it to its end lets the connection be used again.
            let _ = net::read_text(answer, self.limits.idle_timeout).await;
            url = next;
        }
        Err(Error::settings("the hub's redirects never end").hint("check HF_ENDPOINT").into())
    }

    pub fn successful(&self, answer: Response) -> Fallible<Response> {
        match answer.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(answer),
            _ if self.is_hub(answer.url()) => {
                Err(refusal::of_hub(&answer, self.authorization.is_some()))
            }
            _ => Err(refusal::of_cdn(&answer)),
        }
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    async fn ask_once(&self, url: &Url, range: Option<&Range<u64>>) -> Fallible<Response> {
        let mut request = self.http.get(url.clone()).header(header::ACCEPT_ENCODING, "identity");
        if let Some(range) = range {
            request = request.header(header::RANGE, net::byte_range(range));
        }
        if self.is_hub(url) {
            // The caller waits, so that it can tell this time from that of failures.
            let pause = self.resumes_at.lock().saturating_duration_since(Instant::now());
            if !pause.is_zero() {
                return Err(Fault::Limited(limit_of(pause), pause));
            }
            // A login in the endpoint takes the same header.
            if let Some(value) = self.authorization.as_ref().filter(|_| url.username().is_empty()) {
                request = request.header(header::AUTHORIZATION, value);
            }
        }
        let answer =
            within(self.limits.idle_timeout, request.send()).await?.map_err(net::request_fault)?;
        match refusal::asked_pause(&answer).filter(|_| self.is_hub(url)) {
            Some(pause) => Err(self.hold_back(pause)),
            None => Ok(answer),
        }
    }

    fn hold_back(&self, pause: Duration) -> Fault {
        let cause = limit_of(pause);
        if pause > self.limits.retry_timeout.saturating_mul(LONGEST_PAUSE) {
            let hint = format!("set HF_TOKEN for a higher limit, or raise {RETRY_TIMEOUT} to wait");
            return Error::infrastructure(cause).hint(hint).into();
        }
        let mut resumes_at = self.resumes_at.lock();
        *resumes_at = resumes_at.max(Instant::now() + pause);
        Fault::Limited(cause, pause)
    }
}

fn limit_of(pause: Duration) -> String {
    let seconds = Duration::from_secs(pause.as_secs().max(1));
    format!("the hub's rate limit lasts for {}", humantime::format_duration(seconds))
}
