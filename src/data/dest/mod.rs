//! A destination and its bookkeeping. All of it is in names that start with `.trainit-`, and once
//! staging has finished none of them is a folder, which a data loader might take for a class.
//!
//! - The `manifest` lists every path that trainit may have put there, and from which object.
//! - The `record` is written last, and says that the manifest is true.
//! - The `work` folder holds what is being downloaded.

mod clashes;
mod lock;
pub mod manifest;
mod publish;
mod record;
mod removal;
mod survey;
mod work;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cap_std::fs::Dir;
use indexmap::IndexMap;

pub use self::record::flush_later;
pub use self::removal::remove;
pub use self::work::{Manner, Work};
use super::fault::{Attempt, OnDisk};
use super::session::Session;
use super::source::{Id, Item};
use crate::host::boot_id;

pub const MANIFEST: &str = ".trainit-manifest";
pub const GIT_MANIFEST: &str = ".trainit-git-manifest";
pub const GIT_RECORD: &str = ".trainit-git-record";
const RECORD: &str = ".trainit-record";
const LOCK: &str = ".trainit-lock";
const SHARD: &str = ".trainit-shard";
const WORK_PREFIX: &str = ".trainit-work-";
/// The next version of a bookkeeping file, until it is whole.
const DRAFT: &str = ".trainit-draft";

/// What a destination should hold, in order: where two objects give the same path, the later wins.
pub type Wanted = IndexMap<Id, Item>;

/// A destination that this process alone may change.
pub struct Dest {
    pub path: PathBuf,
    pub dir: Dir,
    /// Whether data must be on the disk before it is recorded.
    pub flush: bool,
    _lock: lock::Lock,
}

impl Dest {
    pub fn lock(session: &Session, path: &Path, flush: bool, patience: Duration) -> Attempt<Self> {
        let dir = open(path).writing(path)?;
        let lock = lock::Lock::wait(&dir, path, patience, || session.check())?;
        // Another host cannot tell whether this one has rebooted since.
        let flush = flush || boot_id().is_none() || !is_local(&dir);
        Ok(Self { path: path.to_owned(), dir, flush, _lock: lock })
    }

    fn try_lock(path: &Path, patience: Duration) -> Attempt<Self> {
        let dir = open(path).writing(path)?;
        let lock = lock::Lock::wait(&dir, path, patience, || Ok(()))?;
        Ok(Self { path: path.to_owned(), dir, flush: true, _lock: lock })
    }

    pub fn draft(&self) -> Attempt<File> {
        remove_if_present(&self.dir, DRAFT).writing(&self.path)?;
        Ok(self.dir.create(DRAFT).writing(&self.path)?.into_std())
    }

    /// Replaces the file `name` with the draft, in one step.
    pub fn adopt_draft(&self, draft: File, name: &str) -> Attempt<()> {
        let path = self.path.join(name);
        if self.flush {
            draft.sync_all().writing(&path)?;
        }
        drop(draft);
        self.dir.rename(DRAFT, &self.dir, name).writing(&path)
    }

    pub fn write_json(&self, name: &str, value: &impl serde::Serialize) -> Attempt<()> {
        let (mut draft, path) = (self.draft()?, self.path.join(name));
        let text = serde_json::to_vec_pretty(value).writing(&path)?;
        draft.write_all(&text).writing(&path)?;
        self.adopt_draft(draft, name)
    }
}

/// Whether anybody has begun to stage data there.
pub fn is_destination(path: &Path) -> bool {
    path.join(LOCK).exists() || path.join(MANIFEST).exists()
}

/// A handle that can be flushed, which one opened only as a path cannot.
fn open(path: &Path) -> io::Result<Dir> {
    File::open(path.join(".")).map(Dir::from_std_file)
}

fn remove_if_present(dir: &Dir, name: &str) -> io::Result<()> {
    match dir.remove_file(name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Whether the file system is of a kind that only one host mounts at a time.
fn is_local(dir: &Dir) -> bool {
    const EXT: u32 = 0xEF53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683E;
    const ZFS: u32 = 0x2FC1_2FC1;
    const F2FS: u32 = 0xF2F5_2010;
    const TMPFS: u32 = 0x0102_1994;
    const OVERLAY: u32 = 0x794C_7630;
    let kind = nix::sys::statfs::fstatfs(dir).map(|about| about.filesystem_type().0 as u32);
    matches!(kind, Ok(EXT | XFS | BTRFS | ZFS | F2FS | TMPFS | OVERLAY))
}
