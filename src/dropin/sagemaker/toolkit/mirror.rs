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

use super::watch::Watcher;
use crate::base::error::{Context, ErrorKind, Result};
use crate::data;
use crate::dropin::sagemaker::spec::Spec;

const PARALLEL_UPLOADS: usize = 8;
/// Each upload gives up by itself once it stalls; this only bounds their sum.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Returns the mirror's URL and a folder for the copies, if uploads are needed. It may block.
pub fn make_folders(spec: &Spec) -> Result<Option<(String, TempDir)>> {
    let Some(url) = &spec.mirror_url else { return Ok(None) };
    let layout = &spec.config.layout;
    std::fs::create_dir_all(layout.intermediate()).or_infrastructure(cannot_sync(spec))?;
    if url.starts_with("file:") {
        // Local mode mounts the folder, which leaves nothing to copy.
        return Ok(None);
    }
    // On the same volume as the originals, but outside all that the platform uploads.
    let copies = TempDir::with_prefix_in(".trainit-sync-", layout.output());
    Ok(Some((url.clone(), copies.or_infrastructure(cannot_sync(spec))?)))
}

fn cannot_sync(spec: &Spec) -> String {
    format!("cannot sync {}", spec.config.layout.intermediate().display())
}

pub struct Mirror {
    /// Closing it tells the watching thread to take one last look.
    stop: PipeWriter,
    done: oneshot::Receiver<()>,
}

/// Only the two threads hold it, so the copies are never removed on the event loop.
struct Queue {
    /// The copies to upload, by the path of their original.
    waiting: Mutex<IndexMap<PathBuf, TempPath>>,
    finishing: AtomicBool,
    copies: TempDir,
    url: String,
    env: Vec<(String, String)>,
    client: data::Client,
    /// It is the last field, so it closes after the copies are gone.
    _done: oneshot::Sender<()>,
}

impl Mirror {
    pub fn start(spec: &Spec, url: String, copies: TempDir, client: &data::Client) -> Result<Self> {
        let start = || {
            let watcher = Watcher::new(spec.config.layout.intermediate())?;
            let ((stopped, stop), (wake, woken)) = (io::pipe()?, mpsc::sync_channel(1));
            let (_done, done) = oneshot::channel();
            let (waiting, finishing) = Default::default();
            let (env, client) = (spec.s3_env(), client.clone());
            let queue = Arc::new(Queue { waiting, finishing, copies, url, env, client, _done });
            let (filled, runtime) = (queue.clone(), tokio::runtime::Handle::current());
            let thread = |name: &str| std::thread::Builder::new().name(name.into());
            thread("sync-watch").spawn(move || filled.fill(watcher, &stopped, wake))?;
            thread("sync-upload").spawn(move || {
                if woken.iter().try_for_each(|()| runtime.block_on(queue.upload_batch())).is_err() {
                    warn!("giving up on the rest of the intermediate output");
                }
            })?;
            io::Result::Ok(Self { stop, done })
        };
        start().or_infrastructure(cannot_sync(spec))
    }

    /// Waits for the last uploads, those of files that were never closed included.
    pub async fn finish(self) {
        drop(self.stop);
        if tokio::time::timeout(FINISH_TIMEOUT, self.done).await.is_err() {
            let limit = humantime::format_duration(FINISH_TIMEOUT);
            warn!("the intermediate output was still uploading after {limit}");
        }
    }
}

/// S3 cannot be reached, and a finished job should not wait for that again with every file.
struct Unreachable;

impl Queue {
    /// The uploading thread ends when this returns, since that closes `wake`.
    fn fill(&self, mut watcher: Watcher, stopped: &PipeReader, wake: mpsc::SyncSender<()>) {
        let (mut files, mut last_look) = (watcher.scan(), false);
        loop {
            for file in files {
                self.copy_aside(&watcher.root, file);
                // A full channel means that the uploader will wake anyway.
                let _ = wake.try_send(());
            }
            if last_look {
                return;
            }
            let ready = [watcher.inotify.as_fd(), stopped.as_fd()];
            let mut ready = ready.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            last_look = poll(&mut ready, PollTimeout::NONE).is_ok() && ready[1].any() == Some(true);
            self.finishing.store(last_look, Ordering::Relaxed);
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

    /// A batch holds each path once and ends before the next starts, so the newest version wins.
    async fn upload_batch(&self) -> Result<(), Unreachable> {
        let batch = std::mem::take(&mut *self.waiting.lock());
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
        let finishing = self.finishing.load(Ordering::Relaxed);
        if finishing && error.kind == ErrorKind::Infrastructure { Err(Unreachable) } else { Ok(()) }
    }
}
