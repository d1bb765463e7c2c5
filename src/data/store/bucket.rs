//! S3, Google Cloud Storage and Azure Blob Storage, through `object_store`.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path as Key;
use object_store::{GetOptions, MultipartUpload, ObjectMeta, ObjectStoreExt, PutPayload};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::clouds::Client;
use super::{Body, Listing, Object, Purpose, Store, below, split_key};
use crate::data::fault::{Attempt, Fault, OnDisk};
use crate::data::folders::Time;
use crate::data::limits::Limits;
use crate::data::location::{Address, Cloud};
use crate::data::progress::Progress;
use crate::data::transfer::within;
use crate::error::Error;
use crate::host::Facts;

const UPLOAD_PART: u64 = 8 << 20;
/// S3 allows 10,000.
const MOST_PARTS: u64 = 9_000;
const UPLOAD_MEMORY_MIB: u64 = 128;
/// How Hadoop and EMR mark a folder.
const FOLDER_SUFFIX: &str = "_$folder$";

pub struct Bucket {
    client: Arc<Client>,
    path: String,
    limits: Limits,
    upload_memory: Semaphore,
}

impl Bucket {
    pub fn new(
        cloud: Cloud,
        at: &Address,
        purpose: Purpose,
        facts: &Facts,
        limits: Limits,
    ) -> Attempt<Self> {
        let (path, sas) = match at.path.split_once('?') {
            Some((path, query)) if cloud == Cloud::Azure && query.contains("sig=") => {
                (path, Some(query))
            }
            _ => (at.path.as_str(), None),
        };
        let uploading = matches!(purpose, Purpose::Upload);
        let client = Arc::new(Client::new(cloud, &at.authority, sas, uploading, facts, limits)?);
        Ok(Self {
            client,
            path: path.into(),
            limits,
            upload_memory: Semaphore::new(UPLOAD_MEMORY_MIB as usize),
        })
    }

    async fn head(&self, key: &Key) -> Attempt<ObjectMeta> {
        let store = self.client.store();
        within(self.limits.idle_timeout, store.head(key))
            .await?
            .map_err(|error| self.client.fault(error))
    }

    async fn list_folder(&self, prefix: &Key) -> Attempt<Vec<Object>> {
        let base: Arc<str> = if prefix.is_root() { "".into() } else { format!("{prefix}/").into() };
        let (mut listing, mut objects) = (self.client.store().list(Some(prefix)), Vec::new());
        while let Some(found) = within(self.limits.idle_timeout, listing.next()).await? {
            let found = found.map_err(|error| self.client.fault(error))?;
            objects.extend(object(&base, &found));
        }
        self.find_markers(&mut objects).await?;
        Ok(objects)
    }

    /// The listing drops the slash that ends a folder marker's key, so a marker looks like an empty file.
    async fn find_markers(&self, objects: &mut [Object]) -> Attempt<()> {
        let folders: HashSet<&Path> =
            objects.iter().flat_map(|object| object.name.ancestors().skip(1)).collect();
        let folders: HashSet<PathBuf> = folders.into_iter().map(Path::to_owned).collect();
        let mut checks = FuturesUnordered::new();
        for object in objects.iter_mut().filter(|object| object.size == Some(0)) {
            if let Some(name) = object
                .name
                .to_str()
                .and_then(|name| name.strip_suffix(FOLDER_SUFFIX))
                .filter(|name| !name.is_empty())
            {
                *object = Object::folder(name);
            } else if folders.contains(&object.name) {
                *object = Object::folder(object.name.clone());
            } else {
                checks.push(async move {
                    match self.head(&key(&object.key())?).await {
                        Err(fault) if fault.is_about_data() => {
                            *object = Object::folder(object.name.clone())
                        }
                        found => drop(found?),
                    }
                    Ok::<_, Fault>(())
                });
                if checks.len() >= self.limits.connections {
                    checks.try_next().await?;
                }
            }
        }
        checks.try_collect().await
    }

    async fn read_part(
        &self,
        file: &File,
        path: &Path,
        range: Range<u64>,
    ) -> Attempt<(PutPayload, SemaphorePermit<'_>)> {
        let length = range.end - range.start;
        let mebibytes = length.div_ceil(1 << 20).min(UPLOAD_MEMORY_MIB) as u32;
        let memory =
            self.upload_memory.acquire_many(mebibytes).await.map_err(|_| Fault::Cancelled)?;
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, range.start).reading(path)?;
        Ok((bytes.into(), memory))
    }

    async fn put_parts(
        &self,
        upload: &mut dyn MultipartUpload,
        file: &File,
        path: &Path,
        size: u64,
        sent: impl Fn(u64),
    ) -> Attempt<()> {
        let part = UPLOAD_PART.max(size.div_ceil(MOST_PARTS));
        let mut parts = FuturesUnordered::new();
        for start in (0..size).step_by(part as usize) {
            let end = size.min(start + part);
            // The parts under way must go on while this one waits for their memory.
            let mut reading = std::pin::pin!(self.read_part(file, path, start..end));
            let (payload, memory) = loop {
                tokio::select! {
                    Some(done) = parts.next() => sent(done?),
                    read = &mut reading => break read?,
                }
            };
            // A task of its own, so that parts are hashed and encrypted on several cores.
            let sending =
                tokio_util::task::AbortOnDropHandle::new(tokio::spawn(upload.put_part(payload)));
            parts.push(async move {
                let result = sending.await?.map_err(|error| self.client.fault(error));
                drop(memory);
                result.map(|()| end - start)
            });
        }
        while let Some(done) = parts.next().await {
            sent(done?);
        }
        upload.complete().await.map(drop).map_err(|error| self.client.fault(error))
    }
}

#[async_trait]
impl Store for Bucket {
    /// Tries the key itself first, which needs no permission to list.
    async fn list(&self) -> Attempt<Listing> {
        let prefix = key(&self.path)?;
        let mut exact = None;
        if !prefix.is_root() && !self.path.ends_with('/') {
            let base = split_key(prefix.as_ref()).0.into();
            match self.head(&prefix).await {
                Ok(found) => exact = object(&base, &found),
                // A HEAD has no body to explain a refusal; the listing's will.
                Err(Fault::Fatal(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        match exact {
            Some(object) if object.size != Some(0) => Ok(Listing::One(object)),
            // Azure's hierarchical namespace shows a folder as an empty blob.
            Some(empty) => match self.list_folder(&prefix).await {
                Ok(objects) if !objects.is_empty() => Ok(Listing::Folder(objects)),
                Ok(_) | Err(Fault::Fatal(_)) => Ok(Listing::One(empty)),
                Err(fault) => Err(fault),
            },
            None => self.list_folder(&prefix).await.map(Listing::Folder),
        }
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Attempt<Body> {
        let whole = Some(range.end - range.start) == object.size;
        let options = GetOptions { range: (!whole).then(|| range.into()), ..GetOptions::default() };
        let answer = match self.client.store().get_opts(&key(&object.key())?, options).await {
            Ok(answer) => answer,
            Err(object_store::Error::NotFound { .. }) => return Err(Fault::Changed),
            Err(error) => return Err(self.client.fault(error)),
        };
        if Some(version(&answer.meta)) != object.version || Some(answer.meta.size) != object.size {
            return Err(Fault::Changed);
        }
        let client = self.client.clone();
        Ok(answer.into_stream().map_err(move |error| client.fault(error)).boxed())
    }

    async fn put(&self, path: &Path, name: &Path, progress: &Progress) -> Attempt<()> {
        let (key, store) = (key(&below(&self.path, name)?)?, self.client.store());
        let file = File::open(path).reading(path)?;
        let size = file.metadata().reading(path)?.len();
        if size <= UPLOAD_PART {
            let (payload, _memory) = self.read_part(&file, path, 0..size).await?;
            store.put(&key, payload).await.map_err(|error| self.client.fault(error))?;
            progress.add(size);
            return Ok(());
        }
        let mut upload =
            store.put_multipart(&key).await.map_err(|error| self.client.fault(error))?;
        let total = AtomicU64::new(0);
        let sent = |bytes| {
            total.fetch_add(bytes, Relaxed);
            progress.add(bytes);
        };
        let result = self.put_parts(&mut *upload, &file, path, size, sent).await;
        if result.is_err() {
            progress.undo(total.into_inner());
            // Abandoned parts cost money, but the first error is the one to report.
            let _ = within(Duration::from_secs(2), upload.abort()).await;
        }
        result
    }
}

fn key(text: &str) -> Attempt<Key> {
    Key::parse(text)
        .map_err(|cause| Error::settings(format!("the key cannot be used: {cause}")).into())
}

/// Listings and answers differ in how they quote the tag.
fn version(found: &ObjectMeta) -> String {
    match &found.e_tag {
        Some(tag) => tag.trim_start_matches("W/").trim_matches('"').into(),
        None => found.last_modified.timestamp().to_string(),
    }
}

fn object(base: &Arc<str>, found: &ObjectMeta) -> Option<Object> {
    Some(Object {
        name: found.location.as_ref().strip_prefix(&**base)?.into(),
        base: base.clone(),
        size: Some(found.size),
        version: Some(version(found)),
        ranged: true,
        time: Some(Time::from_millis(found.last_modified.timestamp_millis())),
        ..Object::default()
    })
}
