//! Writes to HDFS.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};

use super::file_system::{Content, FileSystem, IDLE_TIMEOUTS_OF_A_BLOCK, MOST_CONNECTIONS, Status};
use super::source::{NativeSource, object};
use super::turns::Turns;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::store::hdfs::faults::{draft_gone, folder_gone, in_the_way, is_in_the_way};
use crate::data::store::hdfs::path::{
    folder_for_draft, hidden_in, is_usable, parent, upwards, with_slash,
};
use crate::data::store::object::{Object, below, split_key};
use crate::data::store::sink::{Child, Draft, Drafted, OnSent, Outgoing, Pace, Reader, Sink};
use crate::data::transfer::{Backoff, Progress, within};

/// Sending less than this again is quicker than having the NameNode recover the broken file.
const WORTH_RESUMING: u64 = 8 << 20;
const QUESTIONS_AT_ONCE: usize = 32;
const CLEARING_UP: Duration = Duration::from_secs(2);

pub struct NativeSink {
    files: Arc<dyn FileSystem>,
    root: String,
    comparisons: Turns,
}

struct NativeDraft<'a> {
    sink: &'a NativeSink,
    path: String,
    target: String,
    size: u64,
    time: u64,
}

impl NativeSink {
    pub fn new(files: Arc<dyn FileSystem>, root: String) -> Self {
        let limits = files.limits();
        let comparisons = Turns::new(limits.connections.min(MOST_CONNECTIONS), limits.idle_timeout);
        Self { files, root, comparisons }
    }

    async fn find(&self, path: &str) -> Fallible<Option<Status>> {
        match self.files.status(path).await {
            Err(fault) if fault.is_about_data() || is_in_the_way(&fault) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn upload(&self, file: &Arc<Outgoing>, path: &str, sent: OnSent<'_>) -> Fallible<()> {
        let (mut backoff, progress) = (Backoff::new(self.files.limits()), Progress::default());
        let (content, mut furthest) = (Content::File(file), 0);
        loop {
            let before = furthest;
            let mut reached = |offset: u64| {
                sent(offset.saturating_sub(furthest));
                furthest = furthest.max(offset);
            };
            let written = match before {
                0 => self.files.create(path, content, &mut reached).await,
                _ => self.files.resume(path, content, &mut reached).await,
            };
            let fault = match written {
                Ok(()) => return Ok(()),
                // Where nothing can be appended, the caller starts again.
                Err(Fault::Fatal(error)) if before > 0 => {
                    return Err(Fault::Retryable(error.message));
                }
                Err(fault) => fault,
            };
            if furthest < WORTH_RESUMING {
                return Err(fault);
            }
            if furthest > before {
                backoff.renew();
            }
            backoff.pause(fault, &file.path.display().to_string(), &progress).await?;
        }
    }

    /// A refusal is no failure: the content is what matters, and a folder with no files is not there.
    async fn set_time(&self, path: &str, time: u64) -> Fallible<()> {
        match self.files.set_time(path, time).await {
            Err(fault @ Fault::Retryable(_)) => Err(fault),
            _ => Ok(()),
        }
    }

    /// Staging knows a version by its time and size, so other bytes must not come with the same.
    async fn date(&self, path: &str, target: &str, file: &Outgoing) -> Fallible<u64> {
        let own = millis(file.time);
        let replaced = self.find(target).await?.map(|found| found.time);
        let time =
            replaced.filter(|time| (own..own + 1000).contains(time)).map_or(own, |it| it + 1);
        self.set_time(path, time).await.map(|()| time)
    }

    /// Returns false if there is nothing at `from`.
    async fn rename(&self, from: &str, to: &str, replaces: bool) -> Fallible<bool> {
        match self.files.rename(from, to, replaces).await {
            Err(fault) if fault.is_about_data() => {}
            result => return result.map(|()| true),
        }
        if self.find(from).await?.is_none() {
            return Ok(false);
        }
        self.files.make_folders(parent(to)).await?;
        self.files.rename(from, to, replaces).await.map(|()| true)
    }

    /// What cannot be removed is hidden, and only wastes room.
    async fn clear_away(&self, hidden: &str) {
        let _ = within(CLEARING_UP, self.files.delete(hidden, true)).await;
    }
}

#[async_trait]
impl Sink for NativeSink {
    /// Tries the folders that are missing too, but inside a hidden one.
    async fn try_writing(&self, folder: &Path) -> Fallible<()> {
        let (folder, mut nearest) = (below(&self.root, folder)?, "/");
        for path in upwards(&folder) {
            let Some(found) = self.find(path).await? else { continue };
            if !found.is_folder {
                return Err(in_the_way(path, "file"));
            }
            nearest = path;
            break;
        }
        let hidden = hidden_in(nearest);
        let missing = folder[nearest.len()..].trim_start_matches('/');
        let path = with_slash(&format!("{hidden}/{missing}")) + "probe";
        let result = self.files.create(&path, Content::OneByte, &mut drop).await;
        self.clear_away(&hidden).await;
        result
    }

    async fn stored(&self, names: &[&Path]) -> Fallible<Vec<Option<Object>>> {
        let stored = |index: usize| async move {
            let path = below(&self.root, names[index])?;
            let found = self.find(&path).await?.filter(|found| !found.is_folder);
            let base = if path == self.root { String::new() } else { with_slash(&self.root) };
            Ok(found.map(|found| object(&base.into(), &found)))
        };
        stream::iter(0..names.len()).map(stored).buffered(QUESTIONS_AT_ONCE).try_collect().await
    }

    async fn holds(&self, stored: &Object, file: &Arc<Outgoing>) -> Fallible<bool> {
        let _turn = self.comparisons.take().await?;
        let reader = match self.files.open(&stored.key()).await {
            Ok(reader) if reader.size() == file.size => reader,
            Err(fault @ Fault::Retryable(_)) => return Err(fault),
            _ => return Ok(false),
        };
        let limit = IDLE_TIMEOUTS_OF_A_BLOCK * self.files.limits().idle_timeout;
        // A copy that cannot be read is worth replacing.
        let Ok(Ok(mut body)) = within(limit, reader.read(0..file.size)).await else {
            return Ok(false);
        };
        let mut offset = 0;
        while let Ok(Some(Ok(bytes))) = within(limit, body.next()).await {
            self.comparisons.note_progress();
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
        let found = match self.files.children(&folder).await {
            Err(fault) if fault.is_about_data() || is_in_the_way(&fault) => Vec::new(),
            found => found?,
        };
        // A file lists as itself.
        let found = found.into_iter().filter(|it| it.path.trim_end_matches('/') != folder);
        Ok(found
            .map(|it| Child { name: split_key(&it.path).1.into(), is_folder: it.is_folder })
            .collect())
    }

    async fn reader(&self) -> Fallible<Reader> {
        let base = with_slash(&self.root).into();
        let store = Box::new(NativeSource::new(self.files.clone(), self.root.clone()));
        Ok(Reader { store, base, has_ranges: true })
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
                    Some(found) if found.is_folder => self.remove(&folder).await,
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
        match self.files.delete(path, false).await {
            Err(fault) if is_in_the_way(&fault) => Ok(()),
            result => result,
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

    fn pace(&self) -> Pace {
        Pace { at_once: self.files.files_at_once(), ..Pace::USUAL }
    }
}

impl NativeDraft<'_> {
    async fn rename(&self, replaces: bool) -> Fallible<()> {
        if self.sink.rename(&self.path, &self.target, replaces).await? {
            return Ok(());
        }
        // An earlier call may have succeeded, and only its answer been lost.
        let found = self.sink.find(&self.target).await?;
        let found = found.map(|found| (found.size, found.time));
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
