//! An object that is put together from parts: S3's and Google's multipart upload, Azure's blocks.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use quick_xml::escape::partial_escape;
use reqwest::Method;

use super::client::{Answer, Call, Client, Cloud, Headers, Refusal};
use super::exclusive::{self, rejects_condition, says_taken};
use super::wire::{self, Entry, STAMP, bare_tag};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::net::{header_text, read_text};
use crate::data::store::sink::Draft;
use crate::data::transfer::within;
use crate::data::xml;

/// The smallest part, and the largest file that is sent in one request.
pub const PART: u64 = 8 << 20;
/// S3 allows 10,000.
const MOST_PARTS: u64 = 9_000;
/// How many idle timeouts a store may be silent for while it joins or copies: ten minutes.
const IDLE_TIMEOUTS_OF_A_JOIN: u32 = 20;
/// The end of the wait, even if the store keeps saying that it is at work.
pub const LONGEST_JOIN: Duration = Duration::from_secs(2 * 60 * 60);
const ABORT_TIMEOUT: Duration = Duration::from_secs(2);
/// A stop must be prompt, even with the store down.
const ABORT_ON_DROP_TIMEOUT: Duration = Duration::from_millis(500);
/// For Azure, the metadata that holds what S3 would give as the tag.
pub const PARTS_TAG: &str = "trainitparts";

pub struct Upload {
    client: Arc<Client>,
    key: String,
    id: String,
    size: u64,
    metadata: Headers,
    /// Each part's MD5 in hex, or whatever else the store calls it, in order.
    pub tags: Vec<String>,
    /// Whether a request to complete it may have been carried out.
    in_doubt: bool,
    /// Whether the store has parts that are of no use any more if this is dropped.
    open: bool,
    /// The key of an object that holds `id`, for whoever clears up after a killed sender.
    note: Option<String>,
}

/// The parts of an object, each at least `smallest` long but for the last.
pub fn layout(size: u64, smallest: u64) -> impl Iterator<Item = Range<u64>> {
    let part = smallest.max(size.div_ceil(MOST_PARTS));
    (0..size).step_by(part as usize).map(move |start| start..size.min(start + part))
}

/// The tag that S3 gives an object whose parts have these digests.
pub fn joined_tag(digests: &[String]) -> Option<String> {
    let mut md5 = Md5::new();
    for digest in digests {
        md5.update(hex::decode(bare_tag(digest)).ok().filter(|bytes| bytes.len() == 16)?);
    }
    Some(format!("{}-{}", hex::encode(md5.finalize()), digests.len()))
}

/// Sends a request that the store may work on for minutes. It answers 200 early and then sends
/// spaces, so only the body tells how it went.
pub async fn wait_for(client: &Client, mut call: Call, result: &str) -> Answer<String> {
    call.idle_timeouts = IDLE_TIMEOUTS_OF_A_JOIN;
    let answer = async {
        let answer = match client.ask(&call).await? {
            Ok(answer) => answer,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let silence = client.limits.idle_timeout.saturating_mul(IDLE_TIMEOUTS_OF_A_JOIN);
        let body = read_text(answer, silence).await?;
        if let Some(refusal) = Refusal::in_body(&body) {
            return Ok(Err(refusal));
        }
        match xml::closes(&body, result) || client.cloud == Cloud::Azure {
            true => Ok(Ok(body)),
            false => Err(Fault::Retryable("the answer ended before its result".into())),
        }
    };
    within(LONGEST_JOIN, answer).await?
}

impl Upload {
    /// `metadata` are the headers of the object to be.
    pub async fn begin(
        client: &Arc<Client>,
        key: &str,
        size: u64,
        metadata: Headers,
    ) -> Fallible<Self> {
        let id = if client.cloud == Cloud::Azure {
            format!("{:016x}", rand::random::<u64>())
        } else {
            let mut call = Call::new(Method::POST, key).query("uploads", "").headers(&metadata);
            call.creates = true;
            let answer = client.text(client.send(&call).await?).await?;
            let id = xml::text_of(&answer, "UploadId");
            id.ok_or_else(|| Fault::Retryable("the store named no upload".into()))?
        };
        Ok(Self {
            client: client.clone(),
            key: key.into(),
            id,
            size,
            metadata,
            tags: Vec::new(),
            in_doubt: false,
            note: None,
            // Azure has no abort, and drops unused blocks by itself.
            open: client.cloud != Cloud::Azure,
        })
    }

    /// A listing of open uploads would not tell whose each is, and needs a permission of its own.
    pub async fn leave_note(&mut self, mut put: Call, key: String) {
        if self.client.cloud != Cloud::Azure {
            put = put.header("content-md5", BASE64_STANDARD.encode(Md5::digest(&self.id)));
            put.body = self.id.clone().into();
            // Without it, the parts of a killed sender only cost money.
            let _ = self.client.ask(&put).await;
            self.note = Some(key);
        }
    }

    async fn remove_note(&mut self) {
        if let Some(key) = self.note.take().filter(|_| !self.client.unreachable.load(Relaxed)) {
            let _ = within(ABORT_TIMEOUT, self.client.ask(&Call::new(Method::DELETE, &key))).await;
        }
    }

    /// The request for the part with this index, from 0.
    pub fn part(&self, index: usize) -> Call {
        let call = Call::new(Method::PUT, &self.key);
        match self.client.cloud {
            Cloud::Azure => call.query("comp", "block").query("blockid", self.block(index)),
            _ => call.query("partNumber", index + 1).query("uploadId", &self.id),
        }
    }

    /// Stores that take a condition on a plain upload may yet ignore it here, so this looks too.
    async fn join_if_free(&mut self) -> Fallible<bool> {
        if let Some(is_own) = self.is_own().await? {
            return Ok(is_own);
        }
        let answer = match self.client.cloud {
            Cloud::Google => self.join(self.completion()).await,
            cloud => self.join(exclusive::if_free(cloud, self.completion())).await,
        };
        self.in_doubt = true;
        let mut answer = answer?;
        if answer.as_ref().is_err_and(rejects_condition) {
            answer = self.join(self.completion()).await?;
        }
        match answer {
            Err(refusal) if !says_taken(&refusal) => Err(refusal.into()),
            answer => Ok(self.is_own().await?.unwrap_or(answer.is_ok())),
        }
    }

    async fn join(&self, completion: Call) -> Answer<()> {
        // The answer may be lost on the way although the object is there.
        let watch = async {
            loop {
                tokio::time::sleep(self.client.limits.idle_timeout).await;
                if self.has_landed().await.unwrap_or(false) {
                    return Ok(Ok(String::new()));
                }
            }
        };
        let joining = wait_for(&self.client, completion, "CompleteMultipartUploadResult");
        let answer = tokio::select! { answer = joining => answer, landed = watch => landed };
        match answer? {
            Ok(_) => Ok(Ok(())),
            Err(refusal) if !matches!(&*refusal.code, "NoSuchUpload" | "InvalidBlockList") => {
                Ok(Err(refusal))
            }
            Err(_) if self.has_landed().await? => Ok(Ok(())),
            // An earlier request may still be at work on it.
            Err(_) if self.in_doubt => {
                Err(Fault::Retryable("the store no longer has the parts that were sent".into()))
            }
            Err(_) => Err(lost()),
        }
    }

    fn abort_call(&mut self) -> Option<Call> {
        let wanted = std::mem::take(&mut self.open) && !self.client.unreachable.load(Relaxed);
        wanted.then(|| Call::new(Method::DELETE, &self.key).query("uploadId", &self.id))
    }

    /// All of a blob's blocks must have names of one length.
    fn block(&self, index: usize) -> String {
        BASE64_STANDARD.encode(format!("{}{index:016x}", self.id))
    }

    fn completion(&self) -> Call {
        let (mut call, root, parts): (_, _, String) = if self.client.cloud == Cloud::Azure {
            let block = |index| format!("<Latest>{}</Latest>", self.block(index));
            let call = Call::new(Method::PUT, &self.key).query("comp", "blocklist");
            let tag = joined_tag(&self.tags).unwrap_or_default();
            let call = call.headers(&self.metadata).header(format!("x-ms-meta-{PARTS_TAG}"), tag);
            (call, "BlockList", (0..self.tags.len()).map(block).collect())
        } else {
            let part =
                |(n, tag)| format!("<Part><PartNumber>{n}</PartNumber><ETag>{tag}</ETag></Part>");
            let parts = (1..).zip(self.tags.iter().map(partial_escape)).map(part);
            let call = Call::new(Method::POST, &self.key).query("uploadId", &self.id);
            (call, "CompleteMultipartUpload", parts.collect())
        };
        let body = format!(r#"<?xml version="1.0" encoding="utf-8"?><{root}>{parts}</{root}>"#);
        call.body = body.into();
        call.header("content-type", "application/xml")
    }

    /// Whether the object at the key, if there is one, is this very upload's.
    async fn is_own(&self) -> Fallible<Option<bool>> {
        let own = self.metadata.iter().find(|(name, _)| name.ends_with(STAMP)).map(|it| &it.1);
        let found = exclusive::occupant(&self.client, &self.key).await?;
        Ok(found.map(|found| match &found.stamp {
            Some(stamp) => Some(stamp) == own,
            None => self.in_doubt && found.entry.version == joined_tag(&self.tags),
        }))
    }

    /// Whether the key holds what this upload sent.
    async fn has_landed(&self) -> Fallible<bool> {
        let Some(answer) = wire::head(&self.client, &self.key).await? else { return Ok(false) };
        let found = Entry::answered(&self.key, &answer);
        let stamp = self.metadata.iter().find(|(name, _)| name.ends_with(STAMP));
        let stamped =
            stamp.is_some_and(|(name, it)| header_text(answer.headers(), name) == Some(it));
        let tagged = found.version.is_some() && found.version == joined_tag(&self.tags);
        Ok(found.size == Some(self.size) && (stamped || tagged))
    }
}

#[async_trait]
impl Draft for Upload {
    async fn publish(&mut self) -> Fallible<()> {
        // After a stop in mid-request the store may still finish, which an abort would prevent.
        let open = std::mem::take(&mut self.open);
        let result = self.join(self.completion()).await.and_then(|answer| Ok(answer?));
        (self.open, self.in_doubt) = (open && result.is_err(), true);
        result
    }

    async fn publish_if_free(&mut self) -> Fallible<bool> {
        let open = std::mem::take(&mut self.open);
        let result = self.join_if_free().await;
        self.open = open && !matches!(result, Ok(true));
        if matches!(result, Ok(true)) {
            self.remove_note().await;
        }
        result
    }

    async fn discard(mut self: Box<Self>) {
        if let Some(call) = self.abort_call() {
            // Abandoned parts cost money, but the first error is the one to report.
            let timed_out = within(ABORT_TIMEOUT, self.client.ask(&call)).await.is_err();
            self.client.unreachable.fetch_or(timed_out, Relaxed);
        }
        self.remove_note().await;
    }
}

impl Drop for Upload {
    /// The runtime may end with the operation, so the request is waited for, briefly.
    fn drop(&mut self) {
        let Some(call) = self.abort_call() else { return };
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (client, (done, wait)) = (self.client.clone(), std::sync::mpsc::channel());
        runtime.spawn(async move { done.send(client.ask(&call).await.is_ok()) });
        let answered = wait.recv_timeout(ABORT_ON_DROP_TIMEOUT).unwrap_or(false);
        self.client.unreachable.fetch_or(!answered, Relaxed);
    }
}

pub fn lost() -> Fault {
    Error::infrastructure("the store dropped the parts that were sent")
        .hint("check whether a lifecycle rule or another writer aborts uploads")
        .into()
}
