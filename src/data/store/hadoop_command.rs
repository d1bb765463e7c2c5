//! Any file system that the image's `hadoop` command can reach. Each call starts a JVM, so files
//! are asked for many at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use tempfile::NamedTempFile;
use tokio::sync::OnceCell;
use tracing::info;

use super::hdfs::glob_base;
use super::{Body, Kind, Listing, Object, Store, below, namenodes, split_key};
use crate::data::child::{self, Child};
use crate::data::fault::{Attempt, Fault, OnDisk, scrub};
use crate::data::folders::Time;
use crate::data::limits::Limits;
use crate::data::location::Address;
use crate::data::progress::Progress;
use crate::error::Error;
use crate::host::{Facts, is_executable};

/// `user,secret` for the vendors' forks that log in with `hadoop.job.ugi`.
const UGI: &str = "HADOOP_JOB_UGI";
const ARGUMENTS_AT_ONCE: usize = 1000;
const BATCH_BYTES: u64 = 24 << 20;
/// An upload slower than this, in bytes a second, counts as stalled.
const SLOWEST_UPLOAD: u64 = 256 << 10;

pub struct HadoopCommand {
    program: PathBuf,
    why: String,
    root: String,
    path: String,
    facts: Facts,
    limits: Limits,
    /// Set at the first use. Holds the login, which must not be among the arguments.
    login: OnceLock<Option<NamedTempFile>>,
    batches: Mutex<HashMap<String, Arc<Batch>>>,
}

/// Small files that one command reads together.
struct Batch {
    files: Vec<(String, u64)>,
    content: OnceCell<HashMap<String, Bytes>>,
}

impl HadoopCommand {
    pub fn find(at: &Address, facts: &Facts, limits: Limits, why: &str) -> Attempt<Self> {
        let in_home = facts.var("HADOOP_HOME").map(|home| Path::new(home).join("bin/hadoop"));
        let program =
            in_home.filter(|path| is_executable(path)).or_else(|| facts.program("hadoop"));
        let program = program.ok_or_else(|| {
            Error::settings(format!("{why}, and there is no `hadoop` command to do it instead"))
                .hint("check the URL, or add a Hadoop client to the image, on PATH or under HADOOP_HOME")
        })?;
        Ok(Self {
            program,
            why: why.into(),
            root: format!("{}://{}", at.scheme, at.authority),
            path: format!("/{}", at.path.trim_matches('/')),
            facts: facts.clone(),
            limits,
            login: OnceLock::new(),
            batches: Mutex::default(),
        })
    }

    fn start(
        &self,
        args: impl IntoIterator<Item = String>,
        extra_time: Duration,
    ) -> Attempt<Child> {
        if self.login.get().is_none() {
            let login =
                self.facts.var(UGI).map(login_file).transpose().writing(std::env::temp_dir())?;
            if self.login.set(login).is_ok() {
                info!("using {}, because {}", self.program.display(), self.why);
            }
        }
        let mut command = child::command(&self.program, &self.facts);
        command.arg("fs").env_remove(UGI);
        if let Some(Some(login)) = self.login.get() {
            command.arg("-conf").arg(login.path());
        }
        // Under the C locale Java turns other characters in names into question marks.
        if !["LC_ALL", "LANG"]
            .iter()
            .find_map(|name| self.facts.var(name))
            .is_some_and(|locale| locale.contains('.'))
        {
            command.env("LC_ALL", "C.UTF-8");
        }
        Child::spawn(command.args(args), self.silence(self.limits.idle_timeout) + extra_time)
    }

    async fn run(&self, args: impl IntoIterator<Item = String>) -> Attempt<Vec<u8>> {
        self.start(args, Duration::ZERO)?.output(judge).await
    }

    /// Every path that the command reads is a pattern to it.
    fn literal(&self, path: &str) -> String {
        let escape = |c: char| if "\\*?[]{}".contains(c) { format!("\\{c}") } else { c.into() };
        self.root.clone() + &path.chars().map(escape).collect::<String>()
    }

    /// `-ls` gives times only to the minute.
    async fn times(&self, keys: Vec<String>) -> Attempt<Vec<i64>> {
        let mut times = Vec::new();
        for keys in keys.chunks(ARGUMENTS_AT_ONCE) {
            let paths: Vec<_> = keys.iter().map(|key| self.literal(key)).collect();
            let output = self
                .run([vec!["-stat".into(), "%Y".into()], paths].concat())
                .await
                .map_err(Fault::changed_if_absent)?;
            times.extend(
                String::from_utf8_lossy(&output)
                    .lines()
                    .filter_map(|line| line.trim().parse::<i64>().ok()),
            );
        }
        if times.len() == keys.len() {
            Ok(times)
        } else {
            Err(Fault::Passing("`hadoop fs -stat` left out files".into()))
        }
    }

    async fn load(&self, batch: &Batch) -> Attempt<HashMap<String, Bytes>> {
        let paths: Vec<_> = batch.files.iter().map(|(key, _)| self.literal(key)).collect();
        let mut all = Bytes::from(
            self.run([vec!["-cat".into()], paths].concat())
                .await
                .map_err(Fault::changed_if_absent)?,
        );
        if all.len() as u64 != batch.files.iter().map(|(_, size)| size).sum::<u64>() {
            return Err(Fault::Changed);
        }
        Ok(batch
            .files
            .iter()
            .map(|(key, size)| (key.clone(), all.split_to(*size as usize)))
            .collect())
    }

    async fn send(&self, files: Vec<PathBuf>, target: &str, progress: &Progress) -> Attempt<()> {
        let (mut args, mut size) = (vec!["-put".into(), "-f".into()], 0);
        for file in &files {
            size += file.metadata().reading(file)?.len();
            let path = std::path::absolute(file).reading(file)?;
            let encoded =
                percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC).to_string();
            args.push(format!("file://{}", encoded.replace("%2F", "/")));
        }
        args.push(self.literal(target));
        let time = Duration::from_secs(size / SLOWEST_UPLOAD + files.len() as u64);
        self.start(args, time)?.output(judge).await?;
        progress.add(size);
        Ok(())
    }

    async fn make_folders(&self, folders: Vec<&str>) -> Attempt<()> {
        for folders in folders.chunks(ARGUMENTS_AT_ONCE) {
            let paths: Vec<_> =
                folders.iter().map(|folder| format!("{}{folder}", self.root)).collect();
            self.run([vec!["-mkdir".into(), "-p".into()], paths].concat()).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Store for HadoopCommand {
    async fn list(&self) -> Attempt<Listing> {
        let output =
            self.run(["-ls".into(), "-R".into(), format!("{}{}", self.root, self.path)]).await?;
        let output = String::from_utf8_lossy(&output);
        let rows: Vec<_> = output.lines().filter_map(parse_row).collect();
        let single = matches!(rows[..], [(Some(_), path)] if path == self.path);
        let base: Arc<str> = match glob_base(&self.path) {
            _ if single => split_key(&self.path).0.into(),
            Some(base) => base.into(),
            None => format!("{}/", self.path.trim_end_matches('/')).into(),
        };
        let mut objects = Vec::new();
        for (size, path) in rows {
            let name = path.strip_prefix(&*base).unwrap_or(path);
            objects.push(match size {
                Some(_) => {
                    Object { name: name.into(), base: base.clone(), size, ..Object::default() }
                }
                None => Object::folder(name),
            });
        }
        let times = self.times(files(&objects).map(Object::key).collect()).await?;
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
    fn expect(&self, mut objects: Vec<&Object>) {
        objects.retain(|object| object.size.is_some_and(|size| size > 0 && size < BATCH_BYTES / 2));
        objects.sort_by_key(|object| Reverse(object.size));
        let mut batches = self.batches.lock();
        let mut rest = &objects[..];
        while let Some(largest) = rest.first().and_then(|object| object.size) {
            let count = ((BATCH_BYTES / largest) as usize).min(ARGUMENTS_AT_ONCE).min(rest.len());
            let files = rest[..count].iter().map(|object| (object.key(), object.size.unwrap_or(0)));
            let batch = Arc::new(Batch { files: files.collect(), content: OnceCell::new() });
            batches.extend(batch.files.iter().map(|(key, _)| (key.clone(), batch.clone())));
            rest = &rest[count..];
        }
    }

    async fn read(&self, object: &Object, _range: Range<u64>) -> Attempt<Body> {
        let key = object.key();
        let batch = self.batches.lock().remove(&key);
        if let Some(batch) = batch {
            let content = batch.content.get_or_try_init(|| self.load(&batch)).await?;
            return Ok(stream::iter(content.get(&key).cloned().map(Ok)).boxed());
        }
        let child = self.start(["-cat".into(), self.literal(&key)], Duration::ZERO)?;
        let body = stream::try_unfold(child, |mut child| async move {
            Ok(child.next(judge).await?.map(|bytes| (bytes, child)))
        });
        Ok(body.map_err(Fault::changed_if_absent).boxed())
    }

    async fn confirm_all(&self, objects: &[Object]) -> Attempt<()> {
        let times = self.times(files(objects).map(Object::key).collect()).await?;
        let same = files(objects)
            .zip(times)
            .all(|(file, time)| file.time == Some(Time::from_millis(time)));
        if same { Ok(()) } else { Err(Fault::Changed) }
    }

    async fn put(&self, file: &Path, name: &Path, progress: &Progress) -> Attempt<()> {
        let target = below(&self.path, name)?;
        self.make_folders(vec![split_key(&target).0]).await?;
        self.send(vec![file.to_owned()], &target, progress).await
    }

    async fn put_all(&self, root: &Path, files: &[Object], progress: &Progress) -> Attempt<bool> {
        let mut folders = BTreeMap::<String, Vec<PathBuf>>::new();
        for file in files {
            let target = below(&self.path, &file.name)?;
            folders.entry(split_key(&target).0.into()).or_default().push(root.join(&file.name));
        }
        self.make_folders(folders.keys().map(String::as_str).collect()).await?;
        let mut sends = Vec::new();
        for (folder, files) in &folders {
            for files in files.chunks(ARGUMENTS_AT_ONCE) {
                sends.push(self.send(files.to_vec(), folder, progress));
            }
        }
        stream::iter(sends).buffer_unordered(4).try_collect::<()>().await?;
        Ok(true)
    }

    /// A JVM has to start, and Hadoop has retries of its own.
    fn silence(&self, idle_timeout: Duration) -> Duration {
        (7 * idle_timeout).max(Duration::from_secs(60))
    }
}

fn files(objects: &[Object]) -> impl Iterator<Item = &Object> {
    objects.iter().filter(|object| object.kind == Kind::File)
}

/// A row of `-ls`: the size, unless it is a folder, and the path.
fn parse_row(row: &str) -> Option<(Option<u64>, &str)> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let is_date = |field: &&str| field.len() == 10 && field.split('-').map(str::len).eq([4, 2, 2]);
    let date =
        fields.iter().position(is_date).filter(|&date| date >= 3 && row.starts_with(['-', 'd']))?;
    let size = fields[date - 1].parse().ok()?;
    let url = row.split_once(&format!("{} {} ", fields[date], fields.get(date + 1)?))?.1;
    let path =
        url.split_once("://").filter(|_| !url.starts_with('/')).map_or(url, |(_, rest)| rest);
    Some((row.starts_with('-').then_some(size), &path[path.find('/')?..]))
}

fn login_file(ugi: &str) -> std::io::Result<NamedTempFile> {
    let value = ugi.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut file = tempfile::Builder::new().suffix(".xml").tempfile()?;
    write!(
        file,
        "<configuration><property><name>hadoop.job.ugi</name><value>{value}</value></property></configuration>"
    )?;
    Ok(file)
}

fn judge(stderr: &str) -> Fault {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| stderr.contains(phrase));
    let mut lines =
        stderr.lines().filter(|line| !line.starts_with(['\t', ' ']) && !line.is_empty());
    let cause = format!("hadoop: {}", scrub(lines.next_back().unwrap_or_default()));
    let error = if says(&[
        "GSS initiate failed",
        "Failed to find any Kerberos tgt",
        "Client cannot authenticate",
    ]) {
        Error::settings("the cluster requires Kerberos, and there is no valid ticket")
            .hint("run kinit first, or name a ticket cache in KRB5CCNAME")
    } else if says(&["SIMPLE authentication is not enabled"]) {
        Error::settings("the cluster requires Kerberos, and Hadoop's configuration does not say so")
            .hint("point HADOOP_CONF_DIR at the cluster's site configuration")
    } else if says(&[
        "': No such file or directory",
        "FileNotFoundException",
        "File does not exist",
    ]) {
        return namenodes::absent();
    } else if says(&[
        "Call From",
        "Connection re",
        "timed out",
        "Timeout",
        "UnknownHost",
        "standby",
        "safe mode",
        "Could not obtain block",
        "local exception",
        "signal: ",
    ]) {
        return Fault::Passing(cause);
    } else {
        Error::settings(cause).hint("check that `hadoop fs -ls URL` works in the image")
    };
    error.into()
}
