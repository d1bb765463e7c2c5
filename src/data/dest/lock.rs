//! Lets processes that share a volume take turns.
//!
//! There are two locks. The one on the folder itself is seen by every process of this host,
//! however it has mounted the folder. The one on a file of the books reaches other hosts.

use std::fs::{File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use super::books::{Books, LOCK};
use super::claims::{END, mark, marked, unmark};
use crate::base::error::Error;
use crate::data::fault::{Fallible, OnDisk};

const POLL: Duration = Duration::from_millis(25);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// The byte of a folder that is marked by the process whose turn it is.
const TURN: i64 = END + 1;

pub struct Lock {
    _file: Held,
    _turn: Held,
}

/// A lock that shows signs of life until it is dropped.
pub struct Held {
    file: Arc<File>,
    _heartbeat: Option<AbortOnDropHandle<()>>,
}

pub struct Waiting<'a> {
    pub path: &'a Path,
    /// How long to wait for a holder that shows no sign of life.
    pub patience: Duration,
    pub check: &'a dyn Fn() -> Fallible<()>,
}

impl Waiting<'_> {
    pub fn lock(&self) -> Fallible<(Books, Lock)> {
        let root = self.path.canonicalize().writing(self.path)?;
        let turn = self.lock_folder()?;
        loop {
            let books = Books::of(&root).writing(self.path)?;
            let file = self.lock_books(&books)?;
            // The last holder may have moved or removed the books.
            let now = Books::of(&root).writing(self.path)?.path(LOCK);
            let inode = |found: std::fs::Metadata| found.ino();
            if now.metadata().ok().map(inode) == file.file.metadata().ok().map(inode) {
                return Ok((books, Lock { _file: file, _turn: turn }));
            }
            (self.check)()?;
        }
    }

    /// A folder takes only shared marks, so the turn is his who finds no other beside his own.
    fn lock_folder(&self) -> Fallible<Held> {
        let folder = File::open(self.path).writing(self.path)?;
        self.wait(|| {
            let theirs = marked(&folder, TURN, 1).or_else(|| {
                mark(&folder, TURN, 1);
                marked(&folder, TURN, 1)
            });
            theirs.inspect(|_| unmark(&folder))
        })?;
        Ok(Held::beating(folder, |folder, beats| mark(folder, TURN, 1 + beats)))
    }

    pub fn lock_books(&self, books: &Books) -> Fallible<Held> {
        let file = books.open_shared(LOCK).writing(self.path)?;
        self.wait(|| match file.try_lock() {
            Ok(()) => None,
            Err(TryLockError::Error(error)) => {
                warn!("{} cannot be locked ({error}): give each node its own", self.path.display());
                None
            }
            // Opening the file anew makes NFS ask its server.
            Err(TryLockError::WouldBlock) => {
                Some(File::open(books.path(LOCK)).and_then(|lock| lock.metadata()?.modified()).ok())
            }
        })?;
        // A read-only lock file only costs the waiters their patience.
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
            if seen.elapsed() > self.patience + 4 * HEARTBEAT {
                let message = format!("the process that is staging {path} has frozen");
                return Err(Error::infrastructure(message).hint("end it, and try again").into());
            }
            last_beat = Some((beat, seen));
            // Two that stepped back at the same moment must not meet again.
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
        unmark(&*self.file);
        let _ = self.file.unlock();
    }
}
