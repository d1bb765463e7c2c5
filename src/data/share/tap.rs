//! A store whose reads go through a shared download, while one is attached.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::fetch::Fetch;
use super::messages::Traits;
use super::reader::Reader;
use crate::data::fault::Fallible;
use crate::data::folders::Time;
use crate::data::store::{Body, Digest, Listing, Object, Store, cut};

#[derive(Clone)]
pub struct Tap {
    pub(super) store: Arc<dyn Store>,
    pub(super) fetch: Arc<Mutex<Option<Arc<Fetch>>>>,
}

impl Tap {
    pub fn new(store: Box<dyn Store>) -> Self {
        Self { store: store.into(), fetch: Arc::default() }
    }

    /// For an object that has failed a check. From now on it comes from the store alone.
    pub fn distrust(&self, object: &Object) {
        self.shared(object).inspect(|(fetch, file)| fetch.shelf.stop_sharing(*file));
    }

    fn shared(&self, object: &Object) -> Option<(Arc<Fetch>, usize)> {
        let fetch = self.fetch.lock().clone()?;
        let file = fetch.shelf.find(fetch.shelf.files.key(object)?)?;
        fetch.shelf.is_shared(file).then_some((fetch, file))
    }

    fn traits(&self, object: &Object) -> Traits {
        let Some(fetch) = self.fetch.lock().clone() else { return Traits::default() };
        let file = fetch.shelf.files.key(object).and_then(|key| fetch.shelf.find(key));
        file.map(|file| fetch.shelf.traits(file)).unwrap_or_default()
    }
}

/// The reader has deadlines of its own, so it keeps its caller's from running out with empty bytes.
fn body(reader: Reader, beat: Duration) -> Body {
    let pieces = stream::try_unfold(reader, |mut reader| async move {
        Ok(reader.take().await?.map(|bytes| (bytes, reader)))
    });
    let with_beats = stream::unfold(pieces.boxed(), move |mut pieces| async move {
        let next = timeout(beat, pieces.next()).await.unwrap_or(Some(Ok(Bytes::new())));
        Some((next?, pieces))
    });
    with_beats.fuse().boxed()
}

#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Store for Tap {
    async fn list(&self) -> Fallible<Listing> {
        self.store.list().await
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let Some((fetch, file)) = self.shared(object).filter(|_| !range.is_empty()) else {
            return self.store.read(object, range).await;
        };
        let (shelf, size) = (fetch.shelf.clone(), fetch.shelf.piece_size);
        let (all, beat) = (shelf.pieces_of(file), fetch.silence() / 2);
        let at = |piece: u64| (u64::from(all.start) + piece).min(all.end.into()) as u32;
        let pieces = at(range.start / size)..at(range.end.div_ceil(size));
        let mut rest = body(Reader::new(fetch, pieces), beat);
        // With the first piece it is known whether the store heeds ranges.
        let first = match rest.next().await.transpose() {
            Err(_) if !shelf.is_shared(file) => return self.store.read(object, range).await,
            first => first?,
        };
        Ok(cut(stream::iter(first.map(Ok)).chain(rest).boxed(), range.start / size * size, range))
    }

    fn is_encoded(&self, object: &Object) -> bool {
        self.traits(object).is_encoded || self.store.is_encoded(object)
    }

    fn is_streamed(&self, object: &Object) -> bool {
        self.store.is_streamed(object)
    }

    fn time(&self, object: &Object) -> Option<Time> {
        let told = self.traits(object).time.map(|(seconds, nanos)| Time { seconds, nanos });
        told.or(self.store.time(object))
    }

    fn digest(&self, object: &Object) -> Option<Digest> {
        self.store.digest(object)
    }

    async fn confirm(&self, object: &Object) -> Fallible<()> {
        self.store.confirm(object).await
    }

    async fn confirm_all(&self, objects: &[Object]) -> Fallible<()> {
        self.store.confirm_all(objects).await
    }

    fn refuse_to_overwrite(&self, path_in_dest: &Path) -> Fallible<()> {
        self.store.refuse_to_overwrite(path_in_dest)
    }

    async fn expect(&self, objects: &[&Object]) -> Fallible<()> {
        self.store.expect(objects).await
    }

    fn open_local(&self, object: &Object) -> Fallible<Option<File>> {
        self.store.open_local(object)
    }

    fn connections(&self, allowed: usize) -> usize {
        self.store.connections(allowed)
    }

    fn silence(&self, idle_timeout: Duration) -> Duration {
        self.store.silence(idle_timeout)
    }
}
