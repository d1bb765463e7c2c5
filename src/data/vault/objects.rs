//! The objects below a checkpoint's URL. Nothing here ever replaces one. Every call retries.

use std::sync::Arc;
use std::time::Duration;

use crate::data::fault::Fallible;
use crate::data::names::Name;
use crate::data::store::sink::Outgoing;
use crate::data::transfer::Session;

pub struct Objects {}

impl Objects {
    /// With `patience`, retries end after that long without progress, and log nothing.
    pub fn open(_session: &Session, _url: &str, _patience: Option<Duration>) -> Fallible<Self> {
        todo!()
    }

    /// Fails unless objects can be written, listed and read. Warns if the store cannot refuse a
    /// taken name.
    pub async fn try_out(&self) -> Fallible<()> {
        todo!()
    }

    /// The last names of the files right in `folder`, without drafts. A missing folder is empty.
    pub async fn list(&self, _folder: &str) -> Fallible<Vec<Name>> {
        todo!()
    }

    /// The size of the file at each key, if there is one.
    pub async fn sizes(&self, _keys: &[&str]) -> Fallible<Vec<Option<u64>>> {
        todo!()
    }

    pub async fn read(&self, _key: &str) -> Fallible<Option<Vec<u8>>> {
        todo!()
    }

    /// Returns false if other bytes lie at `key`. Of callers that race, one gets true.
    pub async fn create(&self, _key: &str, _bytes: &[u8]) -> Fallible<bool> {
        todo!()
    }

    /// Returns the file's checksum, or `None` if `key` is taken. Fails with `Changed` if the file
    /// was written to meanwhile, and then nothing is published.
    pub async fn send(&self, _file: &Arc<Outgoing>, _key: &str) -> Fallible<Option<u64>> {
        todo!()
    }

    /// How many calls of `send` are worth running together.
    pub fn at_once(&self) -> usize {
        todo!()
    }

    /// Removes those that are there, and then the folders that this has left empty.
    pub async fn remove(&self, _keys: &[&str]) -> Fallible<()> {
        todo!()
    }

    /// Removes what killed senders of these keys have left unpublished, as far as it can.
    pub async fn sweep_drafts(&self, _keys: &[&str]) {
        todo!()
    }
}
