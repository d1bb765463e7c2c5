//! Writes to a bucket. A large file waits as parts that are not yet joined, a small one on disk.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::{StreamExt, TryStreamExt};
use md5::{Digest, Md5};
use reqwest::{Method, Response, StatusCode};
use ring::digest;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use super::client::{Answer, Call, Client, Cloud, Headers, Refusal};
use super::exclusive::{self, rejects_condition, says_taken};
use super::parts::{self, PART, Upload};
use super::source::Bucket;
use super::wire::{self, Entry, STAMP};
use super::{existing, probe, tree};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::id::Id;
use crate::data::names::BOOKKEEPING_PREFIX;
use crate::data::net::{self, header_text};
use crate::data::store::object::{Object, below};
use crate::data::store::sink::{
    Child, DRAFTS, Draft, Drafted, OnSent, Outgoing, Pace, Reader, Sink,
};
use crate::data::transfer::buffers::CHUNK;
use crate::data::transfer::{Backoff, within};
use crate::data::xml;

const LONGEST_KEY: usize = 1024;
const MEMORY_MIB: u64 = 128;
/// S3 copies no more in one request.
const LARGEST_COPY: u64 = 5 << 30;
const COPIED_PART: u64 = 512 << 20;
const COPY_POLL: Duration = Duration::from_millis(500);
/// A proxy hides how fast the bytes leave, so each new try waits twice as long, up to this.
const MOST_IDLE_TIMEOUTS: u32 = 8;

pub struct BucketSink {
    client: Arc<Client>,
    root: String,
    memory: Semaphore,
    /// Counts the parts that have arrived.
    arrivals: AtomicU64,
    /// The same at each try, so that a retry leaves no second one.
    probe: String,
    /// Tried out once, and kept from one operation to the next.
    guards_names: Arc<OnceCell<bool>>,
}

impl BucketSink {
    pub fn new((client, path): (Arc<Client>, String), guards_names: Arc<OnceCell<bool>>) -> Self {
        Self {
            client,
            root: path.strip_prefix('/').unwrap_or(&path).into(),
            memory: Semaphore::new(MEMORY_MIB as usize),
            arrivals: AtomicU64::new(0),
            probe: format!("{BOOKKEEPING_PREFIX}probe-{:x}", Id::random().0),
            guards_names,
        }
    }

    fn key(&self, name: &Path) -> Fallible<String> {
        let key = below(&self.root, name)?;
        if key.is_empty() || key.ends_with('/') {
            return Err(Error::settings("the URL names a folder, not a file").into());
        }
        Ok(key)
    }

    /// The headers of a new object.
    fn metadata(&self, file: &Outgoing) -> Headers {
        let (mtime, prefix) =
            (wire::format_mtime(self.client.cloud, file.time), self.client.prefix());
        let mut headers = vec![
            (format!("{prefix}-meta-mtime"), mtime),
            (format!("{prefix}-meta-{STAMP}"), file.stamp.clone()),
        ];
        if self.client.cloud == Cloud::Google {
            headers.push(("content-type".into(), "application/octet-stream".into()));
        }
        headers
    }

    fn put(&self, key: &str) -> Call {
        let mut call = Call::new(Method::PUT, key);
        call.creates = true;
        match self.client.cloud {
            Cloud::Azure => call.header("x-ms-blob-type", "BlockBlob"),
            _ => call,
        }
    }

    fn folder(&self, name: &Path) -> Fallible<String> {
        let key = below(&self.root, name)?;
        Ok(if key.is_empty() || key.ends_with('/') { key } else { key + "/" })
    }

    fn put_probe(&self, folder: &Path) -> Fallible<Call> {
        let call = self.put(&self.key(&folder.join(&self.probe))?);
        Ok(match self.client.wants_checksums() {
            true => call.header("content-md5", BASE64_STANDARD.encode(Md5::digest([]))),
            false => call,
        })
    }

    async fn remove_probe(&self, folder: &Path) -> Fallible<()> {
        match self.remove(&folder.join(&self.probe)).await {
            // Uploading needs no right to delete.
            Err(Fault::Fatal(_)) => Ok(()),
            result => result,
        }
    }

    /// Whether the store refuses to make one object twice.
    async fn try_condition(&self) -> Fallible<bool> {
        let (folder, mut is_refused) = (Path::new(DRAFTS), false);
        let mut call = exclusive::if_free(self.client.cloud, self.put_probe(folder)?);
        // MinIO hangs up after such a refusal without saying so, which would fail the next request.
        call.ends_connection = true;
        // Three times, as the leader may sweep the probe away once.
        for _ in 0..3 {
            match probe::write(&self.client, &call).await? {
                Ok(answer) => self.read_to_end(answer).await?,
                Err(refusal) if says_taken(&refusal) => {
                    is_refused = true;
                    break;
                }
                Err(refusal) if rejects_condition(&refusal) => return Ok(false),
                Err(refusal) => return Err(refusal.into()),
            }
        }
        self.remove_probe(folder).await.map(|()| is_refused)
    }

    /// Gives `call` these bytes of the file. Returns their MD5 too, where the store needs it.
    async fn load(
        &self,
        mut call: Call,
        file: &Arc<Outgoing>,
        range: Range<u64>,
    ) -> Fallible<(Call, Option<String>, SemaphorePermit<'_>)> {
        let length = range.end - range.start;
        // A part is read twice, to hash it and to send it. Keeping it in memory is no faster.
        let is_streamed = file.size > PART;
        // Bodies of mixed sizes leave gaps in the heap that are about as large again.
        let cost = if is_streamed { length.min(PART) } else { 2 * length };
        let memory = self.memory.acquire_many(cost.div_ceil(1 << 20) as u32).await;
        let memory = memory.map_err(|_| Fault::Cancelled)?;
        let is_s3 = self.client.cloud == Cloud::S3;
        let mut sha256 = is_s3.then(|| digest::Context::new(&digest::SHA256));
        // S3 checks the SHA-256 that is signed.
        let mut md5 = (!is_s3 || self.client.wants_checksums()).then(Md5::new);
        let piece = if is_streamed { CHUNK as u64 } else { PART };
        // In steps, so that a stop need not wait for a huge part.
        for start in (range.start..range.end.max(1)).step_by(PART as usize) {
            let (file, end) = (file.clone(), range.end.min(start + PART));
            let step = move || {
                let mut bytes = Vec::new();
                for start in (start..end).step_by(piece as usize) {
                    bytes = file.read(start, piece.min(end - start) as usize)?;
                    sha256.iter_mut().for_each(|sum| sum.update(&bytes));
                    md5.iter_mut().for_each(|sum| sum.update(&bytes));
                }
                let body = if is_streamed { Vec::new() } else { bytes };
                file.confirm().map(|()| (body.into(), sha256, md5))
            };
            (call.body, sha256, md5) = tokio::task::spawn_blocking(step).await??;
        }
        call.body_on_disk = is_streamed.then(|| (file.clone(), range));
        call.sha256 = sha256.map(digest::Context::finish);
        let md5 = md5.map(Md5::finalize);
        if let Some(md5) = md5 {
            call = call.header("content-md5", BASE64_STANDARD.encode(md5));
        }
        Ok((call, md5.map(hex::encode), memory))
    }

    /// Retries for as long as this part or any other makes progress.
    async fn retry_part<T, F>(&self, mut attempt: impl FnMut(u32) -> F) -> Fallible<T>
    where
        F: Future<Output = Fallible<T>>,
    {
        let Client { name, limits, warnings, .. } = &*self.client;
        let (mut backoff, mut seen, mut idle_timeouts) = (Backoff::new(limits), None, 1);
        loop {
            let fault = match attempt(idle_timeouts).await {
                Ok(value) => {
                    self.arrivals.fetch_add(1, Relaxed);
                    return Ok(value);
                }
                Err(fault) => fault,
            };
            let arrivals = self.arrivals.load(Relaxed);
            if seen.replace(arrivals).is_some_and(|seen| seen != arrivals) {
                backoff.renew();
            }
            idle_timeouts = MOST_IDLE_TIMEOUTS.min(2 * idle_timeouts);
            backoff.pause(fault, name, warnings).await?;
        }
    }

    /// Returns the part's tag.
    async fn send_part(
        &self,
        call: Call,
        file: &Arc<Outgoing>,
        range: Range<u64>,
    ) -> Fallible<String> {
        let (call, md5, _memory) = self.load(call, file, range).await?;
        let (call, md5) = (&call, &md5);
        self.retry_part(|idle_timeouts| async move {
            let (client, mut call) = (&self.client, call.clone());
            call.idle_timeouts = idle_timeouts;
            // Other bytes would be refused at every try.
            call.body_on_disk.as_ref().map_or(Ok(()), |(file, _)| file.confirm())?;
            let answer = match client.ask(&call).await? {
                Err(refusal) if refusal.code == "NoSuchUpload" => return Err(parts::lost()),
                answer => answer?,
            };
            let tag = match client.cloud {
                Cloud::Azure => md5.clone(),
                _ => header_text(answer.headers(), "etag").map(Into::into),
            };
            self.read_to_end(answer).await?;
            tag.ok_or_else(no_tag)
        })
        .await
    }

    /// Reads an answer to its end, so that its connection is used again.
    async fn read_to_end(&self, answer: Response) -> Fallible<()> {
        Refusal::in_body(&self.client.text(answer).await?).map_or(Ok(()), |it| Err(it.into()))
    }

    async fn copy_in_parts(&self, from: &Response, source: &str, to: &str) -> Fallible<()> {
        let size = Entry::answered("", from).size.unwrap_or(0);
        let kept = from.headers().iter().filter(|(name, _)| {
            let name = name.as_str();
            name.starts_with("x-amz-meta-") || matches!(name, "content-type" | "content-encoding")
        });
        let kept = kept.filter_map(|(name, it)| Some((name.to_string(), it.to_str().ok()?.into())));
        let mut upload = Upload::begin(&self.client, to, size, kept.collect()).await?;
        let tag = header_text(from.headers(), "etag").unwrap_or("*");
        let copies = parts::layout(size, COPIED_PART).enumerate().map(|(index, range)| {
            let call = upload.part(index).header("x-amz-copy-source", source);
            let call = call.header("x-amz-copy-source-if-match", tag);
            let call = call.header("x-amz-copy-source-range", net::byte_range(&range));
            self.retry_part(move |_| {
                let call = call.clone();
                async move {
                    let answer = parts::wait_for(&self.client, call, "CopyPartResult").await??;
                    xml::text_of(&answer, "ETag").ok_or_else(no_tag)
                }
            })
        });
        let copies = futures::stream::iter(copies.collect::<Vec<_>>());
        upload.tags = copies.buffered(self.client.limits.connections).try_collect().await?;
        let Client { name, limits, warnings, .. } = &*self.client;
        let mut backoff = Backoff::new(limits);
        while let Err(fault) = upload.publish().await {
            backoff.pause(fault, name, warnings).await?;
        }
        Ok(())
    }

    /// Azure may go on copying after it has answered.
    async fn copy_blob(&self, call: Call, to: &str) -> Fallible<()> {
        let mut answer = self.client.send(&call).await?;
        loop {
            match header_text(answer.headers(), "x-ms-copy-status") {
                None | Some("success") => return Ok(()),
                Some("pending") => tokio::time::sleep(COPY_POLL).await,
                Some(other) => return Err(Fault::Retryable(format!("the copy has {other}"))),
            }
            let found = self.client.retry(|| wire::head(&self.client, to)).await?;
            answer = found.ok_or_else(|| Fault::Retryable("the copy is gone".into()))?;
        }
    }
}

#[async_trait]
impl Sink for BucketSink {
    async fn try_writing(&self, folder: &Path) -> Fallible<()> {
        self.read_to_end(probe::write(&self.client, &self.put_probe(folder)?).await??).await?;
        self.remove_probe(folder).await
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        // A name that can be no key fails when it is sent, and holds back no other.
        let keys: Vec<_> = names.iter().map(|name| self.key(name).ok()).collect();
        let found =
            existing::find(&self.client, keys.iter().flatten().map(|it| &**it).collect()).await?;
        let objects = names.iter().zip(&keys).map(|(name, key)| {
            let (entry, name) = (found.get(key.as_ref()?)?, name.to_str()?);
            let object = tree::object(&entry.key.strip_suffix(name)?.into(), name, entry);
            Some(Object { version: entry.md5.clone().or(object.version.clone()), ..object })
        });
        Ok(objects.collect())
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        if stored.size != Some(file.size) {
            return Ok(false);
        }
        let version = stored.version.as_deref().unwrap_or_default();
        match existing::holds(&self.client, &stored.key(), version, file).await {
            // Credentials may allow listing and writing, but not reading.
            Err(fault) if fault.is_refusal() => Ok(false),
            result => result,
        }
    }

    async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
        sent: OnSent<'_>,
    ) -> Drafted<'_> {
        let key = self.key(name)?;
        if file.size <= PART {
            let file = file.clone();
            return Ok(Box::new(Small {
                sink: self,
                file,
                key,
                idle_timeouts: 1,
                in_doubt: false,
            }));
        }
        let mut upload = Upload::begin(&self.client, &key, file.size, self.metadata(file)).await?;
        if let Some(note) = draft.map(|draft| self.key(draft)).transpose()? {
            upload.leave_note(self.put(&note), note).await;
        }
        let parts: Vec<_> = parts::layout(file.size, PART).enumerate().collect();
        let sending = futures::stream::iter(parts).map(|(index, range)| {
            let (call, length) = (upload.part(index), range.end - range.start);
            async move {
                let tag = self.send_part(call, file, range).await?;
                sent(length);
                Ok::<_, Fault>((index, tag))
            }
        });
        let at_once =
            self.client.limits.connections.min((MEMORY_MIB << 20).div_ceil(PART) as usize);
        match sending.buffer_unordered(at_once).try_collect::<Vec<_>>().await {
            Ok(mut tags) => {
                tags.sort_unstable();
                upload.tags = tags.into_iter().map(|(_, tag)| tag).collect();
                Ok(Box::new(upload))
            }
            Err(fault) => {
                Box::new(upload).discard().await;
                Err(fault)
            }
        }
    }

    async fn remove_draft(&self, draft: &Path, name: &Path) -> Fallible<()> {
        let note = self.client.send(&Call::new(Method::GET, &self.key(draft)?)).await?;
        let id = self.client.text(note).await?;
        // Without an id the request would remove the object itself.
        if !id.trim().is_empty() {
            let abort = Call::new(Method::DELETE, &self.key(name)?).query("uploadId", id);
            if let Err(refusal) = self.client.ask(&abort).await?
                && let fault @ Fault::Retryable(_) = refusal.into()
            {
                return Err(fault);
            }
        }
        self.remove(draft).await
    }

    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>> {
        let folder = self.folder(folder)?;
        let child = |entry: Entry| {
            let mut names = entry.key.strip_prefix(&folder)?.split('/');
            let name = names.next().filter(|name| !name.is_empty())?.into();
            Some(Child { name, is_folder: entry.is_folder || names.next().is_some() })
        };
        Ok(wire::list_level(&self.client, &folder).await?.into_iter().filter_map(child).collect())
    }

    async fn reader(&self) -> Fallible<Reader> {
        let store = Box::new(Bucket::new((self.client.clone(), self.root.clone()))?);
        Ok(Reader { store, base: self.folder(Path::new(""))?.into(), has_ranges: true })
    }

    /// Azure takes no control character, turns `\` into `/`, and drops a dot at the end.
    fn takes(&self, name: &Path) -> bool {
        let is_odd = |key: &str| key.contains('\\') || key.ends_with('.') || key.contains("./");
        self.key(name).is_ok_and(|key| {
            key.len() <= LONGEST_KEY
                && !key.contains(char::is_control)
                && !(self.client.cloud == Cloud::Azure && is_odd(&key))
        })
    }

    async fn guards_names(&self) -> Fallible<bool> {
        let once = || self.client.retry(|| self.try_condition());
        self.guards_names.get_or_try_init(once).await.copied()
    }

    fn pace(&self) -> Pace {
        Pace { shares_memory: true, ..Pace::USUAL }
    }

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        let (from, to) = (self.key(name)?, self.key(to)?);
        let Some(found) = wire::head(&self.client, &from).await? else { return Ok(()) };
        let source = self.client.copy_source(&from).await?;
        let size = Entry::answered(&from, &found).size.unwrap_or(0);
        let mut call = Call::new(Method::PUT, &to)
            .header(format!("{}-copy-source", self.client.prefix()), &source);
        call.creates = true;
        match self.client.cloud {
            Cloud::Azure => within(parts::LONGEST_JOIN, self.copy_blob(call, &to)).await?,
            Cloud::S3 if size > LARGEST_COPY => self.copy_in_parts(&found, &source, &to).await,
            _ => Ok(parts::wait_for(&self.client, call, "CopyObjectResult").await?.map(drop)?),
        }
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        match self.client.ask(&Call::new(Method::DELETE, &self.key(name)?)).await? {
            Err(refusal) if refusal.status == StatusCode::NOT_FOUND => Ok(()),
            answer => self.read_to_end(answer?).await,
        }
    }
}

fn no_tag() -> Fault {
    Error::settings("the store gave a part no ETag").into()
}

/// A file that one request uploads. That shows it at once, so it is sent only when it is published.
struct Small<'a> {
    sink: &'a BucketSink,
    file: Arc<Outgoing>,
    key: String,
    idle_timeouts: u32,
    /// Whether a request to upload it may have been carried out.
    in_doubt: bool,
}

impl Small<'_> {
    async fn put(&mut self, call: Call) -> Answer<()> {
        let Self { sink, file, idle_timeouts, in_doubt, .. } = self;
        let call = call.headers(&sink.metadata(file));
        let (mut call, _, _memory) = sink.load(call, file, 0..file.size).await?;
        call.idle_timeouts =
            std::mem::replace(idle_timeouts, MOST_IDLE_TIMEOUTS.min(2 * *idle_timeouts));
        *in_doubt = true;
        match sink.client.ask(&call).await? {
            Ok(answer) => sink.read_to_end(answer).await.map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    /// Whether the object at the key, if there is one, is this very upload's.
    async fn is_own(&self, was_sent: bool) -> Fallible<Option<bool>> {
        let (client, file) = (&self.sink.client, &self.file);
        let Some(found) = exclusive::occupant(client, &self.key).await? else { return Ok(None) };
        Ok(Some(match found.stamp {
            Some(stamp) => stamp == file.stamp,
            None if !was_sent || found.entry.size != Some(file.size) => false,
            None => existing::holds(client, &self.key, "", file).await?,
        }))
    }
}

#[async_trait]
impl Draft for Small<'_> {
    async fn publish(&mut self) -> Fallible<()> {
        Ok(self.put(self.sink.put(&self.key)).await??)
    }

    async fn publish_if_free(&mut self) -> Fallible<bool> {
        let (is_guarded, in_doubt) = (self.sink.guards_names().await?, self.in_doubt);
        if (in_doubt || !is_guarded)
            && let Some(is_own) = self.is_own(in_doubt).await?
        {
            return Ok(is_own);
        }
        let call = self.sink.put(&self.key);
        let call = if is_guarded { exclusive::if_free(self.sink.client.cloud, call) } else { call };
        match self.put(call).await? {
            Ok(()) => Ok(is_guarded || self.is_own(true).await?.unwrap_or(true)),
            // An earlier request may have arrived only now, or a proxy have repeated this one.
            Err(refusal) if says_taken(&refusal) => {
                Ok(self.is_own(in_doubt).await?.unwrap_or(false))
            }
            Err(refusal) => Err(refusal.into()),
        }
    }

    async fn discard(self: Box<Self>) {}
}
