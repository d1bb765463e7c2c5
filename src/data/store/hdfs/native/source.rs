//! Reads HDFS over its own protocol, with no Java.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use hdfs_native::Client;
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileReader;
use parking_lot::Mutex;

use super::namenodes::NameNodes;
use super::open_files::OpenFiles;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::store::hdfs::faults::fault;
use crate::data::store::hdfs::path::with_slash;
use crate::data::store::object::{Listing, Object, glob_base, split_key};
use crate::data::store::reading::{Body, Store};

/// Each read may queue 6 MiB inside the library.
const MOST_CONNECTIONS: usize = 16;
const LISTINGS_AT_ONCE: usize = 8;
/// The library waits twice for each of three replicas before it gives up.
pub const IDLE_TIMEOUTS_OF_A_BLOCK: u32 = 7;

pub struct NativeSource {
    namenodes: Arc<NameNodes>,
    path: String,
    /// The block locations of the files under way, so that each range need not ask for them.
    readers: Arc<Mutex<HashMap<String, Arc<FileReader>>>>,
}

impl NativeSource {
    pub fn new(namenodes: Arc<NameNodes>, path: String) -> Self {
        Self { namenodes, path, readers: Arc::default() }
    }

    pub async fn children(&self, folder: String) -> Fallible<Vec<FileStatus>> {
        let listing = self.namenodes.client()?.list_status_iter(&folder, false);
        let mut children = Vec::new();
        while let Some(child) =
            self.namenodes.call(|_| async { listing.next().await.transpose() }).await?
        {
            children.push(child);
        }
        Ok(children)
    }
}

#[async_trait]
impl Store for NativeSource {
    async fn list(&self) -> Fallible<Listing> {
        let (base, found) = match (self.namenodes.status(&self.path).await, glob_base(&self.path)) {
            (Ok(status), _) if !status.isdir => {
                return Ok(Listing::One(object(&split_key(&self.path).0.into(), &status)));
            }
            (Ok(_), _) => (with_slash(&self.path), self.children(self.path.clone()).await?),
            (Err(fault), Some(base)) if fault.is_about_data() => {
                let glob = |client: Client| async move { client.glob_status(&self.path).await };
                let limit = 10 * self.namenodes.limits.idle_timeout;
                (base.to_owned(), self.namenodes.call_within(limit, glob).await?)
            }
            (Err(fault), _) => return Err(fault),
        };
        let (base, mut objects, mut folders) = (Arc::from(base), Vec::new(), Vec::new());
        let mut listings = futures::stream::FuturesUnordered::new();
        let mut found = Some(found);
        while let Some(statuses) = found {
            for status in statuses {
                objects.push(object(&base, &status));
                folders.extend(status.isdir.then_some(status.path));
            }
            while listings.len() < LISTINGS_AT_ONCE
                && let Some(folder) = folders.pop()
            {
                listings.push(self.children(folder));
            }
            found = listings.try_next().await?;
        }
        Ok(Listing::Folder(objects))
    }

    async fn expect(&self, objects: &[&Object]) -> Fallible<()> {
        let open_files = OpenFiles { namenodes: &self.namenodes, limits: self.namenodes.limits };
        open_files.refuse(open_files.among(objects).await?).await
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let key = &object.key();
        let known = self.readers.lock().get(key).cloned();
        let reader = match known {
            Some(reader) => reader,
            None => {
                let opened = self.namenodes.call(async |client| client.read(key).await).await;
                let reader = Arc::new(opened.map_err(Fault::changed_if_absent)?);
                self.readers.lock().insert(key.clone(), reader.clone());
                reader
            }
        };
        // The library panics on a range past the end.
        let length = reader.file_length() as u64;
        if object.size.is_some_and(|size| size != length) {
            return Err(Fault::Changed);
        }
        let range = if object.ranged { range } else { 0..length };
        let body =
            reader.read_range_stream(range.start as usize, (range.end - range.start) as usize);
        let (readers, key) = (self.readers.clone(), key.clone());
        Ok(body
            .map_err(move |error| {
                // A reader shuns the DataNodes that failed it; the retry should try them all afresh.
                readers.lock().remove(&key);
                fault(error)
            })
            .boxed())
    }

    async fn confirm(&self, listed: &Object) -> Fallible<()> {
        self.readers.lock().remove(&listed.key());
        if listed.version.is_none() {
            return Ok(());
        }
        let now = self.namenodes.status(&listed.key()).await.map_err(Fault::changed_if_absent)?;
        let now = object(&listed.base, &now);
        let is_same = (now.size, &now.version) == (listed.size, &listed.version);
        if is_same { Ok(()) } else { Err(Fault::Changed) }
    }

    fn connections(&self, allowed: usize) -> usize {
        allowed.min(MOST_CONNECTIONS)
    }

    fn silence(&self, idle_timeout: Duration) -> Duration {
        IDLE_TIMEOUTS_OF_A_BLOCK * idle_timeout
    }
}

pub fn object(base: &Arc<str>, status: &FileStatus) -> Object {
    let name = status.path.strip_prefix(&**base).unwrap_or(&status.path);
    if status.isdir {
        return Object::folder(name);
    }
    Object {
        name: name.into(),
        base: base.clone(),
        size: Some(status.length as u64),
        version: Some(status.modification_time.to_string()),
        ranged: true,
        time: Some(Time::from_millis(status.modification_time as i64)),
        ..Object::default()
    }
}
