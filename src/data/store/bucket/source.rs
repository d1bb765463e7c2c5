//! Lists and reads a bucket.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use reqwest::{Method, Response, StatusCode};

use super::client::{Answer, Call, Client, Cloud, refuse_dots};
use super::tree::{self, Tree};
use super::wire::{self, Entry};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::format::encoding;
use crate::data::net::{self, header_text};
use crate::data::store::glob::Glob;
use crate::data::store::object::{Listing, Object, split_key};
use crate::data::store::reading::{Body, Store, cut};

/// Appended to the version of an object that is decoded, so that no encoded copy passes for it.
const DECODED: &str = " decoded";

pub struct Bucket {
    client: Arc<Client>,
    path: String,
    /// Google's servers decode an object for a client that does not accept gzip. Others may
    /// compress for one that does, so it is accepted only where it has to be.
    accepts_gzip: AtomicBool,
    odd_keys: Mutex<HashMap<PathBuf, String>>,
    encoded: Mutex<HashSet<PathBuf>>,
    streamed: Mutex<HashSet<PathBuf>>,
    /// From the metadata of the objects under way.
    times: Mutex<HashMap<PathBuf, Time>>,
}

impl Bucket {
    pub fn new((client, path): (Arc<Client>, String)) -> Fallible<Self> {
        refuse_dots(&path)?;
        let accepts_gzip = AtomicBool::new(client.cloud == Cloud::Google);
        let (odd_keys, encoded, streamed, times) = Default::default();
        Ok(Self { client, path, accepts_gzip, odd_keys, encoded, streamed, times })
    }

    /// The object, the folder or the matches at `path`, whichever is found first.
    async fn find(&self, path: &str) -> Fallible<Option<Listing>> {
        let (mut exact, mut refused) = (None, false);
        let is_key = !path.is_empty() && !path.ends_with('/');
        // The key itself comes first, as that needs no permission to list.
        if is_key {
            match self.ask(Call::new(Method::HEAD, path), None).await? {
                Ok(answer) => exact = single(path, &answer),
                Err(refusal) if refusal.status == StatusCode::NOT_FOUND => {}
                Err(refusal) => match refusal.into() {
                    // A policy may open `path/*` and not `path`.
                    Fault::Fatal(_) => refused = true,
                    fault => return Err(fault),
                },
            }
        }
        if let Some(object) = exact.take_if(|object| object.size != Some(0)) {
            return Ok(Some(Listing::One(object)));
        }
        let folder = if is_key { format!("{path}/") } else { path.into() };
        let mut tree = Tree::new(&folder);
        match (self.walk(&mut tree, &folder, None).await, exact) {
            // An empty object may mark a folder.
            (Ok(()), _) if !tree.is_empty() => return self.folder(tree).map(Some),
            (Err(fault), Some(_)) if !fault.is_refusal() || !tree.is_empty() => return Err(fault),
            (_, Some(empty)) => return Ok(Some(Listing::One(empty))),
            (result, None) => result?,
        }
        if let Some(glob) =
            Glob::new(path).or_else(|why| if refused { Ok(None) } else { Err(why) })?
        {
            let mut tree = Tree::new(&glob.base);
            for prefix in &glob.prefixes {
                self.walk(&mut tree, prefix, Some(&glob)).await?;
            }
            if !tree.is_empty() {
                return self.folder(tree).map(Some);
            }
        }
        if !refused {
            return Ok(None);
        }
        // The answer to a HEAD has no body to say why.
        match self.ask(Call::new(Method::GET, path), None).await? {
            Ok(answer) => Ok(single(path, &answer).map(Listing::One)),
            Err(refusal) if refusal.status == StatusCode::NOT_FOUND => Ok(None),
            Err(refusal) => Err(refusal.into()),
        }
    }

    async fn walk(&self, tree: &mut Tree, prefix: &str, glob: Option<&Glob>) -> Fallible<()> {
        let add = |entry: Entry| {
            if glob.is_none_or(|glob| glob.matches(&entry.key)) {
                tree.add(entry);
            }
        };
        wire::list(&self.client, prefix, usize::MAX, add).await.map(drop)
    }

    fn folder(&self, tree: Tree) -> Fallible<Listing> {
        let (objects, odd_keys) = tree.finish()?;
        *self.odd_keys.lock() = odd_keys;
        Ok(Listing::Folder(objects))
    }

    /// Asks for an object's bytes as they are stored, which have the size that was `listed`.
    async fn ask(&self, mut call: Call, listed: Option<u64>) -> Answer {
        call.accepts_gzip = self.accepts_gzip.load(Relaxed);
        let answer = self.client.ask(&call).await?;
        let looks_decoded = answer.as_ref().is_ok_and(|answer| {
            let size = Entry::answered("", answer).size;
            was_decoded(answer) || size.is_none() || listed.is_some_and(|it| size != Some(it))
        });
        if call.accepts_gzip || !looks_decoded {
            return Ok(answer);
        }
        self.accepts_gzip.store(true, Relaxed);
        call.accepts_gzip = true;
        self.client.ask(&call).await
    }
}

#[async_trait]
impl Store for Bucket {
    async fn list(&self) -> Fallible<Listing> {
        // `s3://bucket//key` is most often a slip, but a key may start with a slash.
        let mut found = self.find(self.path.strip_prefix('/').unwrap_or(&self.path)).await?;
        if found.is_none() && self.path.starts_with('/') {
            found = self.find(&self.path).await?;
        }
        Ok(found.unwrap_or(Listing::Folder(Vec::new())))
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let name = &object.name;
        let key = self.odd_keys.lock().get(name).cloned().unwrap_or_else(|| object.key());
        let was_streamed = !object.ranged || self.is_streamed(object);
        let whole = was_streamed || Some(range.end - range.start) == object.size;
        let mut call = Call::new(Method::GET, &key);
        if !whole {
            call = call.header("range", net::byte_range(&range));
        }
        let answer = match self.ask(call, object.size).await? {
            Err(refusal) if refusal.status == StatusCode::NOT_FOUND => return Err(Fault::Changed),
            answer => answer?,
        };
        let (found, decoded) = (Entry::answered(&key, &answer), was_decoded(&answer));
        let listed = object.version.as_deref().map(|it| it.trim_end_matches(DECODED));
        let other_size = found.size.zip(object.size).is_some_and(|(now, listed)| now != listed);
        if (listed.is_some() && found.version.as_deref() != listed) || (other_size && !decoded) {
            return Err(Fault::Changed);
        }
        if decoded && !encoding::must_be_undone(name, "gzip") {
            let error = Error::data("its name says gzip, but the store sends it only decompressed");
            return Err(error.hint("remove its Content-Encoding").into());
        }
        let encoded = encoding::must_be_undone(name, content_encoding(&answer));
        if encoded {
            self.encoded.lock().insert(name.clone());
        }
        let kept = wire::metadata(&self.client, answer.headers(), "mtime");
        if let Some(time) = kept.and_then(wire::parse_mtime) {
            self.times.lock().insert(name.clone(), time);
        }
        let partial = answer.status() == StatusCode::PARTIAL_CONTENT;
        let start =
            net::content_range(answer.headers()).filter(|_| partial).map_or(0, |it| it.0.start);
        let from_the_start = was_streamed || range.start == 0;
        let is_stream = !partial && (!whole || decoded || found.size.is_none());
        if start > range.start || (partial && was_streamed) || (decoded && !from_the_start) {
            return Err(Fault::Retryable("the store sent another range than was asked for".into()));
        }
        // Where nothing marks the end, a dropped connection looks like it.
        let marked = found.size.is_some() || answer.headers().contains_key("transfer-encoding");
        let body = answer.bytes_stream().map_err(net::request_fault).boxed();
        if was_streamed || (is_stream && from_the_start) {
            self.streamed.lock().insert(name.clone());
            let least = object.size.filter(|_| !marked && !decoded);
            return Ok(at_least(least.unwrap_or(0), body));
        }
        Ok(if is_stream || start < range.start { cut(body, start, range) } else { body })
    }

    fn is_encoded(&self, object: &Object) -> bool {
        self.encoded.lock().contains(&object.name)
    }

    fn time(&self, object: &Object) -> Option<Time> {
        self.times.lock().remove(&object.name).or(object.time)
    }

    fn is_streamed(&self, object: &Object) -> bool {
        self.streamed.lock().contains(&object.name)
    }
}

fn single(key: &str, answer: &Response) -> Option<Object> {
    let (mut entry, (base, name)) = (Entry::answered(key, answer), split_key(key));
    if was_decoded(answer) {
        entry.size = None;
    }
    // A tar unpacks to the same either way.
    if encoding::must_be_undone(Path::new(name), content_encoding(answer))
        && !name.ends_with(".tar")
    {
        entry.version = entry.version.map(|version| version + DECODED);
    }
    (!entry.is_folder).then(|| tree::object(&base.into(), name, &entry))
}

fn content_encoding(answer: &Response) -> &str {
    header_text(answer.headers(), "content-encoding").unwrap_or_default()
}

/// Whether the store says that it has undone the encoding itself.
fn was_decoded(answer: &Response) -> bool {
    let stored = header_text(answer.headers(), "x-goog-stored-content-encoding");
    stored.is_some_and(encoding::is_gzip) && !encoding::is_gzip(content_encoding(answer))
}

fn at_least(size: u64, body: Body) -> Body {
    let pieces = futures::stream::try_unfold((body, size), |(mut body, left)| async move {
        match body.try_next().await? {
            Some(bytes) => {
                let left = left.saturating_sub(bytes.len() as u64);
                Ok(Some((bytes, (body, left))))
            }
            None if left > 0 => Err(Fault::closed_early()),
            None => Ok(None),
        }
    });
    pieces.boxed()
}
