//! Reads through the `hadoop` command. Each call starts a JVM, so files are asked for many at a time.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::program::{ARGUMENTS_AT_ONCE, HadoopCommand, Row, parse_row};
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::store::hdfs::faults::judge;
use crate::data::store::hdfs::native::file_system::FileSystem;
use crate::data::store::hdfs::native::namenodes::NameNodes;
use crate::data::store::hdfs::native::open_files;
use crate::data::store::hdfs::native::rpc::Rpc;
use crate::data::store::hdfs::path::with_slash;
use crate::data::store::object::{Kind, Listing, Object, glob_base, split_key};
use crate::data::store::reading::{Body, Store};

const BATCH_BYTES: u64 = 24 << 20;
/// A vendor's NameNode may speak another protocol, and never answer ours.
const NAMENODE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct CommandSource {
    command: Arc<HadoopCommand>,
    path: String,
    rpc: Option<Rpc>,
    batches: Mutex<HashMap<String, Arc<Batch>>>,
}

/// Small files that one command reads together.
struct Batch {
    files: Vec<(String, u64)>,
    content: OnceCell<HashMap<String, Bytes>>,
}

impl CommandSource {
    pub fn new(command: Arc<HadoopCommand>, path: String, namenodes: Option<NameNodes>) -> Self {
        let rpc = namenodes.map(|mut namenodes| {
            namenodes.limits.idle_timeout = NAMENODE_TIMEOUT;
            Rpc::new(namenodes)
        });
        Self { command, path, rpc, batches: Mutex::default() }
    }

    /// For files that have been listed.
    async fn run_on(&self, verb: &[&str], keys: &[impl AsRef<str>]) -> Fallible<Vec<u8>> {
        self.command.run(verb, self.command.literals(keys)).await.map_err(Fault::changed_if_absent)
    }

    /// `-ls` gives times only to the minute.
    async fn times(&self, objects: &[Object]) -> Fallible<Vec<i64>> {
        let (keys, mut times) = (Vec::from_iter(files(objects).map(Object::key)), Vec::new());
        for keys in keys.chunks(ARGUMENTS_AT_ONCE) {
            let output = self.run_on(&["-stat", "%Y"], keys).await?;
            let output = String::from_utf8_lossy(&output);
            times.extend(output.lines().filter_map(|line| line.trim().parse::<i64>().ok()));
        }
        let left_out = || Fault::Retryable("`hadoop fs -stat` left out files".into());
        (times.len() == keys.len()).then_some(times).ok_or_else(left_out)
    }

    async fn load(&self, batch: &Batch) -> Fallible<HashMap<String, Bytes>> {
        let keys = Vec::from_iter(batch.files.iter().map(|(key, _)| key));
        let mut all = Bytes::from(self.run_on(&["-cat"], &keys).await?);
        if all.len() as u64 != batch.files.iter().map(|(_, size)| size).sum::<u64>() {
            return Err(Fault::Changed);
        }
        let split = |(key, size): &(String, u64)| (key.clone(), all.split_to(*size as usize));
        Ok(batch.files.iter().map(split).collect())
    }

    /// The command cannot say which files are open, but `-cat` gives more of such a file than `-ls`
    /// shows. Every read checks that, so only the files that seem empty are left to try.
    async fn refuse_open_files(&self, objects: &[&Object]) -> Fallible<()> {
        if let Some(rpc) = &self.rpc
            && let Ok(open) = rpc.open_among(objects).await
        {
            return open_files::refuse(rpc, open).await;
        }
        let empty: Vec<_> =
            objects.iter().filter(|object| object.size == Some(0)).map(|it| it.key()).collect();
        for keys in empty.chunks(ARGUMENTS_AT_ONCE) {
            let first_bytes = self.command.cat(keys)?.next(judge).await;
            if first_bytes.map_err(Fault::changed_if_absent)?.is_some() {
                return Err(Fault::Changed);
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Store for CommandSource {
    async fn list(&self) -> Fallible<Listing> {
        let pattern = format!("{}{}", self.command.root, self.path);
        let output = self.command.run(&["-ls", "-R"], vec![pattern]).await?;
        let output = String::from_utf8_lossy(&output);
        let rows: Vec<_> = output.lines().filter_map(parse_row).collect();
        let single = matches!(rows[..], [(path, Row { size: Some(_), .. })] if path == self.path);
        let base: Arc<str> = match glob_base(&self.path) {
            _ if single => split_key(&self.path).0.into(),
            Some(base) => base.into(),
            None => with_slash(&self.path).into(),
        };
        let object = |(path, Row { size, .. }): (&str, Row)| {
            let name = path.strip_prefix(&*base).unwrap_or(path);
            let file = Object { name: name.into(), base: base.clone(), size, ..Object::default() };
            if size.is_some() { file } else { Object::folder(name) }
        };
        let mut objects: Vec<_> = rows.into_iter().map(object).collect();
        let times = self.times(&objects).await?;
        for (file, time) in objects.iter_mut().filter(|object| object.kind == Kind::File).zip(times)
        {
            (file.version, file.time) = (Some(time.to_string()), Some(Time::from_millis(time)));
        }
        Ok(match objects.pop_if(|_| single) {
            Some(object) => Listing::One(object),
            None => Listing::Folder(objects),
        })
    }

    /// Groups the small files in the order in which they will be read: largest first.
    async fn expect(&self, objects: &[&Object]) -> Fallible<()> {
        self.refuse_open_files(objects).await?;
        let mut objects = objects.to_vec();
        objects.retain(|object| object.size.is_some_and(|size| size > 0 && size < BATCH_BYTES / 2));
        objects.sort_by_key(|object| Reverse(object.size));
        let mut batches = self.batches.lock();
        let mut rest = objects.iter().map(|it| (it.key(), it.size.unwrap_or(0))).peekable();
        while let Some(&(_, largest)) = rest.peek() {
            let count = ((BATCH_BYTES / largest) as usize).min(ARGUMENTS_AT_ONCE);
            let files = rest.by_ref().take(count).collect();
            let batch = Arc::new(Batch { files, content: OnceCell::new() });
            batches.extend(batch.files.iter().map(|(key, _)| (key.clone(), batch.clone())));
        }
        Ok(())
    }

    async fn read(&self, object: &Object, _range: Range<u64>) -> Fallible<Body> {
        let key = object.key();
        let batch = self.batches.lock().remove(&key);
        if let Some(batch) = batch {
            let content = batch.content.get_or_try_init(|| self.load(&batch)).await?;
            return Ok(stream::iter(content.get(&key).cloned().map(Ok)).boxed());
        }
        let child = self.command.cat([key])?;
        let body = stream::try_unfold(child, |mut child| async move {
            Ok(child.next(judge).await?.map(|bytes| (bytes, child)))
        });
        Ok(body.map_err(Fault::changed_if_absent).boxed())
    }

    async fn confirm_all(&self, objects: &[Object]) -> Fallible<()> {
        let times = self.times(objects).await?;
        let times = times.into_iter().map(|time| Some(Time::from_millis(time)));
        let same = files(objects).map(|file| file.time).eq(times);
        if same { Ok(()) } else { Err(Fault::Changed) }
    }

    fn silence(&self, _idle_timeout: Duration) -> Duration {
        self.command.silence()
    }
}

fn files(objects: &[Object]) -> impl Iterator<Item = &Object> {
    objects.iter().filter(|object| object.kind == Kind::File)
}
