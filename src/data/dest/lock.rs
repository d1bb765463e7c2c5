//! Lets processes that share a volume take turns.
//!
//! There are two locks. The one on the folder itself is seen by every process of this host,
//! however it has mounted the folder. The one on a state file reaches other hosts.

use std::fs::{File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::range_lock;
use super::state::{LOCK, StateFiles};
use super::usage;
use crate::base::error::Error;
use crate::data::fault::{Fallible, OnDisk};

const POLL: Duration = Duration::from_millis(25);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// The byte of a folder that is locked by the process whose turn it is.
const TURN: i64 = usage::END + 1;

/// The state file's lock and the folder's, which are released in that order.
pub type Lock = (Held, Held);

/// A lock that shows signs of life until it is dropped.
pub struct Held {
    file: Arc<File>,
    _heartbeat: Option<AbortOnDropHandle<()>>,
}

pub struct Waiting<'a> {
    pub path: &'a Path,
    /// How long to wait for a holder that shows no sign of life.
    pub timeout: Duration,
    pub check: &'a dyn Fn() -> Fallible<()>,
}

impl Waiting<'_> {
    pub fn lock(&self) -> Fallible<(StateFiles, Lock)> {
        let root = self.path.canonicalize().writing(self.path)?;
        let turn = self.lock_folder()?;
        loop {
            let state = StateFiles::of(&root).writing(self.path)?;
            let file = self.lock_state(&state)?;
            // The last holder may have moved or removed the state files.
            let now = StateFiles::of(&root).writing(self.path)?.path(LOCK);
            let inode = |found: std::fs::Metadata| found.ino();
            if now.metadata().ok().map(inode) == file.file.metadata().ok().map(inode) {
                return Ok((state, (file, turn)));
            }
            (self.check)()?;
        }
    }

    /// A folder takes only shared locks, so a process has the turn if it finds none but its own.
    /// The holder's sign of life is the growing length of its lock.
    fn lock_folder(&self) -> Fallible<Held> {
        let folder = File::open(self.path).writing(self.path)?;
        self.wait(|| {
            let theirs = range_lock::held(&folder, TURN, 1).or_else(|| {
                range_lock::take(&folder, TURN, 1);
                range_lock::held(&folder, TURN, 1)
            });
            theirs.inspect(|_| range_lock::release_all(&folder))
        })?;
        Ok(Held::beating(folder, |folder, beats| range_lock::take(folder, TURN, 1 + beats)))
    }

    pub fn lock_state(&self, state: &StateFiles) -> Fallible<Held> {
        let file = state.open_shared(LOCK).writing(self.path)?;
        self.wait(|| match file.try_lock() {
            Ok(()) => None,
            Err(TryLockError::Error(error)) => {
                warn!("{} cannot be locked ({error}): give each node its own", self.path.display());
                None
            }
            // Opening the file anew makes NFS ask its server.
            Err(TryLockError::WouldBlock) => {
                Some(File::open(state.path(LOCK)).and_then(|lock| lock.metadata()?.modified()).ok())
            }
        })?;
        // If the file is read-only there is no sign of life, and waiters give up early.
        Ok(Held::beating(file, |file, _| drop(file.write_at(b"\n", 0))))
    }

    /// `take` gives the holder's latest sign of life, or nothing once the lock is ours.
    fn wait<Beat: PartialEq>(&self, take: impl Fn() -> Option<Beat>) -> Fallible<()> {
        let (path, mut last_beat) = (self.path.display(), None::<(Beat, Instant)>);
        while let Some(beat) = take() {
            (self.check)()?;
            if last_beat.is_none() {
                info!("waiting for another process that is staging {path}");
            }
            let (_, seen) = last_beat.take().filter(|(last, _)| *last == beat).unzip();
            let seen = seen.unwrap_or_else(Instant::now);
            if seen.elapsed() > self.timeout + 4 * HEARTBEAT {
                let message = format!("the process that is staging {path} has frozen");
                return Err(Error::infrastructure(message).hint("end it, and try again").into());
            }
            last_beat = Some((beat, seen));
            // The random part keeps two that backed off together from colliding again.
            std::thread::sleep(POLL + Duration::from_micros(rand::random_range(0..5000)));
        }
        Ok(())
    }
}

impl Held {
    fn beating(file: File, beat: fn(&File, i64)) -> Self {
        let file = Arc::new(file);
        let beating = Arc::downgrade(&file);
        let heartbeat = tokio::runtime::Handle::try_current().ok().map(|runtime| {
            AbortOnDropHandle::new(runtime.spawn(async move {
                for beats in 1.. {
                    tokio::time::sleep(HEARTBEAT).await;
                    beating.upgrade().inspect(|file| beat(file, beats));
                }
            }))
        });
        Self { file, _heartbeat: heartbeat }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // The heartbeat, or a child between fork and exec, may hold the file a moment longer.
        range_lock::release_all(&*self.file);
        let _ = self.file.unlock();
    }
}
