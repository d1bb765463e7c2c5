//! Writes to HDFS over its own protocol.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileWriter;
use hdfs_native::{Client, HdfsError, WriteOptions};

use super::namenodes::NameNodes;
use super::source::{IDLE_TIMEOUTS_OF_A_BLOCK, NativeSource, object};
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::store::hdfs::faults::{draft_gone, fault, folder_gone, in_the_way, is_in_the_way};
use crate::data::store::hdfs::path::{
    folder_for_draft, hidden_in, is_usable, parent, upwards, with_slash,
};
use crate::data::store::object::{Object, below, split_key};
use crate::data::store::sink::{Child, Draft, Drafted, OnSent, Outgoing, Reader, Sink};
use crate::data::transfer::{Backoff, Progress, within};

const PIECE: u64 = 1 << 20;
/// Sending less than this again is quicker than having the NameNode recover the broken file.
const WORTH_RESUMING: u64 = 8 << 20;
const QUESTIONS_AT_ONCE: usize = 32;
/// A close waits until the DataNodes have reported, which takes minutes on a busy cluster.
const IDLE_TIMEOUTS_OF_A_CLOSE: u32 = 20;
const CLEARING_UP: Duration = Duration::from_secs(2);
const UNCHANGED_TIME: u64 = u64::MAX;

pub struct NativeSink {
    pub namenodes: Arc<NameNodes>,
    pub root: String,
}

struct NativeDraft<'a> {
    sink: &'a NativeSink,
    path: String,
    target: String,
    size: u64,
    time: u64,
}

impl NativeSink {
    fn source(&self) -> NativeSource {
        NativeSource::new(self.namenodes.clone(), self.root.clone())
    }

    async fn find(&self, path: &str) -> Fallible<Option<FileStatus>> {
        match self.namenodes.status(path).await {
            Err(fault) if fault.is_about_data() || is_in_the_way(&fault) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn create(&self, path: &str) -> Fallible<FileWriter> {
        self.namenodes.call(async |it| it.create(path, WriteOptions::default()).await).await
    }

    async fn write(&self, writer: &mut FileWriter, bytes: Bytes) -> Fallible<()> {
        let limit = IDLE_TIMEOUTS_OF_A_BLOCK * self.namenodes.limits.idle_timeout;
        within(limit, writer.write_bytes(bytes)).await?.map(drop).map_err(fault)
    }

    async fn close(&self, mut writer: FileWriter) -> Fallible<()> {
        let closing = async {
            loop {
                match writer.close().await {
                    // The library stops asking after some seconds.
                    Err(HdfsError::OperationFailed(cause)) if cause.contains("in time") => {}
                    result => return result.map_err(fault),
                }
            }
        };
        let limit = IDLE_TIMEOUTS_OF_A_CLOSE * self.namenodes.limits.idle_timeout;
        within(limit.max(self.namenodes.limits.retry_timeout), closing).await?
    }

    /// Takes back a file whose writing broke off, and tells how much of it is there.
    async fn reopen(&self, path: &str) -> Fallible<(FileWriter, u64)> {
        let began = Instant::now();
        // Each request starts the recovery anew, so they must leave it time to finish.
        while !self.namenodes.call(async |client| client.recover_lease(path).await).await? {
            if began.elapsed() > self.namenodes.limits.idle_timeout {
                return Err(Fault::Retryable("the NameNode has not yet recovered the file".into()));
            }
            tokio::time::sleep(Duration::from_secs(4)).await;
        }
        let length = self.namenodes.status(path).await?.length as u64;
        Ok((self.namenodes.call(async |client| client.append(path).await).await?, length))
    }

    /// Writes the rest of `file`, and tells `reached` how far it has got.
    async fn fill(
        &self,
        (mut writer, start): (FileWriter, u64),
        file: &Outgoing,
        mut reached: impl FnMut(u64),
    ) -> Fallible<()> {
        for offset in (start..file.size).step_by(PIECE as usize) {
            let end = file.size.min(offset + PIECE);
            self.write(&mut writer, file.read(offset, (end - offset) as usize)?.into()).await?;
            reached(end);
        }
        self.close(writer).await
    }

    async fn upload(&self, file: &Outgoing, path: &str, sent: OnSent<'_>) -> Fallible<()> {
        let (mut backoff, progress) = (Backoff::new(&self.namenodes.limits), Progress::default());
        let (mut opened, mut furthest) = (Ok((self.create(path).await?, 0)), 0);
        loop {
            let before = furthest;
            let reached = |offset: u64| {
                sent(offset.saturating_sub(furthest));
                furthest = furthest.max(offset);
            };
            let fault = match opened {
                Ok(opened) => match self.fill(opened, file, reached).await {
                    Ok(()) => return Ok(()),
                    Err(fault) => fault,
                },
                Err(fault @ Fault::Retryable(_)) => fault,
                // Where nothing can be appended, the caller starts again.
                Err(fault) => return Err(Fault::Retryable(fault.to_string())),
            };
            if furthest < WORTH_RESUMING {
                return Err(fault);
            }
            if furthest > before {
                backoff.renew();
            }
            backoff.pause(fault, &file.path.display().to_string(), &progress).await?;
            opened = self.reopen(path).await;
        }
    }

    /// A refusal is no failure: the content is what matters, and a folder with no files is not there.
    async fn set_time(&self, path: &str, time: u64) -> Fallible<()> {
        let set = |it: Client| async move { it.set_times(path, time, UNCHANGED_TIME).await };
        match self.namenodes.call(set).await {
            Err(fault @ Fault::Retryable(_)) => Err(fault),
            _ => Ok(()),
        }
    }

    /// Staging knows a version by its time and size, so other bytes must not come with the same.
    async fn date(&self, path: &str, target: &str, file: &Outgoing) -> Fallible<u64> {
        let own = millis(file.time);
        let replaced = self.find(target).await?.map(|found| found.modification_time);
        let time =
            replaced.filter(|time| (own..own + 1000).contains(time)).map_or(own, |it| it + 1);
        self.set_time(path, time).await.map(|()| time)
    }

    /// Returns false if there is nothing at `from`.
    async fn rename(&self, from: &str, to: &str, replaces: bool) -> Fallible<bool> {
        let rename = |client: Client| async move { client.rename(from, to, replaces).await };
        match self.namenodes.call(rename).await {
            Err(fault) if fault.is_about_data() => {}
            result => return result.map(|()| true),
        }
        if self.find(from).await?.is_none() {
            return Ok(false);
        }
        self.namenodes.call(async |client| client.mkdirs(parent(to), 0o755, true).await).await?;
        self.namenodes.call(rename).await.map(|()| true)
    }

    /// What cannot be removed is hidden, and only wastes room.
    async fn clear_away(&self, hidden: &str) {
        let delete = |client: Client| async move { client.delete(hidden, true).await };
        let _ = self.namenodes.call_within(CLEARING_UP, delete).await;
    }
}

#[async_trait]
impl Sink for NativeSink {
    /// Tries the folders that are missing too, but inside a hidden one.
    async fn try_writing(&self, folder: &Path) -> Fallible<()> {
        let (folder, mut nearest) = (below(&self.root, folder)?, "/");
        for path in upwards(&folder) {
            let Some(found) = self.find(path).await? else { continue };
            if !found.isdir {
                return Err(in_the_way(path, "file"));
            }
            nearest = path;
            break;
        }
        let hidden = hidden_in(nearest);
        let missing = folder[nearest.len()..].trim_start_matches('/');
        let path = with_slash(&format!("{hidden}/{missing}")) + "probe";
        let writing = async {
            let mut writer = self.create(&path).await?;
            // Only a byte shows that a DataNode can be reached, and that the quota leaves room.
            self.write(&mut writer, Bytes::from_static(b"\n")).await?;
            self.close(writer).await
        };
        let result = writing.await;
        self.clear_away(&hidden).await;
        result
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        let stored = |index: usize| async move {
            let path = below(&self.root, names[index])?;
            let found = self.find(&path).await?.filter(|found| !found.isdir);
            let base = if path == self.root { String::new() } else { with_slash(&self.root) };
            Ok(found.map(|found| object(&base.into(), &found)))
        };
        stream::iter(0..names.len()).map(stored).buffered(QUESTIONS_AT_ONCE).try_collect().await
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        let key = &stored.key();
        let reader = match self.namenodes.call(async |client| client.read(key).await).await {
            Ok(reader) if reader.file_length() as u64 == file.size => reader,
            Err(fault @ Fault::Retryable(_)) => return Err(fault),
            _ => return Ok(false),
        };
        let (mut body, mut offset) = (reader.read_range_stream(0, file.size as usize).boxed(), 0);
        let limit = IDLE_TIMEOUTS_OF_A_BLOCK * self.namenodes.limits.idle_timeout;
        // A copy that cannot be read is worth replacing.
        while let Ok(Some(Ok(bytes))) = within(limit, body.next()).await {
            if file.read(offset, bytes.len())? != bytes {
                return Ok(false);
            }
            offset += bytes.len() as u64;
        }
        Ok(offset == file.size)
    }

    async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
        sent: OnSent<'_>,
    ) -> Drafted<'_> {
        let target = below(&self.root, name)?;
        let path = match draft {
            Some(draft) => below(&self.root, draft)?,
            None => hidden_in(folder_for_draft(&self.root, &target)),
        };
        let sending = async {
            self.upload(file, &path, sent).await?;
            self.date(&path, &target, file).await
        };
        let time = sending.await;
        if time.is_err() {
            self.clear_away(&path).await;
        }
        Ok(Box::new(NativeDraft { sink: self, path, target, size: file.size, time: time? }))
    }

    async fn remove_draft(&self, draft: &Path, _name: &Path) -> Fallible<()> {
        self.clear_away(&below(&self.root, draft)?).await;
        Ok(())
    }

    async fn children(&self, folder: &Path) -> Fallible<Vec<Child>> {
        let folder = below(&self.root, folder)?;
        let found = match self.source().children(folder.clone()).await {
            Err(fault) if fault.is_about_data() || is_in_the_way(&fault) => Vec::new(),
            found => found?,
        };
        // A file lists as itself.
        let found = found.into_iter().filter(|it| it.path.trim_end_matches('/') != folder);
        Ok(found
            .map(|it| Child { name: split_key(&it.path).1.into(), is_folder: it.isdir })
            .collect())
    }

    async fn reader(&self) -> Fallible<Reader> {
        let base = with_slash(&self.root).into();
        Ok(Reader { store: Box::new(self.source()), base, has_ranges: true })
    }

    fn takes(&self, name: &Path) -> bool {
        is_usable(name)
    }

    async fn remove_empty_folders(&self, folders: &[&Path]) {
        let remove = |folder: &Path| {
            let folder = folder.to_owned();
            async move {
                // The same call would remove a file.
                match self.find(&below(&self.root, &folder)?).await? {
                    Some(found) if found.isdir => self.remove(&folder).await,
                    _ => Ok(()),
                }
            }
        };
        for level in folders.chunk_by(|a, b| a.iter().count() == b.iter().count()) {
            let removals = stream::iter(0..level.len()).map(Ok);
            let each = |index: usize| remove(level[index]);
            if removals.try_for_each_concurrent(QUESTIONS_AT_ONCE, each).await.is_err() {
                return;
            }
        }
    }

    async fn set_aside(&self, name: &Path, to: &Path) -> Fallible<()> {
        self.rename(&below(&self.root, name)?, &below(&self.root, to)?, true).await.map(drop)
    }

    async fn remove(&self, name: &Path) -> Fallible<()> {
        let path = &below(&self.root, name)?;
        match self.namenodes.call(async |client| client.delete(path, false).await).await {
            Err(fault) if is_in_the_way(&fault) => Ok(()),
            result => result.map(drop),
        }
    }

    async fn date_folders(&self, folders: &[(PathBuf, Time)]) {
        let date = |index: usize| async move {
            let (name, time) = &folders[index];
            let Ok(path) = below(&self.root, name) else { return Ok(()) };
            self.set_time(&path, millis(*time)).await
        };
        let dating = stream::iter(0..folders.len()).map(Ok);
        let _ = dating.try_for_each_concurrent(QUESTIONS_AT_ONCE, date).await;
    }
}

impl NativeDraft<'_> {
    async fn rename(&self, replaces: bool) -> Fallible<()> {
        if self.sink.rename(&self.path, &self.target, replaces).await? {
            return Ok(());
        }
        // An earlier call may have succeeded, and only its answer been lost.
        let found = self.sink.find(&self.target).await?;
        let found = found.map(|found| (found.length as u64, found.modification_time));
        if found == Some((self.size, self.time)) { Ok(()) } else { Err(draft_gone(&self.path)) }
    }
}

#[async_trait]
impl Draft for NativeDraft<'_> {
    async fn publish(&mut self) -> Fallible<()> {
        self.rename(true).await
    }

    async fn publish_if_free(&mut self) -> Fallible<bool> {
        match self.rename(false).await {
            Ok(()) => Ok(true),
            Err(fault) if fault.is_about_data() => Err(folder_gone()),
            Err(fault) if is_in_the_way(&fault) => Ok(false),
            Err(fault) if fault.is_refusal() && self.sink.find(&self.target).await?.is_some() => {
                Ok(false)
            }
            Err(fault) => Err(fault),
        }
    }

    async fn discard(self: Box<Self>) {
        self.sink.clear_away(&self.path).await;
    }
}

fn millis(time: Time) -> u64 {
    time.seconds.saturating_mul(1000).max(0) as u64 + u64::from(time.nanos / 1_000_000)
}
