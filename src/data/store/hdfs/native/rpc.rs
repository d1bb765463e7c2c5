//! HDFS over its own protocol.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use hdfs_native::client::FileStatus;
use hdfs_native::file::{FileReader, FileWriter};
use hdfs_native::{Client, HdfsError, WriteOptions};
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::warn;

use super::file_system::{
    Content, FileSystem, IDLE_TIMEOUTS_OF_A_BLOCK, MOST_CONNECTIONS, OnReached, Status, StoredFile,
    time_to_close,
};
use super::is_file_closed;
use super::namenodes::NameNodes;
use super::turns::Turns;
use super::web::Web;
use crate::data::fault::{Fallible, Fault};
use crate::data::store::hdfs::faults::fault;
use crate::data::store::object::Object;
use crate::data::store::reading::Body;
use crate::data::transfer::{Limits, within};

/// Often the NameNode has not yet heard of a file's block when it is asked to close it, and the
/// library then sleeps for half a second. So many small files have to be closing at once.
const FILES_AT_ONCE: usize = 256;
/// A close that takes longer makes way for the next file.
const QUICK_CLOSE: Duration = Duration::from_millis(20);
/// For what such files may still have queued.
const KIB_WHILE_CLOSING: u32 = 48 << 10;
const MOST_KIB_QUEUED: u64 = 6 << 10;
const UNCHANGED_TIME: u64 = u64::MAX;

pub struct Rpc {
    namenodes: NameNodes,
    writers: Turns,
    closing: Semaphore,
}

impl Rpc {
    pub fn new(namenodes: NameNodes) -> Self {
        let Limits { connections, idle_timeout, .. } = namenodes.limits;
        let writers = Turns::new(connections.min(MOST_CONNECTIONS), idle_timeout);
        Self { namenodes, writers, closing: Semaphore::new(KIB_WHILE_CLOSING as usize) }
    }

    /// Writes the rest of `content`, and closes the file.
    async fn fill(
        &self,
        (mut writer, mut offset): (FileWriter, u64),
        content: Content<'_>,
        reached: OnReached<'_>,
        turn: SemaphorePermit<'_>,
    ) -> Fallible<()> {
        let mut pieces = content.from(offset);
        while let Some(bytes) = pieces.try_next().await? {
            let limit = IDLE_TIMEOUTS_OF_A_BLOCK * self.limits().idle_timeout;
            offset += within(limit, writer.write_bytes(bytes)).await?.map_err(fault)? as u64;
            self.writers.note_progress();
            reached(offset);
        }
        let mut closing = pin!(within(time_to_close(self.limits()), close(writer)));
        let closed = match within(QUICK_CLOSE, &mut closing).await {
            Ok(closed) => closed,
            Err(_) => {
                let queued = offset.div_ceil(1 << 10).min(MOST_KIB_QUEUED) as u32;
                let room = self.closing.try_acquire_many(queued);
                let _held = room.as_ref().is_err().then_some(turn);
                closing.await
            }
        };
        closed?.inspect(|()| self.writers.note_progress())
    }

    /// The one call that is made here cannot be made with a token, so WebHDFS is asked.
    async fn open_under_kerberos<'o>(
        &self,
        web: Web,
        objects: &[&'o Object],
    ) -> Fallible<Vec<&'o Object>> {
        match web.open_among(objects).await {
            // With a token from a file, WebHDFS may well be off or out of reach.
            Err(fault @ (Fault::Fatal(_) | Fault::Retryable(_))) if !web.has_answered() => {
                warn!("cannot ask whether files are still being written: {fault}");
                Ok(Vec::new())
            }
            open => open,
        }
    }
}

async fn close(mut writer: FileWriter) -> Fallible<()> {
    loop {
        match writer.close().await {
            // The library stops asking after some seconds.
            Err(HdfsError::OperationFailed(cause)) if cause.contains("in time") => {}
            result => return result.map_err(fault),
        }
    }
}

fn status(found: FileStatus) -> Status {
    let FileStatus { path, isdir, length, modification_time, .. } = found;
    Status { path, is_folder: isdir, size: length as u64, time: modification_time }
}

#[async_trait]
impl FileSystem for Rpc {
    fn limits(&self) -> &Limits {
        &self.namenodes.limits
    }

    async fn connect(&self) -> Fallible<()> {
        self.namenodes.connect().await?;
        self.namenodes.login().inspect(|login| login.has_connected.store(true, Relaxed));
        Ok(())
    }

    fn has_connected(&self) -> bool {
        self.namenodes.login().is_some_and(|login| login.has_connected.load(Relaxed))
    }

    fn may_need_java(&self) -> bool {
        self.namenodes.login().is_some()
    }

    fn files_at_once(&self) -> usize {
        FILES_AT_ONCE
    }

    async fn status(&self, path: &str) -> Fallible<Status> {
        self.namenodes.call(async |client| client.get_file_info(path).await).await.map(status)
    }

    async fn children(&self, folder: &str) -> Fallible<Vec<Status>> {
        let listing = self.namenodes.client()?.list_status_iter(folder, false);
        let mut children = Vec::new();
        while let Some(child) =
            self.namenodes.call(|_| async { listing.next().await.transpose() }).await?
        {
            children.push(status(child));
        }
        Ok(children)
    }

    async fn glob(&self, pattern: &str) -> Fallible<Vec<Status>> {
        let glob = |client: Client| async move { client.glob_status(pattern).await };
        let found = self.namenodes.call_within(10 * self.limits().idle_timeout, glob).await?;
        Ok(found.into_iter().map(status).collect())
    }

    async fn open_among<'o>(&self, objects: &[&'o Object]) -> Fallible<Vec<&'o Object>> {
        match self.namenodes.login() {
            None => is_file_closed::open_among(&self.namenodes, objects).await,
            Some(login) => {
                let web = Web::signed_in(login.clone(), &self.namenodes.facts, *self.limits())?;
                self.open_under_kerberos(web, objects).await
            }
        }
    }

    async fn open(&self, path: &str) -> Fallible<Arc<dyn StoredFile>> {
        Ok(Arc::new(self.namenodes.call(async |client| client.read(path).await).await?))
    }

    async fn create(
        &self,
        path: &str,
        content: Content<'_>,
        reached: OnReached<'_>,
    ) -> Fallible<()> {
        let turn = self.writers.take().await?;
        let writer = self.namenodes.call(async |it| it.create(path, WriteOptions::default()).await);
        self.fill((writer.await?, 0), content, reached, turn).await
    }

    async fn resume(
        &self,
        path: &str,
        content: Content<'_>,
        reached: OnReached<'_>,
    ) -> Fallible<()> {
        let began = Instant::now();
        // Each request starts the recovery anew, so they must leave it time to finish.
        while !self.namenodes.call(async |client| client.recover_lease(path).await).await? {
            if began.elapsed() > self.limits().idle_timeout {
                return Err(Fault::Retryable("the NameNode has not yet recovered the file".into()));
            }
            tokio::time::sleep(Duration::from_secs(4)).await;
        }
        let turn = self.writers.take().await?;
        let length = self.status(path).await?.size;
        let writer = self.namenodes.call(async |client| client.append(path).await).await?;
        self.fill((writer, length), content, reached, turn).await
    }

    async fn set_time(&self, path: &str, time: u64) -> Fallible<()> {
        self.namenodes.call(async |it| it.set_times(path, time, UNCHANGED_TIME).await).await
    }

    async fn rename(&self, from: &str, to: &str, replaces: bool) -> Fallible<()> {
        self.namenodes.call(async |client| client.rename(from, to, replaces).await).await
    }

    async fn make_folders(&self, path: &str) -> Fallible<()> {
        self.namenodes.call(async |client| client.mkdirs(path, 0o755, true).await).await
    }

    async fn delete(&self, path: &str, with_contents: bool) -> Fallible<()> {
        self.namenodes.call(async |client| client.delete(path, with_contents).await).await.map(drop)
    }
}

#[async_trait]
impl StoredFile for FileReader {
    fn size(&self) -> u64 {
        self.file_length() as u64
    }

    async fn read(&self, range: Range<u64>) -> Fallible<Body> {
        let body = self.read_range_stream(range.start as usize, (range.end - range.start) as usize);
        Ok(body.map_err(fault).boxed())
    }
}
