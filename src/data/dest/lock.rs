//! Lets processes that share a volume take turns, and keeps different shards apart.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cap_std::fs::{Dir, OpenOptions};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::{Dest, LOCK, SHARD};
use crate::data::fault::{Attempt, OnDisk};
use crate::data::folders::set_mode;
use crate::data::source::Source;
use crate::error::Error;
use crate::stored;

const POLL: Duration = Duration::from_millis(25);
const HEARTBEAT: Duration = Duration::from_millis(500);

pub struct Lock {
    file: Arc<File>,
    _heartbeat: Option<AbortOnDropHandle<()>>,
}

impl Lock {
    /// Waits for as long as the holder shows signs of life, and `patience` more.
    pub fn wait(
        dir: &Dir,
        path: &Path,
        patience: Duration,
        check: impl Fn() -> Attempt<()>,
    ) -> Attempt<Self> {
        let file = Arc::new(open_shared(dir, LOCK).writing(path)?);
        let mut last_beat = None;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => {
                    warn!("{} cannot be locked ({error}): give each node its own", path.display());
                    break;
                }
                Err(TryLockError::WouldBlock) => check()?,
            }
            // Opening the file anew makes NFS ask its server.
            let beat = dir.open(LOCK).and_then(|lock| lock.metadata()?.modified()).ok();
            match last_beat {
                None => info!("waiting for another process that is staging {}", path.display()),
                Some((last, _)) if last != beat => {}
                Some((_, seen)) if Instant::elapsed(&seen) > patience + 4 * HEARTBEAT => {
                    let message =
                        format!("the process that is staging {} has frozen", path.display());
                    return Err(Error::infrastructure(message)
                        .hint("end it, and try again")
                        .into());
                }
                Some(_) => {
                    std::thread::sleep(POLL);
                    continue;
                }
            }
            last_beat = Some((beat, Instant::now()));
        }
        let beating = file.clone();
        let heartbeat = tokio::runtime::Handle::try_current().ok().map(|runtime| {
            AbortOnDropHandle::new(runtime.spawn(async move {
                loop {
                    tokio::time::sleep(HEARTBEAT).await;
                    // A read-only lock file only costs the waiters their patience.
                    let _ = beating.write_at(b"\n", 0);
                }
            }))
        });
        Ok(Self { file, _heartbeat: heartbeat })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // The heartbeat, or a child between fork and exec, may hold the file a moment longer.
        let _ = self.file.unlock();
    }
}

/// Opens a file that containers of several users must all be able to lock.
fn open_shared(dir: &Dir, name: &str) -> io::Result<File> {
    match dir.open_with(name, OpenOptions::new().read(true).write(true).create(true)) {
        Ok(file) => {
            let file = file.into_std();
            set_mode(&file, 0o666);
            Ok(file)
        }
        Err(error) => dir.open(name).map(|file| file.into_std()).map_err(|_| error),
    }
}

impl Dest {
    /// Refuses to take away a shard that another node needs. A job holds its claim until it
    /// ends, so the next job may be sharded differently; `fetch` cannot know who reads after it.
    pub fn claim_shards(&self, sources: &[Arc<Source>]) -> Attempt<()> {
        let Some(request) =
            sources.iter().map(|source| &source.request).find(|r| r.shard.is_some())
        else {
            return Ok(());
        };
        let ours = request
            .shard
            .map(|shard| format!("{}/{}", shard.index, shard.count))
            .unwrap_or_default();
        let mut file = open_shared(&self.dir, SHARD).writing(&self.path)?;
        let mut theirs = String::new();
        file.read_to_string(&mut theirs).reading(self.path.join(SHARD))?;
        if theirs != ours {
            let in_use = !stored::try_lock(&file);
            if in_use || (request.claims_for_good && !theirs.is_empty()) {
                let path = self.path.display();
                return Err(Error::settings(format!(
                    "{path} holds shard {theirs}, and this node's is {ours}"
                ))
                .hint(format!(
                    "nodes with different shards cannot share a destination: give each its own, \
                         or delete {SHARD} there if nothing needs that shard"
                ))
                .into());
            }
            file.set_len(0)
                .and_then(|()| file.write_all_at(ours.as_bytes(), 0))
                .writing(&self.path)?;
        }
        // The warning about a file system without locks has been given.
        let _ = file.try_lock_shared();
        std::mem::forget(file);
        Ok(())
    }
}
