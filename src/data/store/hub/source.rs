//! Lists and reads one commit of a repository.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use reqwest::{Response, StatusCode};
use tracing::info;
use url::Url;

use super::cache::{self, Cache};
use super::links::Links;
use super::repository::{GIT_BLOB, Repository, SHA256, Selection};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::net;
use crate::data::store::digest::Digest;
use crate::data::store::object::{Listing, Object, split_key};
use crate::data::store::reading::{Body, Store, cut};

pub struct Hub {
    repository: Repository,
    /// Set if the destination is a folder of the hub's cache.
    cache: Option<Cache>,
    /// The one that was listed.
    commit: Mutex<String>,
    links: Links,
}

impl Hub {
    pub fn new(repository: Repository, cache: Option<Cache>) -> Self {
        Self { repository, cache, commit: Mutex::default(), links: Links::default() }
    }

    /// `None` for a ref of the cache, which is no file of the repository.
    fn url_of(&self, object: &Object) -> Option<Url> {
        let path = if self.cache.is_some() { cache::origin(object)?.into() } else { object.key() };
        Some(self.repository.file_url(&self.commit.lock(), &path))
    }
}

#[async_trait]
impl Store for Hub {
    async fn list(&self) -> Fallible<Listing> {
        let (url, commit) = (&self.repository.url, self.repository.resolve().await?);
        let selection = self.repository.select(&commit).await?;
        if url.revision != commit {
            info!("{}@{} is commit {commit}", url.repository, url.revision);
        }
        self.commit.lock().clone_from(&commit);
        let in_cache = |files| Listing::Folder(cache::objects(&url.revision, &commit, files));
        Ok(match selection {
            Selection::One(file) if self.cache.is_some() => in_cache(vec![file]),
            Selection::Below(_, files) if self.cache.is_some() => in_cache(files),
            Selection::One(file) => Listing::One(file.object(&split_key(&url.path).0.into())),
            Selection::Below(base, files) => {
                let base = base.into();
                Listing::Folder(files.into_iter().map(|file| file.object(&base)).collect())
            }
        })
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let Some(url) = self.url_of(object) else {
            let commit = Bytes::from(self.commit.lock().clone());
            return Ok(cut(stream::iter([Ok(commit)]).boxed(), 0, range));
        };
        if let Some(body) = self.cache.as_ref().and_then(|it| it.read(object, range.clone())) {
            return Ok(body);
        }
        let client = &self.repository.client;
        let answer = match Some(range.end - range.start) == object.size {
            true => client.successful(client.ask(url, None).await?)?,
            false => self.links.get(client, url, &range).await?,
        };
        body(answer, object, range)
    }

    async fn expect(&self, objects: &[&Object]) -> Fallible<()> {
        for object in objects {
            if let Some((cache, digest)) = self.cache.as_ref().zip(self.digest(object)) {
                cache.look_for(object, digest).await;
            }
        }
        Ok(())
    }

    fn digest(&self, object: &Object) -> Option<Digest> {
        let version = object.version.as_deref()?;
        let bytes = |kind| hex::decode(version.strip_prefix(kind)?).ok();
        match bytes(SHA256) {
            Some(bytes) => bytes.try_into().ok().map(Digest::Sha256),
            None => bytes(GIT_BLOB)?.try_into().ok().map(Digest::GitBlob),
        }
    }

    /// A commit never changes. But the object has arrived, so its link only takes up memory.
    async fn confirm(&self, object: &Object) -> Fallible<()> {
        self.url_of(object).inspect(|url| self.links.forget(url));
        Ok(())
    }
}

fn body(answer: Response, object: &Object, wanted: Range<u64>) -> Fallible<Body> {
    // Any server may answer a request for a range with the whole.
    let (sent, size) = match net::content_range(answer.headers()) {
        Some((sent, size)) if answer.status() == StatusCode::PARTIAL_CONTENT => (sent, Some(size)),
        _ => (0..u64::MAX, answer.content_length()),
    };
    if let Some((size, listed)) = size.zip(object.size).filter(|(size, listed)| size != listed) {
        return Err(Error::data(format!("the hub lists {listed} bytes, but {size} are sent"))
            .hint("check HF_ENDPOINT, and that no proxy sends a page in its place")
            .into());
    }
    if sent.start > wanted.start {
        return Err(Fault::Retryable("the server sent another range than was asked for".into()));
    }
    let body = answer.bytes_stream().map_err(net::request_fault).boxed();
    // A body that is read to its end leaves its connection for the next range.
    let is_exact = sent == wanted || (wanted.start == 0 && size == Some(wanted.end));
    Ok(if is_exact { body } else { cut(body, sent.start, wanted) })
}
