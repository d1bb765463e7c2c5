//! Sends a request to whichever NameNode is active, and follows it to a DataNode.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{CONTENT_LENGTH, LOCATION};
use reqwest::{Client, Method, RequestBuilder, Response, Url, redirect};

use super::answer::{Refusal, accepted};
use super::servers::{Server, Servers};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::net::{client_from, request_fault};
use crate::data::transfer::within;
use crate::os::host::Facts;

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct Rest {
    pub http: Client,
    servers: Arc<Servers>,
    /// How long a NameNode may be silent.
    pub silence: Duration,
}

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    /// The path and the query.
    target: String,
}

/// Makes a header that is good for one request to one host.
#[async_trait]
pub trait Authorize: Sync {
    async fn header(&self, host: &str) -> Fallible<String>;
}

impl Call {
    pub fn new(method: Method, operation: &str, path: &str) -> Self {
        let path = utf8_percent_encode(path, ESCAPED);
        Self { method, target: format!("/webhdfs/v1{path}?op={operation}") }
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.target += &format!("&{name}={}", utf8_percent_encode(&value.to_string(), ESCAPED));
        self
    }

    /// Acts for `HADOOP_PROXY_USER`, if that is set.
    pub fn with_proxy_user(self, facts: &Facts) -> Self {
        match facts.var("HADOOP_PROXY_USER") {
            Some(user) => self.with("doas", user.trim()),
            None => self,
        }
    }
}

impl Rest {
    pub fn new(servers: Arc<Servers>, facts: &Facts, silence: Duration) -> Fallible<Self> {
        // Hadoop's own client ignores the proxy variables too, and the URLs hold tokens.
        let builder = Client::builder().no_proxy().redirect(redirect::Policy::none());
        Ok(Self { http: client_from(builder, facts)?, servers, silence })
    }

    /// Makes one round of the NameNodes.
    pub async fn send(&self, call: &Call, proof: Option<&dyn Authorize>) -> Fallible<Response> {
        let Servers { all, last_active } = &*self.servers;
        let (last, mut faults) = (last_active.load(Relaxed), Vec::new());
        for index in (0..all.len()).map(|turn| (last.saturating_sub(1) + turn) % all.len()) {
            match self.ask(&all[index], call, proof).await {
                Err(Refusal::ByServer(fault)) => faults.push(fault),
                answer => {
                    last_active.store(index + 1, Relaxed);
                    return Ok(answer?);
                }
            }
        }
        // Some places are guesses. Once one has worked, the refusals of the others mean nothing.
        let weighed = if last == 0 { faults.len() } else { 1 };
        if let Some(fault) = faults.iter().take(weighed).find(|it| matches!(it, Fault::Fatal(_))) {
            return Err(fault.clone());
        }
        let mut causes = Vec::from_iter(faults.iter().map(Fault::to_string));
        causes.dedup();
        if causes.is_empty() {
            let error = Error::settings("the name service has no NameNode with a web address");
            return Err(error.hint("set dfs.namenode.http-address.SERVICE.ID for each").into());
        }
        Err(Fault::Retryable(causes.join("; ")))
    }

    async fn ask(
        &self,
        server: &Server,
        call: &Call,
        proof: Option<&dyn Authorize>,
    ) -> Result<Response, Refusal> {
        let mut request = self.http.request(call.method.clone(), server.url() + &call.target);
        if call.method != Method::GET {
            request = request.header(CONTENT_LENGTH, 0);
        }
        if let Some(proof) = proof {
            let header = proof.header(&server.host).await.map_err(Refusal::ByServer)?;
            request = request.header("Authorization", header);
        }
        let answer = within(self.silence, transmit(request)).await.flatten();
        let answer = answer.map_err(|fault| Refusal::ByServer(at(&server.url(), fault)))?;
        accepted(answer, self.silence).await
    }
}

pub async fn transmit(request: RequestBuilder) -> Fallible<Response> {
    request.send().await.map_err(request_fault)
}

/// Says which server a failure to connect is about.
pub fn at(server: &str, fault: Fault) -> Fault {
    match fault {
        Fault::Retryable(cause) => {
            // The layers above the last cause only say that a request failed.
            Fault::Retryable(format!("{server}: {}", cause.rsplit(": ").next().unwrap_or_default()))
        }
        other => other.context(server),
    }
}

/// The DataNode's URL, if the NameNode has sent the request on.
pub fn redirected(response: &Response) -> Fallible<Option<Url>> {
    if !response.status().is_redirection() {
        return Ok(None);
    }
    let location =
        response.headers().get(LOCATION).map(|it| String::from_utf8_lossy(it.as_bytes()));
    match location.and_then(|it| response.url().join(&it).ok()) {
        Some(url) if url.scheme() == "https" || url.scheme() == response.url().scheme() => {
            Ok(Some(url))
        }
        _ => {
            Err(Error::settings("the NameNode redirects to no valid place, or to one without TLS")
                .hint("check dfs.http.policy on the DataNodes")
                .into())
        }
    }
}
