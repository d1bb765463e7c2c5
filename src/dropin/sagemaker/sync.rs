//! Mirrors `output/intermediate` to S3 while the job runs.
//!
//! One thread copies each finished file aside, so that the program may rewrite or delete it at
//! once. Another uploads the copies. A copy that still waits is replaced by a newer one.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use indexmap::IndexMap;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use tempfile::{TempDir, TempPath};
use tokio::sync::oneshot;
use tracing::{debug, warn};

use super::hyperparameters::Hyperparameters;
use super::request::Request;
use super::watch::Watcher;
use crate::base::error::{Context, ErrorKind, Result};
use crate::base::secret::redact_url;
use crate::data;
use crate::os::host::Facts;

const KEY: &str = "sagemaker_s3_output";
const PARALLEL_UPLOADS: usize = 8;
/// Each upload gives up by itself once it stalls; this only bounds their sum.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    /// Local mode mounts the folder, which leaves nothing to do.
    Mounted,
    /// The URL of the folder's mirror.
    S3(String),
}

impl Target {
    pub fn choose(hyperparameters: &Hyperparameters, facts: &Facts) -> Result<Option<Self>> {
        let Some(url) = hyperparameters.text(KEY) else { return Ok(None) };
        if url.starts_with("file://") {
            return Ok(Some(Self::Mounted));
        }
        if !url.starts_with("s3://") || data::check_url(&url).is_err() {
            let problem = format!("must be an s3:// or file:// URL, not `{}`", redact_url(&url));
            return Err(hyperparameters.error(KEY, problem));
        }
        let job = facts.var("TRAINING_JOB_NAME").map(|name| format!("/{name}")).unwrap_or_default();
        Ok(Some(Self::S3(format!("{}{job}/output/intermediate", url.trim_end_matches('/')))))
    }
}

pub struct Mirror {
    queue: Arc<Queue>,
    /// Closing it tells the watching thread to take one last look.
    stop: PipeWriter,
    done: oneshot::Receiver<()>,
}

struct Queue {
    /// The copies to upload, by the path of their original.
    waiting: Mutex<IndexMap<PathBuf, TempPath>>,
    finishing: AtomicBool,
    copies: TempDir,
}

impl Mirror {
    pub fn start(request: &Request, client: &data::Client) -> Result<Option<Self>> {
        let Some(target) = &request.intermediate else { return Ok(None) };
        let folder = request.config.layout.intermediate();
        let doing = format!("cannot sync {}", folder.display());
        std::fs::create_dir_all(&folder).or_infrastructure(&doing)?;
        let Target::S3(url) = target else { return Ok(None) };
        Self::spawn(request, client, url.clone()).map(Some).or_infrastructure(doing)
    }

    fn spawn(request: &Request, client: &data::Client, url: String) -> io::Result<Self> {
        let layout = &request.config.layout;
        let watcher = Watcher::new(layout.intermediate())?;
        // On the same volume as the originals, but outside all that the platform uploads.
        let copies = TempDir::with_prefix_in(".trainit-sync-", layout.output())?;
        let queue = Arc::new(Queue { waiting: Mutex::default(), finishing: false.into(), copies });
        let ((stopped, stop), (wake, woken)) = (io::pipe()?, mpsc::sync_channel(1));
        let (announce, done) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let uploader =
            Uploader { queue: queue.clone(), url, env: request.s3_env(), client: client.clone() };
        let filled = queue.clone();
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        thread("sync-watch").spawn(move || filled.fill(watcher, &stopped, wake))?;
        thread("sync-upload").spawn(move || {
            if woken.iter().try_for_each(|()| runtime.block_on(uploader.batch())).is_err() {
                warn!("giving up on the rest of the intermediate output");
            }
            drop((uploader, announce));
        })?;
        Ok(Self { queue, stop, done })
    }

    /// Waits for the last uploads, those of files that were never closed included.
    pub async fn finish(self) {
        self.queue.finishing.store(true, Ordering::Relaxed);
        drop(self.stop);
        if tokio::time::timeout(FINISH_TIMEOUT, self.done).await.is_err() {
            let limit = humantime::format_duration(FINISH_TIMEOUT);
            warn!("the intermediate output was still uploading after {limit}");
        }
    }
}

impl Queue {
    fn fill(
        self: Arc<Self>,
        mut watcher: Watcher,
        stopped: &PipeReader,
        wake: mpsc::SyncSender<()>,
    ) {
        let (mut files, mut last_look) = (watcher.scan(), false);
        loop {
            for file in files {
                self.copy_aside(watcher.root(), file);
                // A full channel means that the uploader will wake anyway.
                let _ = wake.try_send(());
            }
            if last_look {
                // The uploader ends when `wake` closes, and by then only `Mirror` may hold the copies.
                return drop(self);
            }
            let mut ready =
                [watcher.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            last_look = poll(&mut ready, PollTimeout::NONE).is_ok() && ready[1].any() == Some(true);
            files = watcher.finished();
            if last_look {
                files.extend(watcher.scan());
            }
        }
    }

    fn copy_aside(&self, root: &Path, file: PathBuf) {
        let copy = || -> io::Result<TempPath> {
            let mut original = std::fs::File::open(root.join(&file))?;
            let mut copy = tempfile::NamedTempFile::new_in(&self.copies)?;
            io::copy(&mut original, copy.as_file_mut())?;
            Ok(copy.into_temp_path())
        };
        match copy() {
            Ok(copy) => drop(self.waiting.lock().insert(file, copy)),
            // A temporary file that the program has renamed or removed.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => warn!("cannot sync {}: {cause}", root.join(file).display()),
        }
    }
}

struct Uploader {
    queue: Arc<Queue>,
    url: String,
    env: Vec<(String, String)>,
    client: data::Client,
}

/// S3 cannot be reached, and a finished job should not wait for that again with every file.
struct Unreachable;

impl Uploader {
    /// A batch holds each path once and ends before the next starts, so the newest version wins.
    async fn batch(&self) -> Result<(), Unreachable> {
        let batch = std::mem::take(&mut *self.queue.waiting.lock());
        let uploads = futures::stream::iter(batch).map(|(file, copy)| self.upload(file, copy));
        uploads.buffer_unordered(PARALLEL_UPLOADS).try_collect().await
    }

    async fn upload(&self, file: PathBuf, copy: TempPath) -> Result<(), Unreachable> {
        let url = format!("{}/{}", self.url, file.display());
        let Err(error) = self.client.upload_file(&copy, &url, &self.env).await else {
            debug!("uploaded {url}");
            return Ok(());
        };
        warn!("cannot upload the intermediate file {}: {error}", file.display());
        let finishing = self.queue.finishing.load(Ordering::Relaxed);
        if finishing && error.kind == ErrorKind::Infrastructure { Err(Unreachable) } else { Ok(()) }
    }
}
