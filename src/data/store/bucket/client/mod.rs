//! Sends one signed request to S3, Google Cloud Storage or Azure Blob Storage.
//!
//! `object_store` finds tokens and signs. Its own requests are not used: they refuse some keys,
//! need a length in every answer, and cannot tell a slow upload from a stalled one.

mod amazon;
mod azure;
mod azure_ml;
mod bearer;
mod call;
mod google;
mod refusal;
mod sending;
mod tokens;
mod variables;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use object_store::client::HttpRequest;
use reqwest::header::{self, HeaderValue};
use reqwest::{Method, Response};

use self::amazon::Amazon;
use self::azure::Azure;
pub use self::call::{Call, Headers, refuse_dots};
use self::call::{NO_URL, encode_path};
use self::google::Google;
pub use self::refusal::{Answer, Refusal};
use crate::base::error::{Context, ErrorKind};
use crate::data::fault::Fallible;
use crate::data::net;
use crate::data::store::url::Address;
use crate::data::transfer::{Limits, Progress, Session, retry};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cloud {
    S3,
    Google,
    Azure,
}

pub struct Client {
    pub cloud: Cloud,
    /// The bucket's URL, fit for a log.
    pub name: String,
    pub limits: Limits,
    /// Spaces out the warnings of retries.
    pub warnings: Progress,
    /// Set once an abort has timed out, so that many drafts do not each wait.
    pub unreachable: AtomicBool,
    bucket: String,
    service: Service,
    http: reqwest::Client,
}

enum Service {
    Amazon(Box<Amazon>),
    Google(Arc<Google>),
    Azure(Arc<Azure>),
}

impl Client {
    /// Returns the client, and the URL's path without its signature.
    pub fn open(cloud: Cloud, at: &Address, session: &Session) -> Fallible<(Arc<Self>, String)> {
        let (path, sas) =
            if cloud == Cloud::Azure { at.split_signature() } else { (&*at.path, None) };
        let (bucket, http) = (&at.authority, net::shared_client(session)?);
        let (facts, limits) = (&session.facts, session.limits);
        let tokens = || tokens::Transport::new(&http, limits.idle_timeout);
        let service = match cloud {
            Cloud::S3 => Service::Amazon(Amazon::new(bucket, session)?.into()),
            Cloud::Google => {
                let make = || Ok(Google::new(bucket, facts, tokens()?)?.into());
                Service::Google(session.cached(bucket, google::key_files(facts), make)?)
            }
            Cloud::Azure => {
                let make = || Ok(Azure::new(bucket, sas, facts, tokens()?)?.into());
                Service::Azure(session.cached((bucket, sas), (), make)?)
            }
        };
        let (name, bucket) = (format!("{}://{bucket}", at.scheme), bucket.clone());
        let (warnings, unreachable) = Default::default();
        let client = Self { cloud, name, limits, warnings, unreachable, bucket, service, http };
        Ok((client.into(), path.into()))
    }

    /// What the store's own headers start with.
    pub fn prefix(&self) -> &'static str {
        match self.cloud {
            Cloud::S3 => "x-amz",
            Cloud::Google => "x-goog",
            Cloud::Azure => "x-ms",
        }
    }

    /// How a copy names its source. For Azure this may hold a signature.
    pub async fn copy_source(&self, key: &str) -> Fallible<String> {
        match &self.service {
            Service::Azure(it) => {
                Ok(it.sign(&Call::new(Method::GET, key)).await?.uri().to_string())
            }
            _ => Ok(format!("{}/{}", self.bucket, encode_path(key))),
        }
    }

    /// Whether the store insists on a checksum of each body, as S3 does under Object Lock.
    pub fn wants_checksums(&self) -> bool {
        matches!(&self.service, Service::Amazon(amazon) if amazon.wants_checksums)
    }

    /// Retries one request of many, so that its failure does not cost the others.
    pub async fn retry<T, F>(&self, attempt: impl FnMut() -> F) -> Fallible<T>
    where
        F: Future<Output = Fallible<T>>,
    {
        retry(&self.name, &self.limits, &self.warnings, attempt).await
    }

    pub async fn ask(&self, call: &Call) -> Answer {
        refuse_dots(&call.key)?;
        match &self.service {
            Service::Amazon(amazon) => self.ask_amazon(amazon, call).await,
            Service::Google(google) => self.ask_google(google, call).await,
            Service::Azure(azure) => self.exchange(call, azure.sign(call).await?).await,
        }
    }

    async fn ask_google(&self, google: &Google, call: &Call) -> Answer {
        loop {
            let (request, hopes_for_public) = google.sign(call).await?;
            match self.exchange(call, request).await? {
                Err(refusal) if hopes_for_public && refusal.is_denial() => {
                    google.insist_on_token().await?;
                }
                answer => return Ok(answer),
            }
        }
    }

    async fn ask_amazon(&self, amazon: &Amazon, call: &Call) -> Answer {
        let mut may_repeat = 2;
        loop {
            let (request, signed) = amazon.sign(call).await?;
            let refusal = match self.exchange(call, request).await? {
                Ok(response) => return Ok(Ok(response)),
                Err(refusal) => refusal,
            };
            if may_repeat == 0 || !amazon.learn_from(&refusal, &signed).await? {
                return Ok(Err(amazon.explain(refusal, &signed).await));
            }
            may_repeat -= 1;
        }
    }

    pub async fn send(&self, call: &Call) -> Fallible<Response> {
        Ok(self.ask(call).await??)
    }

    /// The body of an answer, for as long as it keeps coming.
    pub async fn text(&self, response: Response) -> Fallible<String> {
        net::read_text(response, self.limits.idle_timeout).await
    }

    async fn exchange(&self, call: &Call, signed: HttpRequest) -> Answer {
        let url = signed.uri().to_string().parse().or_error(ErrorKind::Settings, NO_URL)?;
        let mut request = reqwest::Request::new(call.method.clone(), url);
        *request.headers_mut() = signed.into_parts().0.headers;
        // After the signing, since Google's front end rewrites it.
        let accepted = if call.accepts_gzip { "gzip" } else { "identity" };
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static(accepted));
        if call.ends_connection {
            request.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let silence = self.limits.idle_timeout.saturating_mul(call.idle_timeouts);
        let response = sending::send(&self.http, request, call, silence).await?;
        if response.status().is_success() {
            return Ok(Ok(response));
        }
        let (status, headers) = (response.status(), response.headers().clone());
        // The status says enough if the body is lost.
        Ok(Err(Refusal::new(status, &headers, &self.text(response).await.unwrap_or_default())))
    }
}
