//! Reads a generation's files under their own names, and all others as the store lists them.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::data::fault::Fallible;
use crate::data::folders::Time;
use crate::data::generation::Stored;
use crate::data::names::path_of;
use crate::data::store::sink::Reader;
use crate::data::store::{Body, Digest, Kind, Listing, Object, Store};

/// Where each file of a generation is stored, by its name.
pub type Keys = HashMap<PathBuf, Stored>;

pub struct WithGeneration {
    pub others: Box<dyn Store>,
    pub reader: Reader,
    pub keys: Arc<Keys>,
}

impl WithGeneration {
    /// A file of the generation, under its key.
    fn stored(&self, object: &Object) -> Option<Object> {
        Some(self.reader.object(path_of(&self.keys.get(&object.name)?.key), object.size))
    }

    fn is_other(&self, object: &Object) -> bool {
        object.kind == Kind::File && !self.keys.contains_key(&object.name)
    }
}

#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Store for WithGeneration {
    async fn list(&self) -> Fallible<Listing> {
        self.others.list().await
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        match self.stored(object) {
            Some(stored) => self.reader.store.read(&stored, range).await,
            None => self.others.read(object, range).await,
        }
    }

    fn is_encoded(&self, object: &Object) -> bool {
        self.is_other(object) && self.others.is_encoded(object)
    }

    fn is_streamed(&self, object: &Object) -> bool {
        match self.stored(object) {
            Some(stored) => self.reader.store.is_streamed(&stored),
            None => self.others.is_streamed(object),
        }
    }

    fn time(&self, object: &Object) -> Option<Time> {
        if self.is_other(object) { self.others.time(object) } else { object.time }
    }

    fn digest(&self, object: &Object) -> Option<Digest> {
        self.others.digest(object).filter(|_| self.is_other(object))
    }

    async fn confirm(&self, object: &Object) -> Fallible<()> {
        let Some(stored) = self.stored(object) else { return self.others.confirm(object).await };
        self.reader.forget(&stored).await;
        Ok(())
    }

    async fn confirm_all(&self, objects: &[Object]) -> Fallible<()> {
        let others = objects.iter().filter(|object| self.is_other(object));
        self.others.confirm_all(&Vec::from_iter(others.cloned())).await
    }

    fn refuse_to_overwrite(&self, path_in_dest: &Path) -> Fallible<()> {
        self.others.refuse_to_overwrite(path_in_dest)
    }

    async fn expect(&self, objects: &[&Object]) -> Fallible<()> {
        self.reader
            .expect(objects.iter().filter_map(|object| self.stored(object)).collect())
            .await?;
        let others = objects.iter().copied().filter(|object| self.is_other(object));
        self.others.expect(&Vec::from_iter(others)).await
    }

    fn open_local(&self, object: &Object) -> Fallible<Option<File>> {
        if self.is_other(object) { self.others.open_local(object) } else { Ok(None) }
    }

    fn connections(&self, allowed: usize) -> usize {
        self.reader.connections(allowed)
    }

    fn silence(&self, idle_timeout: Duration) -> Duration {
        self.others.silence(idle_timeout)
    }
}
