//! What each way to HDFS offers. Paths are absolute, and each call makes one attempt.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};

use crate::data::fault::Fallible;
use crate::data::store::object::Object;
use crate::data::store::reading::Body;
use crate::data::store::sink::Outgoing;
use crate::data::transfer::Limits;

/// A client waits twice for each of three replicas before it gives up.
pub const IDLE_TIMEOUTS_OF_A_BLOCK: u32 = 7;
/// Each read or write may queue 6 MiB inside the library.
pub const MOST_CONNECTIONS: usize = 16;

/// Is told how far into its file a write has got.
pub type OnReached<'a> = &'a mut (dyn FnMut(u64) + Send);

pub struct Status {
    pub path: String,
    pub is_folder: bool,
    pub size: u64,
    /// In milliseconds.
    pub time: u64,
}

#[async_trait]
pub trait FileSystem: Send + Sync {
    fn limits(&self) -> &Limits;

    /// Comes first. Finds out whether the cluster requires Kerberos, and signs in.
    async fn connect(&self) -> Fallible<()>;

    /// Whether the `hadoop` command may manage where this fails, with Java's Kerberos and TLS.
    fn may_need_java(&self) -> bool;

    /// Whether one that may need Java has ever done without, in this process.
    fn has_connected(&self) -> bool;

    /// How many files may be on their way to it at a time.
    fn files_at_once(&self) -> usize;

    async fn status(&self, path: &str) -> Fallible<Status>;

    /// A file lists as itself.
    async fn children(&self, folder: &str) -> Fallible<Vec<Status>>;

    async fn glob(&self, pattern: &str) -> Fallible<Vec<Status>>;

    /// Those that are still being written.
    async fn open_among<'o>(&self, objects: &[&'o Object]) -> Fallible<Vec<&'o Object>>;

    async fn open(&self, path: &str) -> Fallible<Arc<dyn StoredFile>>;

    /// Makes a new file, and any folders above it.
    async fn create(
        &self,
        path: &str,
        content: Content<'_>,
        reached: OnReached<'_>,
    ) -> Fallible<()>;

    /// Completes a file whose writing broke off.
    async fn resume(
        &self,
        path: &str,
        content: Content<'_>,
        reached: OnReached<'_>,
    ) -> Fallible<()>;

    async fn set_time(&self, path: &str, time: u64) -> Fallible<()>;

    /// Never moves it into a folder that is at `to`.
    async fn rename(&self, from: &str, to: &str, replaces: bool) -> Fallible<()>;

    async fn make_folders(&self, path: &str) -> Fallible<()>;

    async fn delete(&self, path: &str, with_contents: bool) -> Fallible<()>;
}

#[async_trait]
pub trait StoredFile: Send + Sync {
    fn size(&self) -> u64;

    /// The range must lie within its size.
    async fn read(&self, range: Range<u64>) -> Fallible<Body>;
}

#[derive(Clone, Copy)]
pub enum Content<'a> {
    File(&'a Arc<Outgoing>),
    /// Only a byte shows that a DataNode can be reached, and that the quota leaves room.
    OneByte,
}

impl Content<'_> {
    pub fn size(self) -> u64 {
        match self {
            Self::File(file) => file.size,
            Self::OneByte => 1,
        }
    }

    pub fn from(self, start: u64) -> Body {
        match self {
            Self::File(file) => file.pieces(start..file.size),
            Self::OneByte => stream::iter((start == 0).then(|| Ok(Bytes::from("\n")))).boxed(),
        }
    }
}

/// A close waits until the DataNodes have reported, which takes minutes on a busy cluster.
pub fn time_to_close(limits: &Limits) -> Duration {
    (20 * limits.idle_timeout).max(limits.retry_timeout)
}
