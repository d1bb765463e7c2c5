//! Reads from HDFS.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::file_system::{
    FileSystem, IDLE_TIMEOUTS_OF_A_BLOCK, MOST_CONNECTIONS, Status, StoredFile,
};
use super::open_files;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::store::hdfs::path::with_slash;
use crate::data::store::object::{Listing, Object, glob_base, split_key};
use crate::data::store::reading::{Body, Store};

const LISTINGS_AT_ONCE: usize = 8;

pub struct NativeSource {
    files: Arc<dyn FileSystem>,
    path: String,
    /// The block locations of the files under way, so that each range need not ask for them.
    readers: Arc<Mutex<HashMap<String, Arc<dyn StoredFile>>>>,
}

impl NativeSource {
    pub fn new(files: Arc<dyn FileSystem>, path: String) -> Self {
        Self { files, path, readers: Arc::default() }
    }

    async fn children(&self, folder: String) -> Fallible<Vec<Status>> {
        self.files.children(&folder).await
    }
}

#[async_trait]
impl Store for NativeSource {
    async fn list(&self) -> Fallible<Listing> {
        let (base, found) = match (self.files.status(&self.path).await, glob_base(&self.path)) {
            (Ok(status), _) if !status.is_folder => {
                return Ok(Listing::One(object(&split_key(&self.path).0.into(), &status)));
            }
            (Ok(_), _) => (with_slash(&self.path), self.children(self.path.clone()).await?),
            (Err(fault), Some(base)) if fault.is_about_data() => {
                (base.to_owned(), self.files.glob(&self.path).await?)
            }
            (Err(fault), _) => return Err(fault),
        };
        let (base, mut objects, mut folders) = (Arc::from(base), Vec::new(), Vec::new());
        let mut listings = futures::stream::FuturesUnordered::new();
        let mut found = Some(found);
        while let Some(statuses) = found {
            for status in statuses {
                objects.push(object(&base, &status));
                folders.extend(status.is_folder.then_some(status.path));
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
        open_files::refuse(&*self.files, self.files.open_among(objects).await?).await
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let key = &object.key();
        let known = self.readers.lock().get(key).cloned();
        let reader = match known {
            Some(reader) => reader,
            None => {
                let reader = self.files.open(key).await.map_err(Fault::changed_if_absent)?;
                self.readers.lock().insert(key.clone(), reader.clone());
                reader
            }
        };
        // The library panics on a range past the end.
        let length = reader.size();
        if object.size.is_some_and(|size| size != length) {
            return Err(Fault::Changed);
        }
        let range = if object.ranged { range } else { 0..length };
        let (readers, key) = (self.readers.clone(), key.clone());
        let forget = move |fault: Fault| {
            // A reader shuns the DataNodes that failed it; the retry should try them all afresh.
            readers.lock().remove(&key);
            fault.changed_if_absent()
        };
        Ok(reader.read(range).await.map_err(&forget)?.map_err(forget).boxed())
    }

    async fn confirm(&self, listed: &Object) -> Fallible<()> {
        self.readers.lock().remove(&listed.key());
        if listed.version.is_none() {
            return Ok(());
        }
        let now = self.files.status(&listed.key()).await.map_err(Fault::changed_if_absent)?;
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

pub fn object(base: &Arc<str>, status: &Status) -> Object {
    let name = status.path.strip_prefix(&**base).unwrap_or(&status.path);
    if status.is_folder {
        return Object::folder(name);
    }
    Object {
        name: name.into(),
        base: base.clone(),
        size: Some(status.size),
        version: Some(status.time.to_string()),
        ranged: true,
        time: Some(Time::from_millis(status.time as i64)),
        ..Object::default()
    }
}
